"""A checkpoint's config.json, read as transformers reads it and reduced to what the model uses."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.checkpoint import Checkpoint

# The others change their frequencies as a sequence grows, which would void its cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    context_length: int
    rope: dict[str, Any]  # as configured: the frequencies' last bits may differ between machines
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    def rotary_table(self, positions: int) -> torch.Tensor:
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.rope_frequencies))
        # Worked in float64, so that any machine's cosine rounds to the same float32.
        waves = torch.cat([angles.double().cos(), angles.double().sin()], dim=1)
        return (waves * self.rope_scale).float()


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    if (model_type := checkpoint.config.get("model_type")) != "llama":
        raise checkpoint.error(f"its model_type is {model_type!r}; this release runs 'llama'")
    try:
        config = reduce_config(LlamaConfig.from_dict(dict(checkpoint.config)))
    except Exception as error:
        raise checkpoint.error(f"config.json: {' '.join(str(error).split())}") from None
    return config


def reduce_config(config: Any) -> ModelConfig:
    rope, head_dim = dict(config.rope_parameters), config.head_dim
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act!r}; only 'silu' is supported")
    if rope["rope_type"] not in ROPE_TYPES:
        raise ValueError(f"rope_type {rope['rope_type']!r} is not one of {', '.join(ROPE_TYPES)}")
    if head_dim % 2 or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("rotary embeddings must cover a whole head of even size")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_head=config.tie_word_embeddings,
        context_length=config.max_position_embeddings,
        rope={k: float(v) if isinstance(v, int) else v for k, v in rope.items() if k != "type"},
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
    )
