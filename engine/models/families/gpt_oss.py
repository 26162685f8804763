"""gpt-oss: attention sinks, a sliding window in every other layer, and clamped, biased experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from engine.kernels.interface import Activation, AnyWeight
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.families.family import ExpertNames, Family, StackedExperts
from engine.models.formats.mxfp4 import read_stack


def _configure(hf_config: Any, config: ModelConfig) -> ModelConfig:
    activation = Activation(
        slope=getattr(hf_config, "swiglu_alpha", 1.702),
        limit=float(getattr(hf_config, "swiglu_limit", 7.0)),
        shift=1.0,
    )
    return replace(config, sinks=True, activation=activation)


def _experts(checkpoint: Checkpoint, block: str, config: ModelConfig) -> StackedExperts:
    moe = config.mixture
    assert moe
    count, hidden, inner = moe.experts, config.hidden_size, moe.inner_size
    gate_up, down = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"

    def reader(name: str, order: torch.Tensor, inputs: int) -> Callable[[int], AnyWeight]:
        if f"{name}_blocks" in checkpoint:
            read = read_stack(checkpoint, name, count=count, rows=len(order), inputs=inputs)
            return lambda expert: read(expert).rows(order)
        transposed = checkpoint.tensor(name, count, inputs, len(order))
        return lambda expert: transposed[expert].T[order]

    gate_then_up = torch.arange(2 * inner).view(inner, 2).T.flatten()  # They are stored in turns.
    return StackedExperts(
        router=checkpoint.tensor(f"{block}.router.weight", count, hidden),
        router_bias=checkpoint.tensor(f"{block}.router.bias", count),
        gate_up=reader(gate_up, gate_then_up, inputs=hidden),
        gate_up_biases=checkpoint.tensor(f"{gate_up}_bias", count, 2 * inner)[:, gate_then_up],
        down=reader(down, torch.arange(hidden), inputs=inner),
        down_biases=checkpoint.tensor(f"{down}_bias", count, hidden),
    )


GPT_OSS = Family(
    biases=("attention_bias",),
    windows=True,
    experts=ExpertNames("mlp"),
    configure=_configure,
    stacked_experts=_experts,
)
