"""Continuous batching: which requests hold KV blocks, and what each step computes."""
