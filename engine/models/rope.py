"""Rotary position embeddings: their frequencies, as transformers computes them, and their table."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Other RoPE types change their frequencies as a sequence grows, which invalidates its cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of a head's rotated items
    scale: float

    @classmethod
    def of(cls, config: Any, *, layer_type: str, context_length: int) -> "Rope":
        """LongRoPE gets the factors for `context_length`, at every position."""
        by_layer = layer_type if layer_type in config.rope_parameters else None
        parameters = rope_parameters(config, layer_type)
        if (kind := parameters["rope_type"]) == "default":
            size = rotary_size(config)
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            compute = ROPE_INIT_FUNCTIONS[kind]
            frequencies, scale = compute(config, seq_len=context_length, layer_type=by_layer)
        return cls(tuple(frequencies.tolist()), scale)

    def table(self, positions: int) -> torch.Tensor:
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        # Computed in float64, so that any machine's cosine rounds to the same float32.
        cos_sin = torch.cat([angles.double().cos(), angles.double().sin()], dim=1)
        return (cos_sin * self.scale).float()


def rope_parameters(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    """A config has one set, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get(layer_type) or parameters)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def rotary_size(config: Any) -> int:
    return int(head_size(config) * rope_parameters(config).get("partial_rotary_factor", 1))
