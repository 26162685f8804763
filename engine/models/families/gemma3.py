"""Gemma 3: mostly sliding windows, with their own RoPE base; four norms a layer; GeGLU."""

from dataclasses import replace
from typing import Any

from engine.kernels.interface import GELU_TANH
from engine.models.config import ModelConfig
from engine.models.families.family import Family


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    return replace(
        config,
        activation=GELU_TANH,
        attention_scale=float(hf_config.query_pre_attn_scalar) ** -0.5,
        post_norms=True,
        norm_offset=1.0,
        embedding_factor=config.hidden_size**0.5,
    )


GEMMA3 = Family(
    biases=("attention_bias",),
    head_norms=True,
    windows=True,
    requires={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "final_logit_softcapping": (None,),
        "use_bidirectional_attention": (None, False),
    },
    configure=_configure,
)
