"""Phi-3 and Phi-4: Llama with its projections stored fused, and often with LongRoPE."""

from dataclasses import replace

from engine.models.families.family import Family

PHI3 = Family(
    biases=(),
    windows=True,
    partial_rotary=True,
    configure=lambda _, config: replace(config, fused_projections=True),
)
