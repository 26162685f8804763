/* The kernels, compiled for AVX2. */
#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define ISA kvrelay_avx2
#include "ops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
