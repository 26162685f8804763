/* Rows times a packed matrix.
 *
 * A matrix is stored as panels of two vectors of columns, each panel contiguous along the input
 * dimension. bfloat16 holds the two vectors in the low and high halves of 32-bit words, so a shift
 * and a mask widen them. In a gated matrix the first vector is gate and the second is up.
 *
 * Every output is one chain of multiply-adds along the input, whatever tile computes it. */
#pragma once
#include "lora.h"

#define ITEM_PANELS 4            /* packing.py pads matrices to a multiple of this */
#define ROW_BLOCK_BYTES 196608   /* the input rows of an item stay in the L2 cache */

/* Writes, or adds, one vector of outputs. The last one of a row may be partial. */
INLINE void put_columns(float *row, int column, int width, vec value, int add) {
    if (__builtin_expect(column + LANES <= width, 1)) {
        AT(row + column) = add ? value + AT(row + column) : value;
        return;
    }
    float values[LANES];
    AT(values) = value;
    for (int i = 0; column + i < width; i++) row[column + i] = add ? values[i] + row[column + i] : values[i];
}

/* x * sigmoid(y) */
INLINE vec times_sigmoid(vec x, vec y) {
    vec e = exp2_negative((vec)((bits)y | 0x80000000u) * LOG2_E);
    return x * choose((bits)(y < 0.0f), e, splat(1)) / (e + 1.0f);
}

INLINE vec activate(const op_t *op, vec gate, vec up) {
    if (__builtin_expect(!op->slope, 1)) return times_sigmoid(gate, gate) * up;
    const vec floor = splat(-op->limit);
    gate = -maximum(floor, -gate);
    up = maximum(floor, -maximum(floor, -up));
    return times_sigmoid(gate, gate * (op->slope + op->cubic * gate * gate)) * (up + op->shift);
}

/* Otherwise each of a tile's stores would wait for its cache line in turn. */
static void prefetch_outputs(const op_t *op, int row, int rows, int panel, int panels) {
    const int columns = op->kind == GATED ? LANES : 2 * LANES;
    const float *out = op->out + (size_t)row * op->out_width + panel * columns;
    for (int r = 0; r < rows; r++, out += op->out_width)
        for (int column = 0; column < panels * columns; column += 16) __builtin_prefetch(out + column, 0, 2);
}

INLINE void finish_rows(const op_t *op, const vec *sums, int row, int rows, int panel, int panels, int kind) {
    const int width = op->out_width;
    const float *bias = op->bias;
    float *out = op->out + (size_t)row * width;
    for (int r = 0; r < rows; r++, out += width)
        for (int p = panel; p < panel + panels; p++) {
            vec first = *sums++, second = *sums++;
            if (bias) {
                first += AT(bias + 2 * p * LANES);
                second += AT(bias + (2 * p + 1) * LANES);
            }
            if (kind == GATED) {
                put_columns(out, p * LANES, width, activate(op, first, second), 0);
            } else {
                put_columns(out, 2 * p * LANES, width, first, kind == LINEAR_ADD);
                put_columns(out, (2 * p + 1) * LANES, width, second, kind == LINEAR_ADD);
            }
        }
}

static __attribute__((noinline)) void finish_tile(const op_t *op, const vec *sums, int row, int rows, int panel,
                                                  int panels) {
    if (op->kind == GATED) finish_rows(op, sums, row, rows, panel, panels, GATED);
    else if (op->kind == LINEAR) finish_rows(op, sums, row, rows, panel, panels, LINEAR);
    else finish_rows(op, sums, row, rows, panel, panels, LINEAR_ADD);
}

/* `ahead` is memory to prefetch for each panel, advancing by `ahead_step` bytes for each input. */
INLINE void multiply_tile(const op_t *op, int row, int rows, int panel, int panels, int dtype,
                          const char *ahead, size_t ahead_step) {
    const size_t depth = op->in_width, step = 2 * LANES * size_of(dtype), stride = depth * step;
    const float *in = op->in + row * depth;
    const char *weight = (const char *)op->weight + panel * stride;
    const int vectors = 2 * panels;
    vec sums[TILE_ROWS][2 * ITEM_PANELS], result[SUM_REGISTERS];
    prefetch_outputs(op, row, rows, panel, panels);
    EACH_SUM(rows, vectors) sums[r][v] = splat(0);
    for (size_t k = 0; k < depth; k++, weight += step, ahead += ahead_step) {
        UNROLLED for (int p = 0; p < panels; p++) __builtin_prefetch(ahead + p * stride, 0, 2);
#define WEIGHTS(v) load_weights(weight + v / 2 * stride, v % 2, dtype)
        MULTIPLY_ADD(sums, rows, in + k, depth, vectors, WEIGHTS)
    }
    EACH_SUM(rows, vectors) result[r * vectors + v] = sums[r][v];
    if (op->adapters) lora_expand(op, result, row, rows, panel, panels, dtype);
    finish_tile(op, result, row, rows, panel, panels);
}

/* The most panels whose sums, for this many rows, fit in registers. */
INLINE int panels_for(int rows) {
    int fit = SUM_REGISTERS / (2 * rows);
    return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

INLINE void multiply_block(const op_t *op, int row, int rows, int panel, int dtype) {
    const size_t step = 2 * LANES * size_of(dtype), stride = op->in_width * step;
    const char *weight = op->weight;
    if (rows <= TILE_ROWS) { /* bound by memory: one pass over the weights */
#define ONE_PASS(n)                                                    \
    for (int p = panel; p < panel + ITEM_PANELS; p += panels_for(n))   \
        multiply_tile(op, row, n, p, panels_for(n), dtype, weight + (p + panels_for(n)) * stride, step)
        WITH_ROWS(rows, ONE_PASS)
        return;
    }
    /* Bound by arithmetic: each pass over these panels prefetches a part of the next ones. Rows are
     * shared evenly between the passes, because a tile of few rows leaves the multipliers idle. */
    const int panels = panels_for(TILE_ROWS), passes = CEIL_DIV(rows, TILE_ROWS);
    const size_t ahead_step = CEIL_DIV(step, passes), share = CEIL_DIV(stride, passes);
    for (int p = panel; p < panel + ITEM_PANELS; p += panels)
        for (int pass = 0, first = 0; pass < passes; pass++) {
            int count = CEIL_DIV(rows - first, passes - pass);
            const char *ahead = weight + (p + panels) * stride + share * pass;
#define PASS(n) multiply_tile(op, row + first, n, p, panels, dtype, ahead, ahead_step)
            WITH_ROWS(count, PASS)
            first += count;
        }
}

static int column_items(const op_t *op) {
    return CEIL_DIV(op->out_width, ITEM_PANELS * (op->kind == GATED ? LANES : 2 * LANES));
}

/* The rows of one item: whole tiles, and about the same number in every item. */
static int block_rows(const op_t *op, int rows) {
    int max_rows = MAX(8 * TILE_ROWS, ROW_BLOCK_BYTES / (4 * op->in_width));
    int even = CEIL_DIV(rows, CEIL_DIV(rows, max_rows));
    return CEIL_DIV(even, TILE_ROWS) * TILE_ROWS;
}

static int matmul_items(const op_t *op, int rows) {
    return rows ? CEIL_DIV(rows, block_rows(op, rows)) * column_items(op) : 0;
}

static void matmul_item(const op_t *op, int rows, int item, int dtype) {
    int block = block_rows(op, rows), row = item / column_items(op) * block;
    int panel = item % column_items(op) * ITEM_PANELS;
#define BLOCK(type) multiply_block(op, row, MIN(block, rows - row), panel, type)
    WITH_DTYPE(dtype, BLOCK)
}

/* Reads one row of the original matrix, so that a tied embedding is stored once. */
static void unpack_row(const op_t *op, int index, float *out, int dtype) {
    size_t panel = index / (2 * LANES), column = index % (2 * LANES);
    if (dtype == BFLOAT16) column = column % LANES * 2 + column / LANES;
    for (int k = 0; k < op->out_width; k++)
        out[k] = load_one(op->weight, (panel * op->out_width + k) * 2 * LANES + column, dtype);
}
