"""DeepSeek-V3 and Kimi-K2: latent attention, grouped and biased routing, and shared experts."""

import math
from dataclasses import replace
from typing import Any

from engine.models.config import LatentConfig, ModelConfig
from engine.models.families.family import ExpertNames, Family

EXPERT_NAMES = ExpertNames("mlp", size_key="moe_intermediate_size")


def with_grouped_routing(hf_config: Any, config: ModelConfig) -> ModelConfig:
    moe = config.mixture
    assert moe
    groups, top_groups = hf_config.n_group or 1, hf_config.topk_group or 1
    size, rest = divmod(moe.experts, groups)
    if rest or size < 2 or not 0 < top_groups <= groups or top_groups * size < moe.chosen:
        raise ValueError("its n_group and topk_group do not fit its numbers of experts")
    moe = replace(
        moe,
        layers=tuple(range(hf_config.first_k_dense_replace or 0, config.layers)),
        normalized=bool(moe.normalized),
        choice_bias="gate.e_score_correction_bias",
        factor=float(hf_config.routed_scaling_factor),
        groups=groups,
        top_groups=top_groups,
        shared_size=moe.inner_size * (hf_config.n_shared_experts or 0),
    )
    return replace(config, mixture=moe)


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    mla = LatentConfig(
        query_rank=hf_config.q_lora_rank or 0,
        latent=hf_config.kv_lora_rank,
        rotary=hf_config.qk_rope_head_dim,
        unrotated=hf_config.qk_nope_head_dim,
        value=hf_config.v_head_dim,
        interleaved=bool(hf_config.rope_interleave),
    )
    scale, rope = (mla.unrotated + mla.rotary) ** -0.5, hf_config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return replace(
        with_grouped_routing(hf_config, config),
        mla=mla,
        kv_heads=1,
        head_dim=mla.rotary + mla.latent,
        attention_scale=scale,
    )


DEEPSEEK_V3 = Family(biases=("attention_bias",), experts=EXPERT_NAMES, configure=_configure)
