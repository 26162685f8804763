"""The CPU back end: C kernels for AVX2 and AVX-512."""
