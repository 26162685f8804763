"""Reads a PEFT adapter: LoRA as deltas to this rank's matrices, or prompt tuning as embeddings."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import LoRAWeights, Matrix
from engine.models.checkpoint import digest
from engine.models.projections import LoRATarget

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_BYTES = 2 << 30
LORA_WEIGHT = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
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
            if (folder / WEIGHTS).stat().st_size > MAX_BYTES:
                raise ValueError(f"{WEIGHTS} is over the limit of {MAX_BYTES:,} bytes")
            return cls((folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None


@dataclass(frozen=True)
class Adapter:
    digest: str  # of the scaled weights, so that config keys without effect do not change it
    deltas: Mapping[Matrix, LoRAWeights]
    virtual_tokens: NDArray[np.float32]  # embeddings that go before the prompt


def parse_adapter(
    files: AdapterFiles, lora_targets: Mapping[str, LoRATarget], hidden_size: int
) -> Adapter:
    """Raises `ValueError` for an adapter that is damaged, unsupported or another model's."""
    try:
        config, tensors = dict(json.loads(files.config)), safetensors.torch.load(files.weights)
    except (ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
        raise ValueError(f"{CONFIG} or {WEIGHTS} is damaged ({error})") from None
    tensors = {name: tensor.float() for name, tensor in sorted(tensors.items())}
    deltas, virtual = {}, torch.empty(0, hidden_size)
    match kind := config.get("peft_type"):
        case "LORA":
            _fold_scaling(config, tensors)
            deltas = _deltas(tensors, lora_targets)
        case "PROMPT_TUNING":
            if others := tensors.keys() - {"prompt_embeddings"}:
                raise ValueError(f"its {min(others)} is not supported in prompt tuning")
            virtual = tensors.get("prompt_embeddings", virtual)
            if virtual.shape != (config.get("num_virtual_tokens"), hidden_size):
                raise ValueError(f"its prompt_embeddings are not virtual tokens of {hidden_size}")
        case _:
            raise ValueError(f"its peft_type is {kind!r}, not LORA or PROMPT_TUNING")
    if not tensors or not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("it has no weights, or some that are not finite once scaled")
    hashes = {name: hashlib.sha256(it.numpy().data).hexdigest() for name, it in tensors.items()}
    return Adapter(digest(hashes, characters=64), deltas, virtual.numpy())


def _fold_scaling(config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Refuses what is not plain LoRA, and multiplies each lora_B by its scaling in place."""
    unsupported = [name for name, value in config.items() if value and BEYOND_LORA.fullmatch(name)]
    unsupported += ["bias"] * (config.get("bias", "none") != "none")
    unsupported += ["init_lora_weights"] * (
        config.get("init_lora_weights", True) not in PLAIN_INITS
    )
    if unsupported:
        raise ValueError(f"its {unsupported[0]} is not supported")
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
            except (TypeError, AttributeError, re.error):
                raise ValueError("its lora_alpha or alpha_pattern is not valid") from None


def _deltas(
    tensors: dict[str, Tensor], lora_targets: Mapping[str, LoRATarget]
) -> dict[Matrix, LoRAWeights]:
    """Projections fused in one matrix, such as QKV, get one delta, whose rank is their sum."""
    parts = defaultdict[Matrix, list[LoRAWeights]](list)
    for module in sorted({LORA_WEIGHT.sub(r"\1", name) for name in tensors}):
        if not (target := lora_targets.get(module)):
            raise ValueError(f"it changes {module}, which this model lacks or cannot adapt")
        down, up = (tensors.get(f"base_model.model.{module}.lora_{it}.weight") for it in "AB")
        if down is None or up is None:
            raise ValueError(f"it has only one of lora_A and lora_B for {module}")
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
