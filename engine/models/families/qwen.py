"""Qwen 2: QKV biases. Qwen 3: QK norm, and experts in some or all layers."""

from dataclasses import replace

from engine.models.families.family import ExpertNames, Family

QWEN2 = Family(biases=(), qkv_bias=True, windows=True)
QWEN3 = Family(biases=("attention_bias",), head_norms=True, windows=True)
QWEN3_MOE = replace(QWEN3, experts=ExpertNames("mlp", size_key="moe_intermediate_size"))
