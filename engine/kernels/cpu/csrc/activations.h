/* PREPARE: puts rows in the form that a quantised matrix multiplies.
 *
 * Inputs are taken in the matrix's own order. For FP8 weights they stay float32. For the others they
 * are rounded to int8, with a scale for each block of a row, so no row depends on another. */
#pragma once
#include "bytes.h"

#define MAX_BLOCK 32
#define PIECE 512 /* inputs that are rounded together */
/* Added to a float32 of this value as an integer, a sum below 2^22 needs no conversion. */
#define MAGIC 12582912.0f
#define MAGIC_BITS 0x4b400000
/* Of the 16 inputs that half a lane sums, in steps of their scale. Rounding them adds at most 2. */
#define MAX_INPUT_NORM (32767 / 224.0f - 2.01f)

typedef struct {
    int8_t codes[MAX_BLOCK];
    uint32_t start; /* of a dot product, less what the weights' offset will add; see `sums_wrap` */
    float scale, minus_total; /* the second is what a zero point multiplies */
} block_t;

/* Rows are shared evenly between tiles, because a tile of few rows leaves the multipliers idle. */
static int tile_height(int rows) { return CEIL_DIV(rows, CEIL_DIV(rows, TILE_ROWS)); }

INLINE int block_size(const quantized_t *m) { return m->group_size % MAX_BLOCK ? MAX_BLOCK / 2 : MAX_BLOCK; }

#define LOAD_BLOCK(x) \
    __m256 x[4];      \
    UNROLLED for (int i = 0; i < 4; i++) x[i] = 8 * i < size ? _mm256_loadu_ps(in + 8 * i) : _mm256_setzero_ps()
#define MAGNITUDE(x) _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x)

/* The magnitude that is rounded to 127.
 *
 * For int8 weights it may be above the block's peak, so that two sums fit 16 bits (see bytes.h). VNNI
 * needs neither limit, but rounds the same way, to give the same results.
 * - vpmaddubsw adds two products, and saturates. They fit if the two inputs' sum is within 127 too.
 * - A half lane's dot product is at most its inputs' norm times its weights' norm (Cauchy-Schwarz). */
INLINE float block_range(const float *in, int size, int format) {
    LOAD_BLOCK(x);
    __m256 peak = _mm256_set1_ps(1e-30f);
    UNROLLED for (int i = 0; i < 4; i++) peak = _mm256_max_ps(peak, MAGNITUDE(x[i]));
    if (is_int8(format)) {
        peak = _mm256_max_ps(peak, MAGNITUDE(_mm256_hadd_ps(x[0], x[1])));
        peak = _mm256_max_ps(peak, MAGNITUDE(_mm256_hadd_ps(x[2], x[3])));
    }
    if (format == WEIGHT_INT8) {
        __m256 squares = _mm256_fmadd_ps(x[0], x[0], x[1] * x[1]) + _mm256_fmadd_ps(x[2], x[2], x[3] * x[3]);
        __m128 halves = _mm256_castps256_ps128(squares) + _mm256_extractf128_ps(squares, 1);
        halves = _mm_sqrt_ps(halves + _mm_permute_ps(halves, 0xb1)) * (127 / MAX_INPUT_NORM);
        peak = _mm256_max_ps(peak, _mm256_zextps128_ps256(halves));
    }
    peak = _mm256_max_ps(peak, _mm256_permute2f128_ps(peak, peak, 1));
    peak = _mm256_max_ps(peak, _mm256_permute_ps(peak, 0x4e));
    return _mm256_max_ps(peak, _mm256_permute_ps(peak, 0xb1))[0];
}

INLINE void round_block(block_t *out, const float *in, int size, int format, float range, float inverse) {
    LOAD_BLOCK(x);
#define ROUNDED(i) _mm256_cvtps_epi32(x[i] * inverse)
    const __m256i first = _mm256_packs_epi32(ROUNDED(0), ROUNDED(1));
    const __m256i second = _mm256_packs_epi32(ROUNDED(2), ROUNDED(3));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i *)out->codes, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), order));

    const __m256i eights = _mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(1));
    __m128i halves = _mm_add_epi32(_mm256_castsi256_si128(eights), _mm256_extracti128_si256(eights, 1));
    halves = _mm_add_epi32(halves, _mm_unpackhi_epi64(halves, halves));
    const int low = _mm_cvtsi128_si32(halves), high = _mm_extract_epi32(halves, 1), offset = weight_offset(format);
    out->start = sums_wrap(format) ? (uint16_t)(-offset * low) | (uint32_t)(-offset * high) << 16
                                   : MAGIC_BITS - offset * (low + high);
    out->scale = range * (format == WEIGHT_FP4 ? 0.5f / 127 : 1.0f / 127);
    out->minus_total = -(low + high) * out->scale;
}

/* It takes three passes, which the CPU overlaps better than one long chain for each block. */
INLINE void round_blocks(block_t *out, size_t stride, const float *in, int inputs, int size, int format) {
    const int count = inputs / size;
    float ranges[PIECE / (MAX_BLOCK / 2)], inverses[PIECE / (MAX_BLOCK / 2)];
    for (ptrdiff_t b = 0; b < count; b++) {
        for (int line = 0; line < size; line += 16) __builtin_prefetch(in + b * size + PIECE + line);
        ranges[b] = block_range(in + b * size, size, format);
    }
    for (ptrdiff_t b = 0; b < count; b++) inverses[b] = 127 / ranges[b];
    for (ptrdiff_t b = 0; b < count; b++)
        round_block(out + b * stride, in + b * size, size, format, ranges[b], inverses[b]);
}

/* The blocks of a tile lie together, as [block][row]. */
static void prepare_row(const op_t *op, int row, int rows) {
    const quantized_t *m = op->weight;
    const int size = block_size(m), height = tile_height(rows), first = row / height * height;
    const int columns = m->columns, format = m->format, stride = MIN(height, rows - first);
    const float *in = op->in + (size_t)row * op->in_width;
    block_t *block = (block_t *)op->prepared + (size_t)first * (columns / size) + row - first;
    for (int k = 0; k < columns; k += PIECE, block += PIECE / size * stride) {
        const int count = MIN(PIECE, columns - k);
        float gathered[PIECE];
        const float *values = in + k;
        if (m->order || k + count > op->in_width) {
            for (int i = 0; i < count; i++) {
                int input = m->order ? m->order[k + i] : k + i;
                gathered[i] = input >= 0 && input < op->in_width ? in[input] : 0;
            }
            values = gathered;
        }
#define ROUND(SIZE, FORMAT) round_blocks(block, stride, values, count, SIZE, FORMAT)
        if (format == WEIGHT_FP8) memcpy((float *)op->prepared + (size_t)row * columns + k, values, 4 * count);
        else if (size < MAX_BLOCK) ROUND(MAX_BLOCK / 2, format);
        else if (format == WEIGHT_INT8) ROUND(MAX_BLOCK, WEIGHT_INT8);
        else if (format == WEIGHT_INT4) ROUND(MAX_BLOCK, WEIGHT_INT4);
        else ROUND(MAX_BLOCK, format);
    }
}
