"""Tensor parallelism: rank 0 is the server, and the other ranks do as it says."""
