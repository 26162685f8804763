/* Vectors of LANES floats. With bytes.h, this is all that differs between instruction sets. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "step.h"

/* Tile sizes and data types are passed as constants to functions marked INLINE, so each call site
 * gets a copy whose sums live in registers. */
#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 24")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(1)));
typedef int32_t any_int32 __attribute__((may_alias));
#define AT(address) (*(unaligned_vec *)(address))

#if LANES == 16
#define SUM_REGISTERS 24
#define splat(x) ((vec)_mm512_set1_ps(x))
#define fmadd(a, b, c) ((vec)_mm512_fmadd_ps(a, b, c))
#define maximum(a, b) ((vec)_mm512_max_ps(a, b))
#define load_float16(p) ((vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p))))
#define load_uint16(p) ((bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(p))))
#define load_int8(p) ((vec)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(p)))))
#define load_float8_bits(p) ((vec)_mm512_cvtph_ps( \
    _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(p))), 7) & _mm256_set1_epi16(~0x4000)))
#define LANE_INDEX ((vec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define SUM_REGISTERS 12
#define splat(x) ((vec)_mm256_set1_ps(x))
#define fmadd(a, b, c) ((vec)_mm256_fmadd_ps(a, b, c))
#define maximum(a, b) ((vec)_mm256_max_ps(a, b))
#define load_float16(p) ((vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p))))
#define load_uint16(p) ((bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(p))))
#define load_int8(p) ((vec)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(p)))))
#define load_float8_bits(p) ((vec)_mm256_cvtph_ps( \
    _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)(p))), 7) & _mm_set1_epi16(~0x4000)))
#define LANE_INDEX ((vec){0, 1, 2, 3, 4, 5, 6, 7})
#endif

#define TILE_ROWS 6

/* Expands CALL(n) with n as a constant from 1 to TILE_ROWS. */
#define WITH_ROWS(rows, CALL) \
    switch (rows) {           \
    case 1: CALL(1); break;   \
    case 2: CALL(2); break;   \
    case 3: CALL(3); break;   \
    case 4: CALL(4); break;   \
    case 5: CALL(5); break;   \
    default: CALL(6);         \
    }

/* Expands CALL(dtype) with dtype as a constant. */
#define WITH_DTYPE(dtype, CALL)           \
    switch (dtype) {                      \
    case FLOAT32: CALL(FLOAT32); break;   \
    case BFLOAT16: CALL(BFLOAT16); break; \
    default: CALL(FLOAT16);               \
    }

/* The same for a KV cache, which may also have 8 bits. */
#define WITH_FLOAT_KV_DTYPE(dtype, CALL) if (dtype == FLOAT8) { CALL(FLOAT8); } else WITH_DTYPE(dtype, CALL)
#define WITH_KV_DTYPE(dtype, CALL) if (dtype == INT8) { CALL(INT8); } else WITH_FLOAT_KV_DTYPE(dtype, CALL)

/* An E4M3 code's bits, placed in a float16, give its value divided by this. Subnormals do too. */
#define FLOAT8_FACTOR 256.0f

INLINE size_t size_of(int dtype) { return dtype == FLOAT32 ? 4 : dtype == INT8 || dtype == FLOAT8 ? 1 : 2; }

INLINE vec load(const void *p, int dtype) {
    if (dtype == FLOAT32) return AT(p);
    if (dtype == INT8) return load_int8(p);
    if (dtype == FLOAT8) return load_float8_bits(p) * FLOAT8_FACTOR;
    return dtype == FLOAT16 ? load_float16(p) : (vec)(load_uint16(p) << 16);
}

INLINE float load_one(const void *p, size_t i, int dtype) {
    if (dtype == FLOAT32) return ((const float *)p)[i];
    if (dtype == INT8) return ((const int8_t *)p)[i];
    if (dtype == FLOAT8) return _cvtsh_ss(((const int8_t *)p)[i] * 128 & 0xbfff) * FLOAT8_FACTOR;
    uint16_t half = ((const uint16_t *)p)[i];
    if (dtype == FLOAT16) return _cvtsh_ss(half);
    union { uint32_t word; float value; } wide = {(uint32_t)half << 16};
    return wide.value;
}

INLINE uint8_t to_float8(float value) {
    union { float value; uint32_t word; } size = {fabsf(value)}, subnormal = {fabsf(value) + 16384};
    uint8_t normal = ((size.word + 0x7ffff + (size.word >> 20 & 1)) >> 20) - (120 << 3);
    return (size.value < 0x1p-6f ? (uint8_t)subnormal.word : normal) | (value < 0) << 7;
}

/* Rounds to nearest, ties to even. For 8 bits, the value must be within the type's range. */
INLINE void store_one(void *p, size_t i, float value, int dtype) {
    union { float value; uint32_t word; } wide = {value}, whole = {value + 12582912.0f};
    if (dtype == FLOAT32) ((float *)p)[i] = value;
    else if (dtype == INT8) ((uint8_t *)p)[i] = whole.word;
    else if (dtype == FLOAT8) ((uint8_t *)p)[i] = to_float8(value);
    else if (dtype == FLOAT16) ((uint16_t *)p)[i] = _cvtss_sh(value, 0);
    else ((uint16_t *)p)[i] = (wide.word + 0x7fff + (wide.word >> 16 & 1)) >> 16;
}

/* Runs ADD(r, v, ROW(r), COLUMN(v)) over a tile of `rows` by `vectors`. The shorter side is loaded
 * first and kept, which leaves the most registers for sums. */
#define EACH_PRODUCT(type, rows, ROW, vectors, COLUMN, ADD)                    \
    if (rows < vectors) {                                                      \
        type kept[TILE_ROWS];                                                  \
        UNROLLED for (int r = 0; r < rows; r++) kept[r] = ROW(r);              \
        UNROLLED for (int v = 0; v < vectors; v++) {                           \
            type column = COLUMN(v);                                           \
            UNROLLED for (int r = 0; r < rows; r++) ADD(r, v, kept[r], column); \
        }                                                                      \
    } else {                                                                   \
        type kept[TILE_ROWS];                                                  \
        UNROLLED for (int v = 0; v < vectors; v++) kept[v] = COLUMN(v);        \
        UNROLLED for (int r = 0; r < rows; r++) {                              \
            type value = ROW(r);                                               \
            UNROLLED for (int v = 0; v < vectors; v++) ADD(r, v, value, kept[v]); \
        }                                                                      \
    }

/* sums[r][v] += x[r * stride] * COLUMN(v) */
#define MULTIPLY_ADD(sums, rows, x, stride, vectors, COLUMN)            \
    {                                                                   \
        __auto_type tile_sums = sums;                                   \
        const float *tile_rows = x;                                     \
        const size_t tile_stride = stride;                              \
        EACH_PRODUCT(vec, rows, FLOAT_ROW, vectors, COLUMN, FLOAT_ADD)  \
    }
#define FLOAT_ROW(r) splat(tile_rows[r * tile_stride])
#define FLOAT_ADD(r, v, x, w) tile_sums[r][v] = fmadd(x, w, tile_sums[r][v])

#define EACH_SUM(rows, vectors) \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)

INLINE vec choose(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }

INLINE float sum_lanes(vec x) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

INLINE float max_lane(vec x) {
    __m128 parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    __m128 top = parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) top = _mm_max_ps(top, parts[i]);
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    return _mm_cvtss_f32(_mm_max_ss(top, _mm_movehdup_ps(top)));
}

#define LOG2_E 1.4426950408889634f

/* 2^x for x <= 0, within 2e-7. It is exactly 1 at 0 and exactly 0 below -100, so a masked key
 * changes no sum, and no product becomes a slow subnormal. */
INLINE vec exp2_negative(vec x) {
    const vec rounder = splat(12582912.0f + 127); /* leaves the biased exponent in the low bits */
    vec shifted = x + rounder, f = x - (shifted - rounder);
    vec y = fmadd(splat(1.3264727e-3f), f, splat(9.6715129e-3f));
    y = fmadd(y, f, splat(5.5507337e-2f));
    y = fmadd(y, f, splat(2.4022242e-1f));
    y = fmadd(y, f, splat(6.9314698e-1f));
    y = fmadd(y, f, splat(1));
    return (vec)((bits)(y * (vec)((bits)shifted << 23)) & ~(bits)(x < -100.0f));
}
