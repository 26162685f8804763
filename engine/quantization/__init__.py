"""Quantised weights, whatever file they came from and whichever kernels run them."""
