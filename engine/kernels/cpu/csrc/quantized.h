/* Prepared rows times a quantised matrix.
 *
 * The matrix has matmul.h's panels. A panel's codes run along the input:
 *   FP8    [input][vector][lane]
 *   int8   [input / 4][vector][lane][4], each raised by 128
 *   4-bit  [input / 4][lane][4], with the first vector in the low nibbles
 * Its scales and zero points are [group][vector][lane].
 *
 * Every output is one chain of multiply-adds along the blocks, whatever tile computes it. */
#pragma once
#include "activations.h"
#include "matmul.h"

#define FEW_ROWS 3 /* so few are bound by memory, and prefetch a line for each line that they read */

INLINE size_t input_bytes(int format) { /* of one input, in one panel */
    return format == WEIGHT_INT4 || format == WEIGHT_FP4 ? LANES : 2 * LANES;
}

INLINE size_t panel_scales(const quantized_t *m) { return CEIL_DIV(m->columns, m->group_size) * 2 * LANES; }

/* Also prefetches those of the next panels. */
INLINE void load_scales(vec *out, const quantized_t *m, size_t first, size_t stride, int vectors) {
#define SCALES(type)                                                                         \
    UNROLLED for (int v = 0; v < vectors; v++) {                                             \
        const char *panel = (const char *)m->scales + (first + v / 2 * stride) * size_of(type); \
        out[v] = load(panel + v % 2 * LANES * size_of(type), type);                          \
        if (v % 2) __builtin_prefetch(panel + vectors / 2 * stride * size_of(type), 0, 2);   \
    }
    if (__builtin_expect(m->scale_dtype == BFLOAT16, 1)) SCALES(BFLOAT16)
    else if (m->scale_dtype == FLOAT16) SCALES(FLOAT16)
    else if (m->scale_dtype == FLOAT32) SCALES(FLOAT32)
    else SCALES(FLOAT8)
}

/* Where a tile lies, and what it prefetches: from `ahead` on, `ahead_step` bytes for every 32 inputs. */
typedef struct {
    int row, panel;
    const char *ahead;
    size_t ahead_step;
} tile_t;

typedef bits dots_t[TILE_ROWS][2 * ITEM_PANELS];

/* One block's dot products, each as a float32 that is MAGIC too high. */
INLINE void dot_block(dots_t dots, const block_t *block, const char *const *weights, size_t next_panels,
                      int rows, int panels, int format, int size) {
    const int vectors = 2 * panels, step = 4 * input_bytes(format);
    const int is_wide = sums_are_wide(format);
    EACH_SUM(rows, vectors) dots[r][v] = is_wide || sums_wrap(format) ? splat_bits(block[r].start) : (bits){0};
    UNROLLED for (int i = 0; i < size / 4; i++) {
        if (rows <= FEW_ROWS)
            UNROLLED for (int p = 0; p < panels; p++)
                UNROLLED for (int line = CEIL_DIV(i * step, 64); line < CEIL_DIV((i + 1) * step, 64); line++)
                    __builtin_prefetch(weights[p] + next_panels + 64 * line, 0, 2);
#define CODES(v) load_codes(weights[v / 2] + i * step, v % 2, format)
#define INPUTS(r) splat_bits(((const any_int32 *)block[r].codes)[i])
#define DOT(r, v, x, w) dots[r][v] = is_wide ? add_wide_dot(dots[r][v], w, x) : add_dot(dots[r][v], w, x)
        EACH_PRODUCT(bits, rows, INPUTS, vectors, CODES, DOT)
    }
    if (!is_wide) EACH_SUM(rows, vectors) {
        dots[r][v] = add_pairs(dots[r][v]) + splat_bits(sums_wrap(format) ? MAGIC_BITS : block[r].start);
        PIN(dots[r][v]);
    }
}

INLINE void add_block(vec *sums, dots_t dots, const block_t *block, const vec *scales, int rows, int vectors) {
    UNROLLED for (int v = 0; v < vectors; v++)
        UNROLLED for (int r = 0; r < rows; r++) {
            dots[r][v] = (bits)fmadd((vec)dots[r][v], scales[v], scales[v] * -MAGIC);
            PIN(dots[r][v]);
        }
    UNROLLED for (int r = 0; r < rows; r++) {
        vec scale = splat(block[r].scale);
        PIN(scale);
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r * vectors + v] = fmadd((vec)dots[r][v], scale, sums[r * vectors + v]);
    }
}

INLINE void integer_tile(const quantized_t *m, const void *prepared, tile_t at, vec *sums, int rows,
                         int panels, int format, int size) {
    const int vectors = 2 * panels, blocks = m->columns / size;
    const size_t stride = m->columns * input_bytes(format), scale_stride = panel_scales(m);
    const size_t ahead_step = at.ahead_step * size / MAX_BLOCK;
    const block_t *block = (const block_t *)prepared + (size_t)at.row * blocks, *end = block + rows * blocks;
    const char *weights[ITEM_PANELS];
    UNROLLED for (int p = 0; p < panels; p++) weights[p] = m->codes + (at.panel + p) * stride;
    size_t scale = at.panel * scale_stride;
    EACH_SUM(rows, vectors) sums[r * vectors + v] = splat(0);
    for (int left = m->group_size; block < end; block += rows, at.ahead += ahead_step) {
        for (size_t line = 0; rows > FEW_ROWS && line < ahead_step; line += 64)
            UNROLLED for (int p = 0; p < panels; p++) __builtin_prefetch(at.ahead + p * stride + line, 0, 2);
        dots_t dots;
        vec scales[2 * ITEM_PANELS];
        dot_block(dots, block, weights, panels * stride, rows, panels, format, size);
        load_scales(scales, m, scale, scale_stride, vectors);
        add_block(sums, dots, block, scales, rows, vectors);
        for (int v = 0; __builtin_expect(m->zeros != NULL, 0) && v < vectors; v++) {
            vec zeros = load(m->zeros + scale + v / 2 * scale_stride + v % 2 * LANES, INT8) * scales[v];
            for (int r = 0; r < rows; r++)
                sums[r * vectors + v] = fmadd(zeros, splat(block[r].minus_total), sums[r * vectors + v]);
        }
        UNROLLED for (int p = 0; p < panels; p++) weights[p] += size * input_bytes(format);
        if (!(left -= size)) left = m->group_size, scale += 2 * LANES;
    }
}

INLINE void fp8_tile(const quantized_t *m, const void *prepared, tile_t at, vec *sums, int rows, int panels) {
    const int vectors = 2 * panels;
    const size_t depth = m->columns, stride = depth * 2 * LANES, scale_stride = panel_scales(m);
    const float *in = (const float *)prepared + at.row * depth;
    const char *weight = m->codes + at.panel * stride;
    EACH_SUM(rows, vectors) sums[r * vectors + v] = splat(0);
    for (size_t k = 0, scale = at.panel * scale_stride; k < depth; scale += 2 * LANES) {
        vec dots[TILE_ROWS][2 * ITEM_PANELS], scales[2 * ITEM_PANELS];
        EACH_SUM(rows, vectors) dots[r][v] = splat(0);
        for (size_t end = MIN(depth, k + m->group_size); k < end; k++, weight += 2 * LANES) {
            UNROLLED for (int p = 0; p < panels; p++)
                __builtin_prefetch(at.ahead + p * stride + k * at.ahead_step / MAX_BLOCK, 0, 2);
#define FP8_WEIGHTS(v) load(weight + v / 2 * stride + v % 2 * LANES, FLOAT8)
            MULTIPLY_ADD(dots, rows, in + k, depth, vectors, FP8_WEIGHTS)
        }
        load_scales(scales, m, scale, scale_stride, vectors);
        EACH_SUM(rows, vectors) sums[r * vectors + v] = fmadd(dots[r][v], scales[v], sums[r * vectors + v]);
    }
}

/* One function for each format and block size, which keeps the compiler's time down. */
#define INTEGER_TILE(n) integer_tile(m, prepared, at, sums, n, panels_for(n), format, size)
#define DEFINE_TILES(name, FORMAT, SIZE)                                                              \
    static __attribute__((noinline)) void name(const quantized_t *m, const void *prepared, tile_t at, \
                                               vec *sums, int rows) {                                 \
        const int format = FORMAT, size = SIZE;                                                       \
        WITH_ROWS(rows, INTEGER_TILE)                                                                 \
    }
DEFINE_TILES(int8_by_32, WEIGHT_INT8, 32)
DEFINE_TILES(int8_by_16, WEIGHT_INT8, 16)
DEFINE_TILES(any_int8_by_32, WEIGHT_ANY_INT8, 32)
DEFINE_TILES(any_int8_by_16, WEIGHT_ANY_INT8, 16)
DEFINE_TILES(int4_by_32, WEIGHT_INT4, 32)
DEFINE_TILES(int4_by_16, WEIGHT_INT4, 16)
DEFINE_TILES(fp4_by_32, WEIGHT_FP4, 32)
DEFINE_TILES(fp4_by_16, WEIGHT_FP4, 16)

static __attribute__((noinline)) void sum_tile(const quantized_t *m, const void *prepared, tile_t at,
                                               vec *restrict sums, int rows) {
    const int whole = block_size(m) == MAX_BLOCK;
#define FP8_TILE(n) fp8_tile(m, prepared, at, sums, n, panels_for(n))
    if (!VNNI && m->format == WEIGHT_ANY_INT8) (whole ? any_int8_by_32 : any_int8_by_16)(m, prepared, at, sums, rows);
    else if (is_int8(m->format)) (whole ? int8_by_32 : int8_by_16)(m, prepared, at, sums, rows);
    else if (m->format == WEIGHT_INT4) (whole ? int4_by_32 : int4_by_16)(m, prepared, at, sums, rows);
    else if (m->format == WEIGHT_FP4) (whole ? fp4_by_32 : fp4_by_16)(m, prepared, at, sums, rows);
    else WITH_ROWS(rows, FP8_TILE)
}

/* The rows of one item: whole tiles that stay in the L2 cache, and about as many in every item. */
static int prepared_rows(const op_t *op, int rows) {
    const int height = tile_height(rows), tiles = CEIL_DIV(rows, height);
    const int max_tiles = MAX(8, ROW_BLOCK_BYTES / (height * op->prepared_bytes));
    return CEIL_DIV(tiles, CEIL_DIV(tiles, max_tiles)) * height;
}

static int quantized_items(const op_t *op, int rows) {
    return rows ? CEIL_DIV(rows, prepared_rows(op, rows)) * column_items(op) : 0;
}

/* Each pass over some panels prefetches its share of the next ones. */
static void quantized_item(const op_t *op, int rows, int item, int lora_dtype) {
    const quantized_t *m = op->weight;
    const int height = tile_height(rows), panels = panels_for(height), item_rows = prepared_rows(op, rows);
    const int first_row = item / column_items(op) * item_rows, end = MIN(rows, first_row + item_rows);
    const int first_panel = item % column_items(op) * ITEM_PANELS, passes = CEIL_DIV(end - first_row, height);
    const size_t stride = m->columns * input_bytes(m->format), share = CEIL_DIV(stride, passes);
    const size_t ahead_step = CEIL_DIV(MAX_BLOCK * input_bytes(m->format), passes);
    vec sums[SUM_REGISTERS];
    for (int panel = first_panel; panel < first_panel + ITEM_PANELS; panel += panels)
        for (int pass = 0, row = first_row; row < end; pass++, row += height) {
            const int count = MIN(height, end - row), width = panels_for(count);
            if (panel & (width - 1)) continue; /* a short last tile is wider, and has done these already */
            const char *ahead = m->codes + (panel + panels) * stride + share * pass;
            prefetch_outputs(op, row, count, panel, width);
            sum_tile(m, op->prepared, (tile_t){row, panel, ahead, ahead_step}, sums, count);
            for (int r = 0; m->row_scales && r < count; r++)
                for (int v = 0; v < 2 * width; v++)
                    sums[r * 2 * width + v] *= AT(m->row_scales + (2 * panel + v) * LANES);
            if (op->adapters) lora_expand(op, sums, row, count, panel, width, lora_dtype);
            finish_tile(op, sums, row, count, panel, width);
        }
}

/* Reads one row of the original matrix, for an embedding. */
static void dequantize_row(const op_t *op, int index, float *out) {
    static const float e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const quantized_t *m = op->weight;
    const size_t panel = index / (2 * LANES), column = index % (2 * LANES), bytes = input_bytes(m->format);
    const uint8_t *codes = (const uint8_t *)m->codes + panel * m->columns * bytes;
    for (int k = 0; k < m->columns; k++) {
        const int input = m->order ? m->order[k] : k, code = codes[(k / 4 * bytes + column % bytes) * 4 + k % 4];
        const int nibble = code >> column / LANES * 4 & 15;
        const size_t scale = panel * panel_scales(m) + k / m->group_size * 2 * LANES + column;
        if (input < 0 || input >= op->out_width) continue;
        float value = m->format == WEIGHT_FP8    ? load_one(codes, k * bytes + column, FLOAT8)
                      : is_int8(m->format)       ? code - 128
                      : m->format == WEIGHT_INT4 ? nibble - 8
                                                 : e2m1[nibble];
        value = (value - (m->zeros ? m->zeros[scale] : 0)) * load_one(m->scales, scale, m->scale_dtype);
        out[input] = m->row_scales ? value * m->row_scales[index] : value;
    }
}
