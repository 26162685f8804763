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

#define MAX_TILE_ROWS 8

INLINE size_t input_bytes(int format) { /* of one input, in one panel */
    return format == WEIGHT_INT4 || format == WEIGHT_FP4 ? LANES : 2 * LANES;
}

INLINE size_t panel_scales(const quantized_t *m) { return CEIL_DIV(m->columns, m->group_size) * 2 * LANES; }

INLINE void load_scales(vec *out, const quantized_t *m, size_t first, size_t stride, int vectors) {
#define SCALES(type)                                                                   \
    UNROLLED for (int v = 0; v < vectors; v++)                                         \
        out[v] = load((const char *)m->scales + (first + v / 2 * stride + v % 2 * LANES) * size_of(type), type)
    if (m->scale_dtype == BFLOAT16) SCALES(BFLOAT16);
    else if (m->scale_dtype == FLOAT16) SCALES(FLOAT16);
    else if (m->scale_dtype == FLOAT32) SCALES(FLOAT32);
    else SCALES(FLOAT8);
}

/* Where a tile lies, and what it prefetches: from `ahead` on, `ahead_step` bytes for every 4 inputs. */
typedef struct {
    int row, panel;
    const char *ahead;
    size_t ahead_step;
} tile_t;

INLINE void integer_tile(const quantized_t *m, const void *prepared, tile_t at, vec *sums, int rows,
                         int panels, int format, int size) {
    const int vectors = 2 * panels, blocks = m->columns / size;
    const size_t step = 4 * input_bytes(format), stride = m->columns * input_bytes(format);
    const size_t scale_stride = panel_scales(m);
    const block_t *block = (const block_t *)prepared + (size_t)at.row * blocks;
    const char *weight = m->codes + at.panel * stride;
    size_t scale = at.panel * scale_stride;
    EACH_SUM(rows, vectors) sums[r * vectors + v] = splat(0);
    for (int b = 0, left = m->group_size; b < blocks; b++, block += rows) {
        bits dots[MAX_TILE_ROWS][2 * ITEM_PANELS];
        EACH_SUM(rows, vectors) dots[r][v] = sums_in_shorts(format) ? (bits){0} : splat_bits(block[r].start);
        const char *inputs = (const char *)block->codes;
        UNROLLED for (int i = 0; i < size; i += 4, inputs += 4, weight += step, at.ahead += at.ahead_step) {
            UNROLLED for (int p = 0; p < panels; p++)
                for (size_t line = 0; line < step; line += 64) __builtin_prefetch(at.ahead + p * stride + line, 0, 2);
#define CODES(v) load_codes(weight + v / 2 * stride, v % 2, format)
#define INPUTS(r) splat_bits(*(const any_int32 *)(inputs + r * sizeof *block))
#define DOT(r, v, x, w) dots[r][v] = add_dot(dots[r][v], w, x, format)
            EACH_PRODUCT(bits, rows, INPUTS, vectors, CODES, DOT)
        }

        vec scales[2 * ITEM_PANELS];
        load_scales(scales, m, scale, scale_stride, vectors);
        UNROLLED for (int p = 0; p < panels; p++)
            __builtin_prefetch((const char *)m->scales + (scale + (panels + p) * scale_stride) * size_of(m->scale_dtype), 0, 2);
        EACH_SUM(rows, vectors) {
            bits dot = sums_in_shorts(format) ? add_pairs(dots[r][v]) + splat_bits(block[r].start) : dots[r][v];
            vec scaled = fmadd((vec)dot, scales[v], scales[v] * -MAGIC);
            sums[r * vectors + v] = fmadd(scaled, splat(block[r].scale), sums[r * vectors + v]);
        }
        for (int v = 0; m->zeros && v < vectors; v++) {
            vec zeros = load(m->zeros + scale + v / 2 * scale_stride + v % 2 * LANES, INT8) * scales[v];
            for (int r = 0; r < rows; r++)
                sums[r * vectors + v] = fmadd(zeros, splat(block[r].minus_total), sums[r * vectors + v]);
        }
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
                __builtin_prefetch(at.ahead + p * stride + k * at.ahead_step / 4, 0, 2);
#define FP8_WEIGHTS(v) load(weight + v / 2 * stride + v % 2 * LANES, FLOAT8)
            MULTIPLY_ADD(dots, rows, in + k, depth, vectors, FP8_WEIGHTS)
        }
        load_scales(scales, m, scale, scale_stride, vectors);
        EACH_SUM(rows, vectors) sums[r * vectors + v] = fmadd(dots[r][v], scales[v], sums[r * vectors + v]);
    }
}

/* The panels of a tile. Few rows take several, which keeps more reads from memory in flight. */
INLINE int tile_panels(int rows) { return rows == 1 ? 4 : rows <= SUM_REGISTERS / 6 ? 2 : 1; }

/* One function for each format and block size, which keeps the compiler's time down. */
#define INTEGER_TILE(n) if (n <= INTEGER_ROWS) integer_tile(m, prepared, at, sums, n, tile_panels(n), format, size)
#define DEFINE_TILES(name, FORMAT, SIZE)                                                              \
    static __attribute__((noinline)) void name(const quantized_t *m, const void *prepared, tile_t at, \
                                               vec *restrict sums, int rows) {                        \
        const int format = FORMAT, size = SIZE;                                                       \
        if (rows == 8) { INTEGER_TILE(8); }                                                           \
        else if (rows == 7) { INTEGER_TILE(7); }                                                      \
        else WITH_ROWS(rows, INTEGER_TILE)                                                            \
    }
DEFINE_TILES(int8_by_32, WEIGHT_INT8, 32)
DEFINE_TILES(int8_by_16, WEIGHT_INT8, 16)
DEFINE_TILES(int4_by_32, WEIGHT_INT4, 32)
DEFINE_TILES(int4_by_16, WEIGHT_INT4, 16)
DEFINE_TILES(fp4_by_32, WEIGHT_FP4, 32)
DEFINE_TILES(fp4_by_16, WEIGHT_FP4, 16)

static __attribute__((noinline)) void sum_tile(const quantized_t *m, const void *prepared, tile_t at,
                                               vec *restrict sums, int rows) {
    const int whole = block_size(m) == MAX_BLOCK;
#define FP8_TILE(n) fp8_tile(m, prepared, at, sums, n, tile_panels(n))
    if (m->format == WEIGHT_INT8) (whole ? int8_by_32 : int8_by_16)(m, prepared, at, sums, rows);
    else if (m->format == WEIGHT_INT4) (whole ? int4_by_32 : int4_by_16)(m, prepared, at, sums, rows);
    else if (m->format == WEIGHT_FP4) (whole ? fp4_by_32 : fp4_by_16)(m, prepared, at, sums, rows);
    else WITH_ROWS(rows, FP8_TILE)
}

/* The rows of one item: whole tiles that stay in the L2 cache, and about as many in every item. */
static int prepared_rows(const op_t *op, int rows) {
    const int height = tile_height(op->weight, rows), tiles = CEIL_DIV(rows, height);
    const int max_tiles = MAX(8, ROW_BLOCK_BYTES / (height * op->prepared_bytes));
    return CEIL_DIV(tiles, CEIL_DIV(tiles, max_tiles)) * height;
}

static int quantized_items(const op_t *op, int rows) {
    return rows ? CEIL_DIV(rows, prepared_rows(op, rows)) * column_items(op) : 0;
}

/* Each pass over some panels prefetches its share of the next ones. */
static void quantized_item(const op_t *op, int rows, int item, int lora_dtype) {
    const quantized_t *m = op->weight;
    const int height = tile_height(m, rows), panels = tile_panels(height), item_rows = prepared_rows(op, rows);
    const int first_row = item / column_items(op) * item_rows, end = MIN(rows, first_row + item_rows);
    const int first_panel = item % column_items(op) * ITEM_PANELS, passes = CEIL_DIV(end - first_row, height);
    const size_t step = 4 * input_bytes(m->format), stride = m->columns * input_bytes(m->format);
    vec sums[SUM_REGISTERS];
    for (int panel = first_panel; panel < first_panel + ITEM_PANELS; panel += panels)
        for (int pass = 0, row = first_row; row < end; pass++, row += height) {
            const int count = MIN(height, end - row), width = tile_panels(count);
            if (panel % width) continue; /* a short last tile is wider, and has done these already */
            const char *ahead = m->codes + (panel + panels) * stride + stride * pass / passes;
            sum_tile(m, op->prepared, (tile_t){row, panel, ahead, CEIL_DIV(step, passes)}, sums, count);
            for (int r = 0; m->row_scales && r < count; r++)
                for (int v = 0; v < 2 * width; v++) sums[r * 2 * width + v] *= AT(m->row_scales + (2 * panel + v) * LANES);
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
                      : m->format == WEIGHT_INT8 ? code - 128
                      : m->format == WEIGHT_INT4 ? nibble - 8
                                                 : e2m1[nibble];
        value = (value - (m->zeros ? m->zeros[scale] : 0)) * load_one(m->scales, scale, m->scale_dtype);
        out[input] = m->row_scales ? value * m->row_scales[index] : value;
    }
}
