"""How a family describes itself."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from engine.kernels.interface import AnyWeight
from engine.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from engine.models.config import ModelConfig


@dataclass(frozen=True)
class ExpertNames:
    """What a family's checkpoints call the parts of an MoE layer."""

    block: str  # the MoE module within a layer
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    size_key: str = "intermediate_size"  # the config's key for an expert's intermediate size


@dataclass(frozen=True, kw_only=True)
class StackedExperts:
    """An MoE layer whose checkpoint has one tensor for all experts. Gate's rows precede up's."""

    router: Tensor
    gate_up: Callable[[int], AnyWeight]  # reads one expert's matrix
    down: Callable[[int], AnyWeight]
    router_bias: Tensor | None = None
    gate_up_biases: Tensor | None = None
    down_biases: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    """By default, Llama."""

    biases: tuple[str, ...] = ("attention_bias", "mlp_bias")  # the config's keys that it obeys
    qkv_bias: bool = False  # Q, K and V always have a bias, and no other projection has one.
    head_norms: bool = False  # QK norm: an RMSNorm on each query and key head
    windows: bool = False  # whether it obeys `sliding_window` and `layer_types`
    experts: ExpertNames | None = None

    partial_rotary: bool = False  # whether it obeys `partial_rotary_factor`
    # The values that these keys must have. With others it runs on the transformers back end.
    requires: Mapping[str, tuple[Any, ...]] = field(
        default_factory=lambda: {"hidden_act": ("silu",)}
    )
    # From transformers' config and what it would mean for Llama, makes the model's own.
    configure: Callable[[Any, "ModelConfig"], "ModelConfig"] = lambda hf_config, config: config
    # Given the MoE module's name. None if each expert has tensors of its own.
    stacked_experts: Callable[[Checkpoint, str, "ModelConfig"], StackedExperts | None] = (
        lambda checkpoint, block, config: None
    )

    def traits(self) -> dict[str, Any]:
        """The traits that the fingerprint hashes. The others act through a `ModelConfig`."""
        names = ("biases", "qkv_bias", "head_norms", "windows")
        experts = self.experts and dataclasses.asdict(self.experts)
        return {name: getattr(self, name) for name in names} | {"experts": experts}
