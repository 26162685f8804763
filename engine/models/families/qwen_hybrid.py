"""Qwen3-Next and Qwen3.5: mostly Gated DeltaNet layers, gated attention, a gated shared expert."""

from dataclasses import replace
from typing import Any

from engine.kv_cache.groups import RECURRENT
from engine.models.checkpoint import Checkpoint
from engine.models.config import DeltaNetConfig, ModelConfig
from engine.models.families.family import Family, StackedExperts
from engine.models.families.qwen import QWEN3_MOE

WINDOWS = {"full_attention": 0, "linear_attention": RECURRENT}


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    kinds = hf_config.layer_types
    if "full_attention" not in kinds or set(kinds) - WINDOWS.keys():
        raise ValueError("its layer_types must be full_attention, with or without linear_attention")
    delta_net = DeltaNetConfig(
        key_heads=hf_config.linear_num_key_heads,
        value_heads=hf_config.linear_num_value_heads,
        key_dim=hf_config.linear_key_head_dim,
        value_dim=hf_config.linear_value_head_dim,
        conv_width=hf_config.linear_conv_kernel_dim,
        interleaved=hf_config.model_type == "qwen3_next",
    )
    if min(delta_net.key_heads, delta_net.key_dim, delta_net.value_dim, delta_net.conv_width) < 1:
        raise ValueError("its linear attention has a size that is not positive")
    if delta_net.value_heads % delta_net.key_heads or delta_net.key_heads % config.kv_heads:
        raise ValueError(
            "linear_num_value_heads must be a multiple of linear_num_key_heads, "
            "and that of num_key_value_heads"
        )
    if moe := config.mixture:
        moe = replace(moe, shared_size=hf_config.shared_expert_intermediate_size, shared_gate=True)
    return replace(
        config,
        windows=tuple(WINDOWS[kind] for kind in kinds),
        delta_net=delta_net if "linear_attention" in kinds else None,
        mixture=moe,
        attention_gate=True,
        norm_offset=1.0,
        tied_head=config.tied_head or hf_config.tie_word_embeddings,
    )


def _experts(checkpoint: Checkpoint, block: str, config: ModelConfig) -> StackedExperts | None:
    moe, name = config.mixture, f"{block}.experts.gate_up_proj"
    if not (moe and name in checkpoint):
        return None
    count, hidden, inner = moe.experts, config.hidden_size, moe.inner_size
    return StackedExperts(
        router=checkpoint.tensor(f"{block}.gate.weight", count, hidden),
        gate_up=checkpoint.tensor(name, count, 2 * inner, hidden).__getitem__,
        down=checkpoint.tensor(f"{block}.experts.down_proj", count, hidden, inner).__getitem__,
    )


DENSE = Family(
    biases=("attention_bias",), head_norms=True, partial_rotary=True, configure=_configure
)
MOE = replace(DENSE, experts=QWEN3_MOE.experts, stacked_experts=_experts)
