"""The inference engine: scheduler, KV cache, models, kernels and sampling.

Servers reach the scheduler and the worker only through `engine.client.EngineClient`.
"""
