"""Reads a PEFT adapter: LoRA as deltas to this rank's matrices, or prompt tuning as embeddings."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import LoRAWeights, Matrix
from engine.models.checkpoint import digest, json_object
from engine.models.projections import LoRATargets

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_BYTES = 2 << 30
MAX_CONFIG_BYTES = 1 << 20
COMPARED_AT_ONCE = 1 << 20  # elements
LORA_WEIGHT = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# What PEFT adds to the name of a base model's tensor.
PEFT_NAME_PARTS = re.compile(r"^base_model\.model\.|(base_layer|modules_to_save|original_module)\.")
# Options that make an adapter more than `up @ down`. The wildcards also catch PEFT's future ones.
BEYOND_LORA = re.compile(
    r"use_(?!rslora).*|(?!eva|runtime|megatron).*_config|modules_to_save|lora_bias|"
    r"layer_replication|alora_.*|target_parameters|trainable_token_indices"
)
# The values of `init_lora_weights` that leave the base model's weights as they are.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterFiles:
    config: bytes
    weights: bytes

    @classmethod
    def read(cls, folder: Path) -> "AdapterFiles":
        try:
            for name, limit in ((WEIGHTS, MAX_BYTES), (CONFIG, MAX_CONFIG_BYTES)):
                if (folder / name).stat().st_size > limit:
                    raise ValueError(f"{name} is over the limit of {limit:,} bytes")
            return cls((folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None


@dataclass(frozen=True)
class Adapter:
    digest: str  # of the scaled weights, so that config keys without effect do not change it
    deltas: Mapping[Matrix, LoRAWeights]
    virtual_tokens: NDArray[np.float32]  # embeddings that go before the prompt
    base_copies: Collection[str] = ()  # its tensors that only repeat the base model's


def parse_adapter(
    files: AdapterFiles,
    lora_targets: LoRATargets,
    hidden_size: int,
    *,
    base_copies: Collection[str] | None = None,
) -> Adapter:
    """Raises `ValueError` for an adapter that is damaged, unsupported or another model's.

    A follower rank is given rank 0's `base_copies`: the weights may have changed since.
    """
    config, tensors = _read(files)
    unchanged = set(
        _unchanged_base_weights(tensors, lora_targets) if base_copies is None else base_copies
    )
    tensors = {name: it.float() for name, it in sorted(tensors.items()) if name not in unchanged}
    deltas, virtual = {}, torch.empty(0, hidden_size)
    match kind := config.get("peft_type"):
        case "LORA":
            _check_plain(config, unchanged)
            _fold_scaling(config, tensors)
            deltas = _deltas(tensors, lora_targets)
        case "PROMPT_TUNING":
            if others := tensors.keys() - {"prompt_embeddings"}:
                raise ValueError(f"its {min(others)} is not supported in prompt tuning")
            virtual = tensors.get("prompt_embeddings", virtual)
            if virtual.shape != (config.get("num_virtual_tokens"), hidden_size):
                raise ValueError(f"its prompt_embeddings are not virtual tokens of {hidden_size}")
        case _:
            raise ValueError(f"its peft_type is {kind!r:.100}, not LORA or PROMPT_TUNING")
    if not tensors or not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("it has no weights, or some that are not finite once scaled")
    hashes = {name: hashlib.sha256(it.numpy().data).hexdigest() for name, it in tensors.items()}
    return Adapter(digest(hashes, characters=64), deltas, virtual.numpy(), base_copies=unchanged)


def _read(files: AdapterFiles) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if len(files.config) > MAX_CONFIG_BYTES:
        raise ValueError(f"{CONFIG} is over the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        config = json_object(files.config)
    except ValueError as error:
        raise ValueError(f"{CONFIG} is damaged ({error})") from None
    try:
        return config, safetensors.torch.load(files.weights)
    except (ValueError, TypeError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{WEIGHTS} is damaged ({error})") from None


def _unchanged_base_weights(tensors: dict[str, Tensor], lora_targets: LoRATargets) -> set[str]:
    """Finds copies of the base model's tensors. PEFT often saves the embedding and the head."""
    unchanged = set()
    for name, saved in tensors.items():
        own_name = PEFT_NAME_PARTS.sub("", name)
        base = lora_targets.base_weight(own_name)
        if base is None and (base := lora_targets.base_weight(f"model.{own_name}")) is None:
            continue
        if saved.shape != base.shape:
            raise ValueError(
                f"its {own_name} has shape {tuple(saved.shape)}, but the model's has "
                f"{tuple(base.shape)}: it was resized, or is another model's"
            )
        if not _is_copy(saved, base):
            raise ValueError(
                f"its {own_name} differs from the base model's, which is not supported: "
                "merge the adapter into the model"
            )
        unchanged.add(name)
    return unchanged


def _is_copy(saved: Tensor, base: Tensor) -> bool:
    """Whether the two differ only by the rounding of a change of dtype."""

    def equal_as(dtype: torch.dtype) -> bool:
        pairs = zip(*(it.flatten().split(COMPARED_AT_ONCE) for it in (saved, base)), strict=True)
        return all(torch.equal(one.to(dtype), other.to("cpu", dtype)) for one, other in pairs)

    return saved.is_floating_point() and (equal_as(saved.dtype) or equal_as(base.dtype))


def _check_plain(config: dict[str, Any], unchanged: set[str]) -> None:
    """Refuses what is more than LoRA. Saved modules that are unchanged are no more than that."""
    modules = config.get("modules_to_save")
    if isinstance(modules, list) and all(
        any(f".{module}." in name for name in unchanged) for module in modules
    ):
        config = config | {"modules_to_save": None}
    unsupported = [name for name, value in config.items() if value and BEYOND_LORA.fullmatch(name)]
    unsupported += ["bias"] * (config.get("bias", "none") != "none")
    unsupported += ["init_lora_weights"] * (
        config.get("init_lora_weights", True) not in PLAIN_INITS
    )
    if unsupported:
        raise ValueError(f"its {unsupported[0]:.100} is not supported")


def _fold_scaling(config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Multiplies each lora_B by its scaling, in place."""
    for name, tensor in tensors.items():
        if not (matched := LORA_WEIGHT.fullmatch(name)) or tensor.ndim != 2 or not tensor.numel():
            raise ValueError(f"its {name} is no LoRA weight of a projection")
        if matched[2] == "B":
            try:
                patterns = (config.get("alpha_pattern") or {}).items()
                alphas = (
                    it for key, it in patterns if re.fullmatch(rf"(.*\.)?({key})", matched[1])
                )
                alpha, rank = next(alphas, config.get("lora_alpha", 8)), tensor.shape[1]
                tensor *= alpha / (rank**0.5 if config.get("use_rslora") else rank)
            except (TypeError, AttributeError, OverflowError, RecursionError, re.error):
                raise ValueError("its lora_alpha or alpha_pattern is not valid") from None


def _deltas(tensors: dict[str, Tensor], lora_targets: LoRATargets) -> dict[Matrix, LoRAWeights]:
    """Projections fused in one matrix, such as QKV, get one delta, whose rank is their sum."""
    parts = defaultdict[Matrix, list[LoRAWeights]](list)
    for module in sorted({LORA_WEIGHT.sub(r"\1", name) for name in tensors}):
        if lora_targets.is_unserved(module):
            continue
        if not (targets := lora_targets.find(module)):
            raise ValueError(f"it changes {module}, which this model lacks or cannot adapt")
        down, up = (tensors.get(f"base_model.model.{module}.lora_{it}.weight") for it in "AB")
        if down is None or up is None:
            raise ValueError(f"it has only one of lora_A and lora_B for {module}")
        for target in targets:
            if (*up.shape, down.shape[1]) != (target.outputs.size, len(down), target.inputs.size):
                raise ValueError(f"its shapes for {module} are another model's")
            placed = torch.zeros(target.matrix_rows, len(down))
            placed[target.first_row :][: len(target.outputs)] = up[target.outputs.held]
            parts[target.matrix].append(LoRAWeights(down[:, target.inputs.held], placed))
    return {
        matrix: LoRAWeights(
            torch.cat([it.down for it in loras]), torch.cat([it.up for it in loras], 1)
        )
        for matrix, loras in parts.items()
    }
