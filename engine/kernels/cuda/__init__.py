"""The CUDA back end: Triton kernels, cuBLAS and CUDA graphs."""
