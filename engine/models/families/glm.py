"""GLM-4.5: DeepSeek's experts, with grouped-query attention whose heads are half rotated."""

from dataclasses import replace
from typing import Any

from engine.models.config import ModelConfig
from engine.models.families.deepseek import EXPERT_NAMES, with_grouped_routing
from engine.models.families.family import Family


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    family = replace(
        config.family, qkv_bias=hf_config.attention_bias, head_norms=hf_config.use_qk_norm
    )
    return replace(with_grouped_routing(hf_config, config), family=family)


GLM4_MOE = Family(biases=(), experts=EXPERT_NAMES, partial_rotary=True, configure=_configure)
