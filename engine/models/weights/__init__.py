"""Loads one TP rank's shard of a tuned model's weights, in the layout of its kernels."""
