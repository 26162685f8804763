"""The kernel interface and its back ends: reference, CPU and CUDA."""
