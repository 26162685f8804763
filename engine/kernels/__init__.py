"""The kernel interface and its reference, CPU and GPU implementations."""
