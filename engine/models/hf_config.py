"""A checkpoint's config.json, read as transformers reads it and reduced to what the model uses."""

import logging
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from common.errors import StartupError
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig, MoEConfig
from engine.models.families.table import FAMILIES, SAME_AS, TEXT_PREFIXES
from engine.models.rope import ROPE_TYPES, Rope, head_size, rotary_size

log = logging.getLogger(__name__)


def read_config(checkpoint: Checkpoint) -> Any:
    """The transformers config. Refuses all but causal models whose code is in transformers."""
    raw, stated = checkpoint.config, str(checkpoint.config.get("model_type"))
    own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind := SAME_AS.get(stated, stated))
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
        if kind == stated:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        else:
            config = CONFIG_MAPPING[kind].from_dict(raw | {"model_type": kind})
        if getattr(config.get_text_config(), "is_causal", True) is False:
            raise ValueError("the model is not causal (is_causal)")
        _check_rope_types(config)
    except Exception as error:
        raise checkpoint.error(f"config.json: {' '.join(str(error).split())}") from None
    return config


def why_not_tuned(hf_config: Any) -> str:
    """Why the model needs the transformers back end, or "" if llama.py can run it."""
    config = hf_config.get_text_config() if hf_config.model_type in TEXT_PREFIXES else hf_config
    if not (family := FAMILIES.get(config.model_type)):
        return f"its model_type is {config.model_type!r}"
    for key, allowed in family.requires.items():
        if (value := getattr(config, key, None)) not in allowed:
            return f"its {key} is {value!r}"
    is_partial = (rotated := rotary_size(config)) != head_size(config)
    if head_size(config) % 2 or rotated % 2 or not rotated:
        return "its heads, or their rotated parts, are of odd size"
    if is_partial and not family.partial_rotary:
        return "its rotary embeddings cover part of a head"
    return ""


def context_length(hf_config: Any, max_model_len: int | None) -> int:
    limit = getattr(text := hf_config.get_text_config(), "max_position_embeddings", None) or 0
    rope = getattr(text, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or limit
    # Configs that turn on YaRN often leave max_position_embeddings at the unscaled length.
    if limit and rope.get("rope_type") == "yarn":
        limit = max(limit, int(original * (rope.get("factor") or 1)))
    if rope.get("rope_type") == "longrope" and not max_model_len and original < limit:
        log.info("the context is %d tokens; --max-model-len allows up to %d", original, limit)
        return int(original)
    if not (length := max_model_len or limit):
        raise StartupError("the model names no context length: set --max-model-len")
    if length > (limit or length):
        raise StartupError(f"--max-model-len {length} is beyond the model's {limit} tokens")
    return int(length)


def reduce_config(hf_config: Any, context: int = 0) -> ModelConfig:
    """For a tuned family. Raises `ValueError` if the config contradicts itself."""
    config = hf_config.get_text_config()
    family, rope = FAMILIES[config.model_type], dict(config.rope_parameters)
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if rope.get("rope_type") == "longrope":
        rope["is_long"] = context > rope["original_max_position_embeddings"]
    windows = layer_windows(config, config.num_hidden_layers) if family.windows else ()
    as_llama = ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", 0),
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_size(config),
        norm_eps=config.rms_norm_eps,
        attention_bias="attention_bias" in family.biases and config.attention_bias,
        mlp_bias="mlp_bias" in family.biases and config.mlp_bias,
        tied_head=hf_config.tie_word_embeddings,
        context_length=config.max_position_embeddings,
        rope={k: float(v) if isinstance(v, int) else v for k, v in rope.items() if k != "type"},
        rope_full=Rope.of(config, layer_type="full_attention", context_length=context),
        rope_sliding=Rope.of(config, layer_type="sliding_attention", context_length=context),
        family=family,
        windows=windows if any(windows) else (),
        mixture=_moe_config(config, family.experts.size_key) if family.experts else None,
    )
    return family.configure(config, as_llama)


def text_prefix(hf_config: Any, checkpoint: Checkpoint) -> str:
    """What the names of the language model's tensors begin with."""
    prefixes = TEXT_PREFIXES.get(hf_config.model_type, ("model",))
    return next((it for it in prefixes if f"{it}.norm.weight" in checkpoint), prefixes[0])


def layer_windows(config: Any, layers: int) -> tuple[int, ...]:
    """Each layer's sliding window, or 0 for full attention. Other layers raise `ValueError`."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"its layers of type {min(unknown)!r} need another kind of cache")
    if window < 0:
        raise ValueError(f"its sliding_window is {window}")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _check_rope_types(hf_config: Any) -> None:
    config = hf_config.get_text_config()
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes] if "rope_type" in ropes else filter(None, ropes.values()):
        # Only llama.py can hold LongRoPE to one set of frequencies.
        is_fixed = rope["rope_type"] == "longrope" and not why_not_tuned(hf_config)
        if (name := rope["rope_type"]) not in ROPE_TYPES and not is_fixed:
            raise ValueError(f"rope_type {name!r} is not one of {', '.join(ROPE_TYPES)}")


def _moe_config(config: Any, size_key: str) -> MoEConfig:
    every, dense = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 0)
    chosen = config.num_experts_per_tok
    if not 0 < chosen <= experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, but there are {experts} experts")
    layers = [n for n in range(config.num_hidden_layers) if n not in dense and (n + 1) % every == 0]
    normalized = getattr(config, "norm_topk_prob", True)
    return MoEConfig(
        experts, chosen, normalized, inner_size=getattr(config, size_key), layers=tuple(layers)
    )
