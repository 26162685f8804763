"""Builds the model that a checkpoint holds: a tuned family, or else the transformers back end."""

import logging
import re
from array import array
from dataclasses import dataclass, replace
from typing import Any

import torch

from common.errors import StartupError
from engine.batch import Batch
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels, Model
from engine.kernels.reference import ReferenceRunner
from engine.kv_cache.spec import KVSpec
from engine.kv_cache.storage import KVShape, KVStorage
from engine.models.checkpoint import Checkpoint
from engine.models.families.table import WITH_IMAGES
from engine.models.hf_config import (
    context_length,
    layer_windows,
    read_config,
    reduce_config,
    text_prefix,
    why_not_tuned,
)
from engine.models.llama import Llama
from engine.models.projections import LoRATargets
from engine.plan import Chunk, ChunkReadout

log = logging.getLogger(__name__)

TRIAL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
SET_BY_TRAINERS = re.compile(
    r"transformers_version|_name_or_path|dtype|use_cache|architectures|.*(_token_id|drop|dropout)"
)


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    lora_targets: LoRATargets
    vocab_size: int
    hidden_size: int
    kv: KVSpec
    context_length: int
    architecture: dict[str, Any]
    has_lm_head: bool
    takes_virtual_tokens: bool = True
    quantization: str | None = None  # --quantization, or the checkpoint's format


def build_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    device: torch.device,
    dtype: torch.dtype,
    max_model_len: int | None,
    tp_group: TPGroup,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    expert_parallel: bool = False,
) -> BuiltModel:
    hf_config = read_config(checkpoint)
    try:
        context = context_length(hf_config, max_model_len)
        if why := why_not_tuned(hf_config):
            tuned_only = {
                "--tensor-parallel": tp_group.shard.ranks > 1,
                "--expert-parallel": expert_parallel,
                "a model with images": hf_config.model_type in WITH_IMAGES,
                "a quantised checkpoint": checkpoint.quantization_config is not None,
                "--quantization": quantization,
            }
            if what := next((name for name, used in tuned_only.items() if used), None):
                raise ValueError(f"{what} needs a tuned family, but {why}")
            # Refuses another kind of cache before the weights are loaded.
            layer_windows(hf_config.get_text_config(), layers=0)
            log.info("running transformers' own code, with paged attention, since %s", why)
            return _build_transformers_model(checkpoint, device, dtype, context)
        config = reduce_config(hf_config, context)
        config = replace(config, prefix=text_prefix(hf_config, checkpoint))
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise checkpoint.error(" ".join(str(error).split())) from None
    heads = min(config.heads, config.delta_net.value_heads) if config.delta_net else config.heads
    if tp_group.shard.ranks > heads:
        raise StartupError(f"--tensor-parallel is more than the model's {heads} heads")
    if config.mla and kv_cache_dtype != "auto":
        raise StartupError(
            f"--kv-cache-dtype {kv_cache_dtype} does not work with MLA: drop the flag"
        )
    experts = config.mixture.experts if config.mixture else 0
    if expert_parallel and experts < tp_group.shard.ranks:
        raise StartupError(
            f"--expert-parallel needs an expert for each rank: the model has {experts}"
        )
    model = Llama(
        config,
        checkpoint,
        kernels,
        context_length=context,
        tp_group=tp_group,
        quantization=quantization,
        expert_parallel=expert_parallel,
    )
    return BuiltModel(
        model=model,
        lora_targets=model.lora_targets,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        kv=config.kv_spec(),
        context_length=context,
        architecture=config.architecture(),
        has_lm_head=model.has_lm_head,
        quantization=model.quantization,
    )


def describe_shape(checkpoint: Checkpoint, max_model_len: int | None) -> dict[str, Any]:
    """The settings in which a checkpoint must equal another, to be loaded in its place."""
    hf_config = read_config(checkpoint)
    try:
        context = context_length(hf_config, max_model_len)
        if why_not_tuned(hf_config):
            settings = hf_config.to_dict().items()
            shape = {name: it for name, it in settings if not SET_BY_TRAINERS.fullmatch(name)}
        else:
            shape = reduce_config(hf_config, context).architecture()
    except ValueError as error:
        raise checkpoint.error(" ".join(str(error).split())) from None
    return {"model_type": hf_config.model_type, "context length": context} | shape


def _build_transformers_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, context: int
) -> BuiltModel:
    # Imported late, because its own imports take a second or two.
    from engine.models.transformers_backend import TransformersModel

    model = TransformersModel(checkpoint, device, dtype, context)
    block_size = len(model.trial_tokens)
    shape = KVShape(
        layers=model.layers,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        block_size=block_size,
        dtype=dtype,
    )
    storage = KVStorage(shape, blocks=2, device=device)
    _check_by_trial(ReferenceRunner(model, storage), model.trial_tokens, model.trial_logits)
    checkpoint.read_all()
    ignored = ("transformers_version", "_name_or_path", "dtype", "torch_dtype")
    architecture = {name: it for name, it in checkpoint.config.items() if name not in ignored}
    return BuiltModel(
        model=model,
        lora_targets=model.lora_targets,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        kv=KVSpec(windows=model.windows, kv_heads=model.kv_heads, head_dim=model.head_dim),
        context_length=context,
        architecture=architecture,
        has_lm_head=model.has_lm_head,
        takes_virtual_tokens=model.takes_virtual_tokens,
    )


@torch.inference_mode()
def _check_by_trial(runner: ReferenceRunner, tokens: list[int], expected: torch.Tensor) -> None:
    """A chunked prefill, batched behind another sequence, must match transformers' own logits."""
    pieces, length = [], len(tokens)
    for start, end in ((0, length - 4), (length - 4, length - 1), (length - 1, length)):
        other = Chunk(0, tokens[::-2], start=0, blocks=array("i", [0]))
        readout = ChunkReadout(range(end - start), logprobs_params=None, next_tokens=[])
        trial = Chunk(1, tokens[start:end], start=start, blocks=array("i", [1]), readout=readout)
        pieces.append(runner(Batch([other, trial], block_size=length)).cpu())
    got, expected = (it - it.mean(1, keepdim=True) for it in (torch.cat(pieces), expected))
    if not (got - expected).norm() <= TRIAL_TOLERANCE[runner.storage.shape.dtype] * expected.norm():
        raise ValueError("it is not causal, or keeps a state besides its keys and values")
