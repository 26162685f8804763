"""Loads one rank's model, allocates its KV pool and warms it up."""

import errno
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from common.errors import StartupError
from common.machine import usable_cores
from common.protocol import IMPLIED_PARTS
from common.settings import EngineSettings
from engine.config import ModelInfo, SchedulerConfig
from engine.distributed.sharding import SINGLE_RANK, RankInfo
from engine.distributed.tp_group import TPGroup
from engine.kernels.host_memory import release_freed
from engine.kernels.selector import select_device, select_kernels
from engine.kv_cache.draft_index import DraftIndex
from engine.kv_cache.layout import LAYOUT
from engine.kv_cache.sizing import num_blocks_that_fit
from engine.kv_cache.storage import KVShape, KVStorage
from engine.models import hub
from engine.models.checkpoint import Checkpoint, digest
from engine.models.families.table import WITH_IMAGES
from engine.models.matrices import check_weights_fit, loaded_bytes
from engine.models.registry import BuiltModel, build_model
from engine.models.weights_digest import TensorDigests
from engine.sampling.logits_processors import load_processors
from engine.speculation.proposer import Proposer
from engine.speculation.setup import SpeculationSetup
from engine.step_timing.calibration import calibrate, profile_run
from engine.step_timing.learner import Sample
from engine.weight_update.live_weights import LiveWeights
from engine.weight_update.staging import Stager, describe_weights
from engine.worker import Worker

if TYPE_CHECKING:
    from engine.models.vision import Vision

log = logging.getLogger(__name__)

DEFAULT_TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}
# A CPU's matmul is at full speed from about 16 rows, so small prefill chunks cost it little.
DEFAULT_MAX_STALL_TOKENS = {"cpu": 48, "cuda": 2048}


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """One rank's model, with its worker and its TP group."""

    info: ModelInfo
    worker: Worker
    tp_group: TPGroup
    weights: LiveWeights
    takes_virtual_tokens: bool
    vision: "Vision | None"
    calibration: list[Sample]
    new_proposer: Callable[[DraftIndex], Proposer]


def load_model(
    settings: EngineSettings, rank_info: RankInfo = SINGLE_RANK, *, images: bool = False
) -> LoadedModel:
    """Every rank of a server calls it. `images` loads the vision tower too, if there is one."""
    began_at = time.monotonic()
    device = select_device(settings.device, rank_info)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threads = settings.threads or max(1, usable_cores() // rank_info.local.ranks)
    torch.set_num_threads(threads)
    processors = load_processors(settings.logits_processor)
    digests = TensorDigests(
        rank_info.shard, expert_parallel=settings.expert_parallel, threads=threads
    )
    checkpoint = Checkpoint(hub.locate(settings.model, settings.revision), digests)
    tokenizer_digest = checkpoint.tokenizer_digest()
    dtype = checkpoint.main_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if device.type == "cpu":
        size_bytes = loaded_bytes(checkpoint, dtype, settings.quantization)
        check_weights_fit(size_bytes * rank_info.local.ranks // rank_info.shard.ranks)
    tp_group = TPGroup(rank_info.shard, rank_info.rendezvous, cuda=device.type == "cuda")
    kernels = select_kernels(settings, device, dtype, threads)
    token_budget = settings.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET[device.type]
    sequences = min(settings.max_num_seqs, token_budget)

    speculation = SpeculationSetup(
        settings,
        checkpoint,
        kernels=kernels,
        token_budget=token_budget,
        sequences=sequences,
        is_leader=not rank_info.shard.rank,
    )

    def new_worker(blocks: int) -> Worker:
        storage = KVStorage(shape, blocks, device, draft=speculation.draft_shape)
        runner = kernels.runner(
            model.model, storage, max_rows=token_budget, max_sampled=speculation.max_sampled
        )
        return Worker(runner, storage, processors)

    try:
        model = build_model(
            checkpoint,
            kernels,
            device=device,
            dtype=dtype,
            max_model_len=settings.max_model_len,
            tp_group=tp_group,
            quantization=settings.quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
            expert_parallel=settings.expert_parallel,
        )
        vision = _load_vision(checkpoint, device, dtype) if images else None
        speculation.load(model, device=device, dtype=dtype)
        release_freed()
        shape = model.kv.shape(
            rank_info.shard,
            block_size=settings.block_size,
            dtype=dtype,
            kv_cache_dtype=settings.kv_cache_dtype,
        )
        context_length, groups = model.context_length, shape.groups
        fingerprint = _fingerprint(
            model,
            shape,
            weights=checkpoint.weights_digest(),
            tokenizer=tokenizer_digest,
            kv_cache_dtype=settings.kv_cache_dtype,
        )
        sizes = f"{context_length} {token_budget} {sequences} {kernels.name == 'triton'}"
        flags = {"limits or devices": sizes, "--expert-parallel": str(settings.expert_parallel)}
        _check_ranks_agree(tp_group, fingerprint | flags | speculation.shared_by_ranks)
        if device.type == "cuda":
            length = min(context_length, token_budget // sequences)
            profile_run(worker := new_worker(1), sequences=sequences, length=length)
            speculation.profile_run(worker, length=length)
        draft_bytes = speculation.draft_shape.block_bytes if speculation.draft_shape else 0
        blocks = num_blocks_that_fit(
            settings,
            block_bytes=(shape.block_bytes + draft_bytes) * len(groups),
            extra_bytes=(shape.block_bytes + draft_bytes) * groups.min_state_blocks,
            device=device,
            local_ranks=rank_info.local.ranks,
        )
        # A sequence has its own state, and leaves snapshots at the ends of its prompt and output.
        sequence_blocks = -(-context_length // shape.block_size) + 3 * groups.state_blocks
        blocks = settings.kv_blocks or min(blocks, sequences * sequence_blocks)
        blocks = min(tp_group.all_gather_json(blocks)) * len(groups) + groups.min_state_blocks
        worker = new_worker(blocks)
        worker.warm_up()
        profile_run(worker, sequences=1, length=1)
        calibration = calibrate(
            worker,
            max_tokens=token_budget,
            max_sequences=sequences,
            context_length=context_length,
            on_all_ranks=tp_group.all_gather_json,
        )
        new_proposer = speculation.start(worker)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model does not fit {device}: {error}") from None
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise StartupError("memory ran out while loading: lower --kv-blocks") from None
        if isinstance(error, StartupError) or kernels.name != "triton":
            raise
        raise StartupError(
            f"the GPU kernels failed on {device} ({error!r}): "
            "try --enforce-eager, --dtype float16 or --kernels reference"
        ) from None

    info = ModelInfo(
        name=settings.served_model_name or settings.model,
        folder=checkpoint.folder,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        kv_heads=model.kv.kv_heads,
        context_length=context_length,
        generation_config=checkpoint.generation_config(),
        eos_token_ids=checkpoint.eos_token_ids(model.vocab_size),
        fingerprint=fingerprint,
        first_weights=describe_weights(checkpoint, vision, vision.tower_digest if vision else ""),
        logits_processors=tuple(processors),
        scheduler=SchedulerConfig(
            num_blocks=blocks,
            block_size=settings.block_size,
            max_num_seqs=sequences,
            token_budget=token_budget,
            max_stall_tokens=settings.max_stall_tokens,
            default_stall_tokens=DEFAULT_MAX_STALL_TOKENS[device.type],
            groups=groups,
            speculation=speculation.config,
        ),
        kv_layout=worker.storage.layout,
        has_lm_head=model.has_lm_head,
    )
    log.info(
        "loaded %s in %.1f s: %s on %s, %s kernels, %d threads, %d KV blocks (%d tokens, %.0f MB), "
        "quantization %s, KV cache in %s",
        info.name,
        time.monotonic() - began_at,
        info.fingerprint["dtype"],
        device,
        kernels.name,
        threads,
        blocks,
        info.scheduler.tokens_in(blocks),
        worker.storage.size_bytes / 1e6,
        model.quantization or "none",
        fingerprint.get("kv cache dtype", fingerprint["dtype"]),
    )
    if info.pool_tokens < context_length and not rank_info.shard.rank:
        log.warning(
            "the KV pool is smaller than the context of %d tokens, so a request may have only %d",
            context_length,
            info.pool_tokens,
        )
    stager = Stager(
        settings,
        checkpoint,
        model=model,
        draft=speculation.draft,
        vision=vision,
        kernels=kernels,
        dtype=dtype,
        tp_group=tp_group,
        local_ranks=rank_info.local.ranks,
    )
    workers = [worker, *filter(None, [speculation.draft_worker])]
    return LoadedModel(
        info=info,
        worker=worker,
        tp_group=tp_group,
        weights=LiveWeights(model, stager, vision=vision, workers=workers, tp_group=tp_group),
        takes_virtual_tokens=model.takes_virtual_tokens,
        vision=vision,
        calibration=calibration,
        new_proposer=new_proposer,
    )


def _load_vision(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> "Vision | None":
    if checkpoint.config["model_type"] not in WITH_IMAGES:
        return None
    from engine.models.vision import Vision

    return Vision(checkpoint.folder, device, dtype)


def _check_ranks_agree(tp_group: TPGroup, values: dict[str, str]) -> None:
    first, *others = tp_group.all_gather_json(values)
    for rank, theirs in enumerate(others, 1):
        if parts := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise StartupError(f"ranks 0 and {rank} differ in {', '.join(parts)}")


def _fingerprint(
    model: BuiltModel, shape: KVShape, *, weights: str, tokenizer: str, kv_cache_dtype: str
) -> dict[str, str]:
    parts = {
        "weights": weights,
        "architecture": digest(model.architecture),
        "tokenizer": tokenizer,
        "dtype": str(shape.dtype).removeprefix("torch."),
        "block size": str(shape.block_size),
        "cache layout": LAYOUT,
        "cache groups": str(len(shape.groups)),
        "quantization": model.quantization or "none",
        "kv cache dtype": kv_cache_dtype,
    }
    return {name: value for name, value in parts.items() if value != IMPLIED_PARTS.get(name)}
