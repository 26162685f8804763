/* LoRA. LORA_SHRINK multiplies each row by its adapter's `down`. The base matmul then expands: it
 * continues each output's chain of multiply-adds through `up`, before any activation. Neighbouring
 * rows of one adapter share a tile, which changes no result. */
#pragma once
#include "simd.h"

/* The first or second vector of a panel's weights for one input. */
INLINE vec load_weights(const char *p, int second, int dtype) {
    if (dtype != BFLOAT16) return load(p + second * LANES * size_of(dtype), dtype);
    return (vec)(second ? (bits)AT(p) & 0xffff0000u : (bits)AT(p) << 16);
}

INLINE void add_products(vec *out, size_t out_stride, int rows, const float *in, size_t in_stride,
                         size_t depth, const char *weight, int dtype) {
    vec sums[TILE_ROWS][2];
    EACH_SUM(rows, 2) sums[r][v] = AT(out + r * out_stride + v);
    for (size_t k = 0; k < depth; k++, weight += 2 * LANES * size_of(dtype)) {
        __builtin_prefetch(weight + 2048);
#define PANEL(v) load_weights(weight, v, dtype)
        MULTIPLY_ADD(sums, rows, in + k, in_stride, 2, PANEL)
    }
    EACH_SUM(rows, 2) AT(out + r * out_stride + v) = sums[r][v];
}

/* out += in * matrix, over `panels` panels from `first` on. A panel fills two vectors of a row. */
static void add_panels(vec *out, size_t out_stride, int rows, const float *in, size_t in_stride,
                       size_t depth, const char *matrix, int first, int panels, int dtype) {
    const size_t panel_bytes = depth * 2 * LANES * size_of(dtype);
    for (int p = 0; p < panels; p++) {
        const char *weight = matrix + (first + p) * panel_bytes;
#define PRODUCTS(n) add_products(out + 2 * p, out_stride, n, in, in_stride, depth, weight, constant)
#define TYPED(type) { const int constant = type; WITH_ROWS(rows, PRODUCTS) }
        WITH_DTYPE(dtype, TYPED)
    }
}

/* The row's adapter, or NULL if it has no delta for this matrix. Sets `rows` to the length of the run
 * of rows, up to `end` and at most a tile, that use the same slot. */
static const lora_t *adapter_run(const op_t *op, int row, int end, int *rows) {
    const int slot = op->slots[row];
    for (*rows = 1; row + *rows < MIN(end, row + TILE_ROWS) && op->slots[row + *rows] == slot;) ++*rows;
    return slot >= 0 && op->adapters[slot].rank ? &op->adapters[slot] : NULL;
}

static void lora_shrink(const op_t *op, int row, int end, int dtype) {
    for (int rows; row < end; row += rows) {
        const lora_t *adapter = adapter_run(op, row, end, &rows);
        if (!adapter) continue;
        float *out = op->shrunk + (size_t)row * op->count;
        memset(out, 0, sizeof(float) * rows * op->count);
        add_panels((vec *)out, op->count / LANES, rows, op->in + (size_t)row * op->in_width, op->in_width,
                   op->in_width, adapter->down, 0, CEIL_DIV(adapter->rank, 2 * LANES), dtype);
    }
}

static void lora_expand(const op_t *op, vec *sums, int first, int count, int panel, int panels, int dtype) {
    for (int row = first, rows; row < first + count; row += rows) {
        const lora_t *adapter = adapter_run(op, row, first + count, &rows);
        if (adapter)
            add_panels(sums + (row - first) * 2 * panels, 2 * panels, rows, op->shrunk + (size_t)row * op->count,
                       op->count, adapter->rank, adapter->up, panel, panels, dtype);
    }
}
