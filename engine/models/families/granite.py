"""Granite: Llama with multipliers on its input, scores, residual branches and logits."""

from dataclasses import replace
from typing import Any

from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.families.family import ExpertNames, Family, StackedExperts

# The router, gate and up, and down: as IBM publishes them, and as transformers may save them.
PUBLISHED_NAMES = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
SAVED_NAMES = ("router.weight", "experts.gate_up_proj", "experts.down_proj")


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    for key in ("attention_multiplier", "residual_multiplier", "logits_scaling"):
        if not getattr(hf_config, key) > 0:
            raise ValueError(f"its {key} is not positive")
    # The residual stream is kept divided by its branches' multiplier, so that they are added as
    # they are. Only RMSNorm reads it, for which that changes nothing but epsilon.
    branch = hf_config.residual_multiplier
    return replace(
        config,
        input_factor=hf_config.embedding_multiplier / branch,
        norm_eps=config.norm_eps / branch**2,
        attention_scale=float(hf_config.attention_multiplier),
        logit_factor=1 / hf_config.logits_scaling,
    )


def _experts(checkpoint: Checkpoint, block: str, config: ModelConfig) -> StackedExperts:
    moe = config.mixture
    assert moe
    names = SAVED_NAMES if f"{block}.{SAVED_NAMES[0]}" in checkpoint else PUBLISHED_NAMES
    router, gate_up, down = (f"{block}.{name}" for name in names)
    count, hidden, inner = moe.experts, config.hidden_size, moe.inner_size
    return StackedExperts(
        router=checkpoint.tensor(router, count, hidden),
        gate_up=checkpoint.tensor(gate_up, count, 2 * inner, hidden).__getitem__,
        down=checkpoint.tensor(down, count, hidden, inner).__getitem__,
    )


GRANITE = Family(configure=_configure)
GRANITE_MOE = Family(
    biases=("attention_bias",),
    experts=ExpertNames("block_sparse_moe"),
    configure=_configure,
    stacked_experts=_experts,
)
