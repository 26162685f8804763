"""The inference engine: scheduler, KV cache, models, kernels and sampling.

Servers use it only through `engine.client.EngineClient`.
"""
