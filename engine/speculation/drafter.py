"""Loads what `--speculative draft` guesses with: a draft model, or the checkpoint's MTP layer."""

from dataclasses import dataclass, replace

import torch

from common.errors import StartupError
from common.settings import EngineSettings
from engine.distributed.sharding import Shard
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels, Model
from engine.kv_cache.spec import KVSpec
from engine.kv_cache.storage import KVShape
from engine.models import hub
from engine.models.checkpoint import Checkpoint, digest
from engine.models.llama import Llama
from engine.models.matrices import check_weights_fit, loaded_bytes
from engine.models.mtp import PredictionLayer, find_layer
from engine.models.registry import BuiltModel, build_model

MAX_PADDING = 1 / 256  # of a vocabulary. Two sizes of one family may pad theirs differently.


@dataclass(frozen=True, kw_only=True)
class Drafter:
    model: Model
    shape: KVShape  # of the draft pool
    vocab_size: int
    digest: str  # Servers that have the same one can use each other's draft KV.


def open_draft(settings: EngineSettings, target: Checkpoint) -> Checkpoint:
    """Refuses a draft that cannot serve before any weights are loaded."""
    if not settings.draft_model:
        if not find_layer(target):
            raise StartupError(
                f"--speculative draft needs --draft-model: {settings.model} has no multi-token "
                "prediction layer"
            )
        return Checkpoint(target.folder)  # Its tensors stay out of the target's fingerprint.
    folder = hub.locate(settings.draft_model, flag="--draft-model")
    try:
        draft = Checkpoint(folder)
        is_same = draft.tokenizer_digest(added=False) == target.tokenizer_digest(added=False)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from None
    if not is_same:
        raise StartupError(
            f"--draft-model {settings.draft_model} has another vocabulary than {settings.model}"
        )
    return draft


def load_drafter(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    *,
    target: BuiltModel,
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
) -> Drafter:
    """Rank 0 holds all of it: a draft is too small to gain from being sharded."""
    if 0 not in target.kv.windows:
        raise StartupError(
            "--speculative draft needs a model with a layer of full attention, to keep the "
            "draft's KV beside: use --speculative ngram"
        )
    model: Model
    if settings.draft_model:
        built = _build_draft_model(settings, checkpoint, kernels, device=device, dtype=dtype)
        if abs(built.vocab_size - target.vocab_size) > MAX_PADDING * target.vocab_size:
            raise StartupError(
                f"--draft-model {settings.draft_model} has another vocabulary than "
                f"{settings.model}: {built.vocab_size} tokens, not {target.vocab_size}"
            )
        model, kv, vocab_size = built.model, built.kv, built.vocab_size
        architecture = built.architecture
    else:
        assert isinstance(target.model, Llama)
        model = PredictionLayer(target.model, checkpoint, kernels, settings.quantization)
        kv, vocab_size, architecture = replace(target.kv, windows=(0,)), target.vocab_size, {}
    weights = [checkpoint.weights_digest(), architecture, settings.draft_quantization]
    return Drafter(
        model=model,
        shape=_pool_shape(kv, settings, dtype),
        vocab_size=vocab_size,
        digest=digest(weights),
    )


def _build_draft_model(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    device: torch.device,
    dtype: torch.dtype,
) -> BuiltModel:
    quantization = settings.draft_quantization
    try:
        if device.type == "cpu":
            check_weights_fit(loaded_bytes(checkpoint, dtype, quantization))
        built = build_model(
            checkpoint,
            kernels,
            device=device,
            dtype=dtype,
            max_model_len=None,
            tp_group=TPGroup(),
            quantization=quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
        )
        if built.kv.state or not built.has_lm_head:
            raise StartupError("it has recurrent layers" if built.kv.state else "it has no LM head")
    except StartupError as error:
        cause = str(error).replace("--quantization", "--draft-quantization")
        raise StartupError(f"--draft-model {settings.draft_model}: {cause}") from None
    return built


def _pool_shape(kv: KVSpec, settings: EngineSettings, dtype: torch.dtype) -> KVShape:
    """One cache group: a sliding window's layers keep every block, as the target's do."""
    return replace(kv, windows=(0,) * len(kv.windows), state=None).shape(
        Shard(), block_size=settings.block_size, dtype=dtype, kv_cache_dtype=settings.kv_cache_dtype
    )
