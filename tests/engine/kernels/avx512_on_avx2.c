/* The AVX-512 kernels for a CPU that has only AVX2: the same source, tiles and packing, with each
 * 512-bit intrinsic done as two 256-bit halves. It is built in place of csrc/avx512.c and vnni.c. */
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

#define LOW(x) ((pair_t){.integers = (x)}).half_integers[0]
#define HIGH(x) ((pair_t){.integers = (x)}).half_integers[1]
#define JOIN_INTEGERS(low, high) ((pair_t){.half_integers = {low, high}}).integers
#define IN_HALVES(name, intrinsic)                                                  \
    static __m512i name(__m512i a, __m512i b) {                                     \
        return JOIN_INTEGERS(intrinsic(LOW(a), LOW(b)), intrinsic(HIGH(a), HIGH(b))); \
    }
IN_HALVES(maddubs_halves, _mm256_maddubs_epi16)
IN_HALVES(madd_halves, _mm256_madd_epi16)
IN_HALVES(shuffle_halves, _mm256_shuffle_epi8)

typedef int words_t __attribute__((vector_size(64)));

/* The unsigned bytes go in two parts, of which no pair of products can saturate. */
static __attribute__((noinline)) __m512i dot_bytes(__m512i sums, __m512i u, __m512i s) {
    const __m512i ones = (__m512i)((words_t){0} + 0x10001), top = (__m512i)((words_t){0} + (int)0x80808080);
    return (__m512i)((words_t)sums + (words_t)madd_halves(maddubs_halves(u & top, s), ones) +
                     (words_t)madd_halves(maddubs_halves(u & ~top, s), ones));
}

#define _mm512_maddubs_epi16 maddubs_halves
#define _mm512_madd_epi16 madd_halves
#define _mm512_shuffle_epi8 shuffle_halves
#define _mm512_dpbusd_epi32 dot_bytes
#define _mm512_set1_epi32(x) ((words_t){0} + (x))
#define _mm512_broadcast_i32x4(x) JOIN_INTEGERS(_mm256_broadcastsi128_si256(x), _mm256_broadcastsi128_si256(x))
#define _mm512_cvtepi32_ps(x) __builtin_convertvector((words_t)(x), __m512)
#define _mm512_cvtepi8_epi32(x) JOIN_INTEGERS(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtepu8_epi32(x) JOIN_INTEGERS(_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtps_epi32(x) JOIN_INTEGERS(_mm256_cvtps_epi32(HALF(x, 0)), _mm256_cvtps_epi32(HALF(x, 1)))
#define _mm512_cvtepi32_epi8(x) (__m128i) __builtin_convertvector((words_t)(x), __v16qi)

#define PIN(sum) /* no register holds so wide a sum */
#define LANES 16
#include "ops.h"
