"""MiniMax-M2: Mixtral with biased routing, half-rotated heads, and QK norm across heads."""

from dataclasses import replace
from typing import Any

from engine.models.config import ModelConfig
from engine.models.families.family import Family
from engine.models.families.mistral import EXPERT_NAMES


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    moe = config.mixture
    assert moe
    moe = replace(moe, normalized=True, choice_bias="e_score_correction_bias")
    return replace(config, mixture=moe, whole_qk_norm=True)


MINIMAX_M2 = Family(biases=(), experts=EXPERT_NAMES, partial_rotary=True, configure=_configure)
