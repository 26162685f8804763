"""Builds the model that a checkpoint holds: a tuned family, or else through transformers."""

import logging
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from common.errors import StartupError
from engine.batch import Batch
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels, Model
from engine.kernels.reference import ReferenceRunner
from engine.kv_cache.storage import KVShape, KVStorage
from engine.models.checkpoint import Checkpoint
from engine.models.config import read_config, reduce_config, why_not_tuned
from engine.models.families import TEXT_PREFIXES
from engine.models.llama import Llama
from engine.models.projections import LoRATarget
from engine.plan import Chunk, ChunkReadout

log = logging.getLogger(__name__)

TRIAL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    lora_targets: Mapping[str, LoRATarget]
    vocab_size: int
    hidden_size: int
    layers: int
    kv_heads: int  # of all ranks
    head_dim: int
    context_length: int
    architecture: dict[str, Any]
    takes_virtual_tokens: bool = True


def build_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    max_model_len: int | None,
    tp_group: TPGroup,
) -> BuiltModel:
    given = read_config(checkpoint)
    context = _context_length(given, max_model_len)
    try:
        if why := why_not_tuned(given):
            if tp_group.shard.ranks > 1 or given.model_type in TEXT_PREFIXES:
                what = "--tensor-parallel" if tp_group.shard.ranks > 1 else "a model with images"
                raise ValueError(f"{what} needs a tuned family, but {why}")
            log.info("running transformers' own code, with paged attention, since %s", why)
            return _open_generic(checkpoint, device, dtype, context)
        config = reduce_config(given)
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise checkpoint.error(" ".join(str(error).split())) from None
    if tp_group.shard.ranks > config.heads:
        raise StartupError(f"--tensor-parallel is more than the model's {config.heads} heads")
    model = Llama(config, checkpoint, kernels, context, tp_group)
    sizes = (config.vocab_size, config.hidden_size, config.layers, config.kv_heads, config.head_dim)
    return BuiltModel(model, model.lora_targets, *sizes, context, config.architecture())


def _context_length(config: Any, asked: int | None) -> int:
    most = getattr(text := config.get_text_config(), "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if most and rope.get("rope_type") == "yarn":  # Its users often leave that number as it was.
        original = rope.get("original_max_position_embeddings") or most
        most = max(most, int(original * (rope.get("factor") or 1)))
    if not (length := asked or most):
        raise StartupError("the model names no context length: set --max-model-len")
    if length > (most or length):
        raise StartupError(f"--max-model-len {length} is beyond the model's {most} tokens")
    return int(length)


def _open_generic(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, context: int
) -> BuiltModel:
    from engine.models.transformers_backend import (
        TransformersModel,  # Its imports take a second or two.
    )

    model = TransformersModel(checkpoint.folder, device, dtype, context)
    length = len(model.trial_tokens)
    storage = KVStorage(
        KVShape(model.layers, model.kv_heads, model.head_dim, length, dtype), 2, device
    )
    _check_by_trial(ReferenceRunner(model, storage), model.trial_tokens, model.trial_logits)
    checkpoint.read_all()
    sizes = (model.vocab_size, model.hidden_size, model.layers, model.kv_heads, model.head_dim)
    ignored = ("transformers_version", "_name_or_path", "dtype", "torch_dtype")
    architecture = {name: it for name, it in checkpoint.config.items() if name not in ignored}
    return BuiltModel(
        model, model.lora_targets, *sizes, context, architecture, model.takes_virtual_tokens
    )


@torch.inference_mode()
def _check_by_trial(runner: ReferenceRunner, tokens: list[int], expected: torch.Tensor) -> None:
    """In pieces, and behind another sequence, it must give what its own attention gave."""
    pieces, length = [], len(tokens)
    for start, end in ((0, length - 4), (length - 4, length - 1), (length - 1, length)):
        other = Chunk(0, tokens[::-2], 0, array("i", [0]))
        read = ChunkReadout(range(end - start), None, [])
        ours = Chunk(1, tokens[start:end], start, array("i", [1]), readout=read)
        pieces.append(runner(Batch([other, ours], length)).cpu())
    got, expected = (it - it.mean(1, keepdim=True) for it in (torch.cat(pieces), expected))
    if not (got - expected).norm() <= TRIAL_TOLERANCE[runner.storage.shape.dtype] * expected.norm():
        raise ValueError("it is not causal, or keeps a state besides its keys and values")
