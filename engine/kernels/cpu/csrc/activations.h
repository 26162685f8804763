/* PREPARE: puts rows in the form that a quantised matrix multiplies.
 *
 * Inputs are taken in the matrix's own order. For FP8 weights they stay float32. For the others they
 * are rounded to int8, with a scale for each block of a row, so no row depends on another. */
#pragma once
#include "bytes.h"

#define MAX_BLOCK 32
/* Added to a float32 of this value as an integer, a sum below 2^22 needs no conversion. */
#define MAGIC 12582912.0f
#define MAGIC_BITS 0x4b400000
#define INTEGER_ROWS (LANES == 16 ? 8 : 4) /* the most rows in a tile */

typedef struct {
    int8_t codes[MAX_BLOCK];
    int32_t start; /* of a dot product: MAGIC_BITS, less what the weights' offset will add */
    float scale, minus_total; /* the second is what a zero point multiplies */
} block_t;

/* Rows are shared evenly between tiles, because a tile of few rows leaves the multipliers idle. */
static int tile_height(const quantized_t *m, int rows) {
    return CEIL_DIV(rows, CEIL_DIV(rows, m->format == WEIGHT_FP8 ? TILE_ROWS : INTEGER_ROWS));
}

INLINE int block_size(const quantized_t *m) { return m->group_size % MAX_BLOCK ? MAX_BLOCK / 2 : MAX_BLOCK; }

#define MAGNITUDE(x) _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x)

INLINE void round_block(block_t *out, const float *in, int size, int format) {
    __m256 x[4], peak = _mm256_set1_ps(1e-30f);
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = 8 * i < size ? _mm256_loadu_ps(in + 8 * i) : _mm256_setzero_ps();
        peak = _mm256_max_ps(peak, MAGNITUDE(x[i]));
        /* vpmaddubsw adds two products in 16 bits. With 8-bit weights, those fit if the sum of the two
         * inputs is within an int8's range too. VNNI rounds the same way, to give the same results. */
        if (format == WEIGHT_INT8) peak = _mm256_max_ps(peak, MAGNITUDE(x[i] + _mm256_permute_ps(x[i], 0xb1)));
    }
    peak = _mm256_max_ps(peak, _mm256_permute2f128_ps(peak, peak, 1));
    peak = _mm256_max_ps(peak, _mm256_permute_ps(peak, 0x4e));
    peak = _mm256_max_ps(peak, _mm256_permute_ps(peak, 0xb1));
    const __m256 inverse = 127.0f / peak;
#define ROUNDED(i) _mm256_cvtps_epi32(x[i] * inverse)
    __m256i codes = _mm256_packs_epi16(_mm256_packs_epi32(ROUNDED(0), ROUNDED(1)),
                                       _mm256_packs_epi32(ROUNDED(2), ROUNDED(3)));
    codes = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)out->codes, codes);
    const __m256i parts = _mm256_sad_epu8(codes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    const __m128i halves = _mm256_castsi256_si128(parts) + _mm256_extracti128_si256(parts, 1);
    const int total = halves[0] + halves[1] - 128 * MAX_BLOCK;
    out->start = MAGIC_BITS - weight_offset(format) * total;
    out->scale = peak[0] * (format == WEIGHT_FP4 ? 0.5f / 127 : 1.0f / 127);
    out->minus_total = -total * out->scale;
}

/* The blocks of a tile lie together, as [block][row]. */
static void prepare_row(const op_t *op, int row, int rows) {
    const quantized_t *m = op->weight;
    const int size = block_size(m), height = tile_height(m, rows), first = row / height * height;
    const int columns = m->columns, format = m->format, stride = MIN(height, rows - first);
    const float *in = op->in + (size_t)row * op->in_width;
    block_t *block = (block_t *)op->prepared + (size_t)first * (columns / size) + row - first;
    for (int k = 0; k < columns; k += size, block += stride) {
        float gathered[MAX_BLOCK];
        const float *values = in + k;
        if (m->order || k + size > op->in_width) {
            for (int i = 0; i < size; i++) {
                int input = m->order ? m->order[k + i] : k + i;
                gathered[i] = input >= 0 && input < op->in_width ? in[input] : 0;
            }
            values = gathered;
        }
        if (format == WEIGHT_FP8) memcpy((float *)op->prepared + (size_t)row * columns + k, values, 4 * size);
        else if (size == MAX_BLOCK) round_block(block, values, MAX_BLOCK, format);
        else round_block(block, values, MAX_BLOCK / 2, format);
    }
}
