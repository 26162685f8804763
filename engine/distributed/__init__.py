"""Tensor parallelism: the TP group, and how a model is sharded over its ranks."""
