/* The AVX-512 kernels for a CPU that has only AVX2: the same source, tiles and packing, with each
 * 512-bit intrinsic done as two 256-bit halves. It is built in place of csrc/avx512.c. */
#include <immintrin.h>

typedef union { __m512 whole; __m256 half[2]; __m512i integers; __m256i half_integers[2]; } pair_t;

#define HALF(x, i) ((pair_t){.whole = (x)}).half[i]
#define JOIN(low, high) ((pair_t){.half = {low, high}}).whole
#define _mm512_set1_ps(x) JOIN(_mm256_set1_ps(x), _mm256_set1_ps(x))
#define _mm512_max_ps(a, b) \
    JOIN(_mm256_max_ps(HALF(a, 0), HALF(b, 0)), _mm256_max_ps(HALF(a, 1), HALF(b, 1)))
#define _mm512_fmadd_ps(a, b, c) fmadd_halves(a, b, c)
#define _mm512_cvtph_ps(x) \
    JOIN(_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))
#define _mm512_cvtepu16_epi32(x)                                              \
    ((pair_t){.half_integers = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)), \
                                _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1))}}).integers

static __m512 fmadd_halves(__m512 a, __m512 b, __m512 c) {
    return JOIN(_mm256_fmadd_ps(HALF(a, 0), HALF(b, 0), HALF(c, 0)),
                _mm256_fmadd_ps(HALF(a, 1), HALF(b, 1), HALF(c, 1)));
}

#define LANES 16
#define ISA kvrelay_avx512
#include "ops.h"
