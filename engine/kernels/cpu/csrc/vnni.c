/* The kernels, compiled for AVX-512 with VNNI. */
#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c")
#endif

#define LANES 16
#define VNNI 1
#define ISA kvrelay_vnni
#include "ops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
