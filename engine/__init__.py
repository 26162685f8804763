"""Tokens from a model: scheduler, block pool, sampler, models and kernels."""
