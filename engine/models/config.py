"""A checkpoint's config.json, read as transformers reads it and reduced to what the model uses."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from engine.models.checkpoint import Checkpoint
from engine.models.families import FAMILIES, TEXT_PREFIXES, Family

# Other RoPE types change their frequencies as a sequence grows, which invalidates its cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class MoEConfig:
    experts: int
    chosen: int  # top-k: the experts that each token is routed to
    normalized: bool
    inner_size: int
    layers: tuple[int, ...]  # the indices of the MoE layers


@dataclass(frozen=True)
class ModelConfig:
    """The fingerprint hashes the names of these fields, and of `Family`'s and `MoEConfig`'s."""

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
    # The fingerprint has `rope`, not the frequencies, whose last bits may differ between machines.
    rope: dict[str, Any]
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    family: Family = FAMILIES["llama"]
    prefix: str = "model"
    windows: tuple[int, ...] = ()  # each layer's sliding window; empty if no layer has one
    mixture: MoEConfig | None = None

    def rotary_table(self, positions: int) -> torch.Tensor:
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.rope_frequencies))
        # Computed in float64, so that any machine's cosine rounds to the same float32.
        cos_sin = torch.cat([angles.double().cos(), angles.double().sin()], dim=1)
        return (cos_sin * self.rope_scale).float()

    def architecture(self) -> dict[str, Any]:
        """What the fingerprint hashes. Defaults are left out, so adding a field changes no hash."""
        plain = dataclasses.asdict(self)
        return {
            field.name: plain[field.name]
            for field in dataclasses.fields(self)
            if not field.name.startswith("rope_") and getattr(self, field.name) != field.default
        }


def read_config(checkpoint: Checkpoint) -> Any:
    """The transformers config. Refuses all but causal models whose code is in transformers."""
    raw, kind = checkpoint.config, str(checkpoint.config.get("model_type"))
    own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    if not isinstance(auto_map := raw.get("auto_map") or {}, dict):
        raise checkpoint.error("config.json: auto_map is not a JSON object")
    remote = str(auto_map.get("AutoModelForCausalLM") or "")
    if (remote and remote.rpartition(".")[2] != own_class) or (
        kind not in CONFIG_MAPPING and auto_map
    ):
        raise checkpoint.error("it needs remote code (auto_map), which kvrelay never runs")
    if not (own_class or kind in TEXT_PREFIXES):
        raise checkpoint.error(f"its model_type {kind!r} is no causal language model known here")
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if getattr(config.get_text_config(), "is_causal", True) is False:
            raise ValueError("the model is not causal (is_causal)")
        ropes = getattr(config.get_text_config(), "rope_parameters", None) or {}
        for rope in [ropes] if "rope_type" in ropes else filter(None, ropes.values()):
            if (name := rope["rope_type"]) not in ROPE_TYPES:
                raise ValueError(f"rope_type {name!r} is not one of {', '.join(ROPE_TYPES)}")
    except Exception as error:
        raise checkpoint.error(f"config.json: {' '.join(str(error).split())}") from None
    return config


def why_not_tuned(hf_config: Any) -> str:
    """Why the model needs the transformers back end, or "" if llama.py can run it."""
    config = hf_config.get_text_config() if hf_config.model_type in TEXT_PREFIXES else hf_config
    if config.model_type not in FAMILIES:
        return f"its model_type is {config.model_type!r}"
    if config.hidden_act != "silu":
        return f"its hidden_act is {config.hidden_act!r}"
    if _head_dim(config) % 2 or config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "its rotary embeddings cover part of a head"
    return ""


def reduce_config(hf_config: Any) -> ModelConfig:
    """For a tuned family. Raises `ValueError` if the config contradicts itself."""
    config = hf_config.get_text_config()
    family, rope = FAMILIES[config.model_type], dict(config.rope_parameters)
    head_dim, layers = _head_dim(config), config.num_hidden_layers
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    windows = layer_windows(config, layers) if family.windows else ()
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        attention_bias="attention_bias" in family.biases and config.attention_bias,
        mlp_bias="mlp_bias" in family.biases and config.mlp_bias,
        tied_head=hf_config.tie_word_embeddings,
        context_length=config.max_position_embeddings,
        rope={k: float(v) if isinstance(v, int) else v for k, v in rope.items() if k != "type"},
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        family=family,
        prefix=TEXT_PREFIXES.get(hf_config.model_type, "model"),
        windows=windows if any(windows) else (),
        mixture=_moe_config(config, family.experts.size_key) if family.experts else None,
    )


def layer_windows(config: Any, layers: int) -> tuple[int, ...]:
    """Each layer's sliding window, or 0 for full attention. Other layers raise `ValueError`."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"its layers of type {min(unknown)!r} need another kind of cache")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _moe_config(config: Any, size_key: str) -> MoEConfig:
    every, dense = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    experts, chosen = config.num_local_experts, config.num_experts_per_tok
    if not 0 < chosen <= experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, but there are {experts} experts")
    layers = [n for n in range(config.num_hidden_layers) if n not in dense and (n + 1) % every == 0]
    normalized = getattr(config, "norm_topk_prob", True)
    return MoEConfig(
        experts, chosen, normalized, inner_size=getattr(config, size_key), layers=tuple(layers)
    )
