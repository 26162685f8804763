/* Dot products of bytes, four to a lane. With simd.h, this is all that differs between instruction
 * sets. The sums are exact, so every instruction set gives the same ones. */
#pragma once
#include "simd.h"

typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

#if LANES == 16
#define NATIVE(x) ((__m512i)(x))
#define splat_bits(x) ((bits)_mm512_set1_epi32(x))
#define multiply_pairs(u, s) ((shorts)_mm512_maddubs_epi16(NATIVE(u), NATIVE(s)))
#define add_pairs(x) ((bits)_mm512_madd_epi16(NATIVE(x), NATIVE(splat_bits(0x10001))))
#define load_uint8(p) ((bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(p))))
#define look_up(table, x) ((bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), NATIVE(x)))
#else
#define NATIVE(x) ((__m256i)(x))
#define splat_bits(x) ((bits)_mm256_set1_epi32(x))
#define multiply_pairs(u, s) ((shorts)_mm256_maddubs_epi16(NATIVE(u), NATIVE(s)))
#define add_pairs(x) ((bits)_mm256_madd_epi16(NATIVE(x), NATIVE(splat_bits(0x10001))))
#define load_uint8(p) ((bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(p))))
#define look_up(table, x) ((bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), NATIVE(x)))
#endif

#ifndef VNNI
#define VNNI 0
#endif

INLINE int is_int8(int format) { return format == WEIGHT_INT8 || format == WEIGHT_ANY_INT8; }

/* The instructions multiply an unsigned byte by a signed one, so a weight is raised by this much. */
INLINE int weight_offset(int format) {
    return format == WEIGHT_INT4 ? 8 : format == WEIGHT_FP4 ? 12 : 128;
}

/* Four inputs' weights for the first or second vector of a panel, raised by `weight_offset`. */
INLINE bits load_codes(const char *p, int second, int format) {
    if (is_int8(format)) return (bits)AT(p + second * 4 * LANES);
    bits codes = (bits)AT(p) >> 4 * second & 0x0f0f0f0fu;
    if (format == WEIGHT_INT4) return codes;
    /* Twice an E2M1 value is an integer. */
    return look_up(_mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), codes);
}

INLINE int sums_are_wide(int format) { return VNNI || format == WEIGHT_ANY_INT8; }

/* Otherwise a block is summed in 16 bits, each half of a lane taking two inputs of every four.
 * Raised 4-bit integers just fit. With the other formats a sum may wrap around on its way. It starts
 * at minus what the offset will add, so it ends at its true value, which fits. */
INLINE int sums_wrap(int format) { return !sums_are_wide(format) && format != WEIGHT_INT4; }

/* Keeps a sum in its register. Otherwise GCC reorders the integer additions, and spills every sum. */
#ifndef PIN
#define PIN(sum) __asm__("" : "+v"(sum))
#endif

INLINE bits add_dot(bits sums, bits unsigned_bytes, bits signed_bytes) {
#if VNNI
    return (bits)_mm512_dpbusd_epi32(NATIVE(sums), NATIVE(unsigned_bytes), NATIVE(signed_bytes));
#else
    sums = (bits)((shorts)sums + multiply_pairs(unsigned_bytes, signed_bytes));
    PIN(sums);
    return sums;
#endif
}

/* The same with sums of 32 bits on every instruction set. */
INLINE bits add_wide_dot(bits sums, bits unsigned_bytes, bits signed_bytes) {
    if (VNNI) return add_dot(sums, unsigned_bytes, signed_bytes);
    sums += add_pairs(multiply_pairs(unsigned_bytes, signed_bytes));
    PIN(sums);
    return sums;
}

INLINE vec to_floats(bits x) { return __builtin_convertvector((ints)x, vec); }

/* Rounds two vectors of values from 0 to 255. */
INLINE void store_bytes(void *p, vec first, vec second) {
#if LANES == 16
    _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(first)));
    _mm_storeu_si128((__m128i *)p + 1, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(second)));
#else
    const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
    const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128((__m128i *)p, _mm_shuffle_epi32(bytes, 0xd8));
#endif
}
