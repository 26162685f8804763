"""From settings to a loaded model with its pool, ready to run."""

import errno
import logging
import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from common.errors import StartupError
from common.machine import free_memory_bytes, usable_cores
from common.settings import EngineSettings
from engine.distributed.sharding import SINGLE_RANK, RankInfo
from engine.distributed.tp_group import TPGroup
from engine.kernels.selector import select_device, select_kernels
from engine.kv_cache.storage import LAYOUT, KVShape, KVStorage
from engine.models import hub
from engine.models.checkpoint import Checkpoint, digest
from engine.models.families import TEXT_PREFIXES
from engine.models.projections import LoRATarget
from engine.models.registry import BuiltModel, build_model
from engine.plan import Chunk, SampleRequest
from engine.sampling.logits_processors import load_processors
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from engine.worker import Worker

if TYPE_CHECKING:
    from engine.models.vision import Vision

log = logging.getLogger(__name__)

DEFAULT_TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}
DEFAULT_MAX_STALL_TOKENS = {
    "cpu": 48,
    "cuda": 2048,
}  # A CPU's matmul is at full speed from about 16 rows.


@dataclass(frozen=True)
class LoadedModel:
    name: str
    folder: Path
    vocab_size: int
    hidden_size: int
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]
    context_length: int
    fingerprint: dict[str, str]
    scheduler: Scheduler
    worker: Worker
    kv_heads: int  # of all ranks
    lora_targets: Mapping[str, LoRATarget]
    takes_virtual_tokens: bool
    tp_group: TPGroup
    vision: "Vision | None"

    @property
    def pool_tokens(self) -> int:
        return self.worker.storage.blocks * self.worker.storage.shape.block_size

    @property
    def max_request_tokens(self) -> int:
        return min(self.context_length, self.pool_tokens)


def load_model(
    settings: EngineSettings, rank_info: RankInfo = SINGLE_RANK, images: bool = False
) -> LoadedModel:
    """Every rank of a server calls it. `images` loads the vision tower too, if there is one."""
    began_at = time.monotonic()
    device = select_device(settings.device, rank_info.local.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threads = settings.threads or max(1, usable_cores() // rank_info.local.ranks)
    torch.set_num_threads(threads)
    processors = load_processors(settings.logits_processor)
    checkpoint = Checkpoint(hub.locate(settings.model, settings.revision))
    tokenizer_digest = checkpoint.tokenizer_digest()
    dtype = checkpoint.main_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if device.type == "cpu":
        _check_weights_fit(
            checkpoint.parameters * dtype.itemsize * rank_info.local.ranks // rank_info.shard.ranks
        )
    tp_group = TPGroup(rank_info.shard, rank_info.rendezvous, cuda=device.type == "cuda")
    kernels = select_kernels(settings, device, dtype, threads)
    token_budget = settings.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET[device.type]
    max_stall_tokens = settings.max_stall_tokens or DEFAULT_MAX_STALL_TOKENS[device.type]
    sequences = min(settings.max_num_seqs, token_budget)

    def new_worker(blocks: int) -> Worker:
        storage = KVStorage(shape, blocks, device)
        return Worker(
            kernels.runner(model.model, storage, token_budget, sequences), storage, processors
        )

    try:
        model = build_model(checkpoint, kernels, device, dtype, settings.max_model_len, tp_group)
        vision = _load_vision(checkpoint, device, dtype) if images else None
        context_length, heads = model.context_length, len(rank_info.shard.kv_heads(model.kv_heads))
        shape = KVShape(model.layers, heads, model.head_dim, settings.block_size, dtype)
        fingerprint = _fingerprint(model, shape, checkpoint.weights_digest(), tokenizer_digest)
        sizes = f"{context_length} {token_budget} {sequences} {kernels.name == 'triton'}"
        _check_ranks_agree(tp_group, fingerprint | {"limits or devices": sizes})
        if device.type == "cuda":
            _profile_run(new_worker(1), sequences, min(context_length, token_budget // sequences))
        blocks = _pool_blocks(settings, shape, device, rank_info.local.ranks)
        blocks = settings.kv_blocks or min(
            blocks, sequences * -(-context_length // shape.block_size)
        )
        worker = new_worker(blocks := min(tp_group.all_gather_json(blocks)))
        worker.warm_up()
        _profile_run(worker, sequences=1, length=1)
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

    loaded = LoadedModel(
        name=settings.served_model_name or settings.model,
        folder=checkpoint.folder,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        generation_config=checkpoint.generation_config(),
        eos_token_ids=checkpoint.eos_token_ids(),
        context_length=context_length,
        fingerprint=fingerprint,
        scheduler=Scheduler(blocks, settings.block_size, sequences, token_budget, max_stall_tokens),
        worker=worker,
        kv_heads=model.kv_heads,
        lora_targets=model.lora_targets,
        takes_virtual_tokens=model.takes_virtual_tokens,
        tp_group=tp_group,
        vision=vision,
    )
    log.info(
        "loaded %s in %.1f s: %s on %s, %s kernels, %d threads, %d KV blocks (%d tokens, %.0f MB)",
        loaded.name,
        time.monotonic() - began_at,
        loaded.fingerprint["dtype"],
        device,
        kernels.name,
        threads,
        blocks,
        loaded.pool_tokens,
        worker.storage.size_bytes / 1e6,
    )
    if loaded.pool_tokens < context_length and not rank_info.shard.rank:
        log.warning(
            "the KV pool is smaller than the context of %d tokens, so a request may have only %d",
            context_length,
            loaded.pool_tokens,
        )
    return loaded


def _load_vision(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> "Vision | None":
    if checkpoint.config["model_type"] not in TEXT_PREFIXES:
        return None
    from engine.models.vision import Vision

    return Vision(checkpoint.folder, device, dtype)


def _check_ranks_agree(tp_group: TPGroup, facts: dict[str, str]) -> None:
    first, *others = tp_group.all_gather_json(facts)
    for rank, theirs in enumerate(others, 1):
        if parts := [name for name in first if first[name] != theirs[name]]:
            raise StartupError(f"ranks 0 and {rank} differ in {', '.join(parts)}")


def _check_weights_fit(size_bytes: int) -> None:
    """Or the system would kill the server part-way through, without a word."""
    if size_bytes > (free := free_memory_bytes()):
        raise StartupError(
            f"the weights need {size_bytes / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB is free: "
            "give the server more memory, or a smaller --model or --dtype"
        )


def _profile_run(worker: Worker, sequences: int, length: int) -> None:
    """Runs a throwaway step in block 0. It compiles the kernels and sets aside their memory."""
    table = array("i", [0] * -(-length // worker.storage.shape.block_size))
    request = SampleRequest(
        SamplingParams(max_tokens=1, temperature=1, top_p=0.9), choice=0, position=0
    )
    worker.execute([Chunk(i, [0] * length, 0, table, [request]) for i in range(sequences)])


def _pool_blocks(
    settings: EngineSettings, shape: KVShape, device: torch.device, neighbours: int
) -> int:
    if device.type == "cuda":
        # torch keeps what the rehearsal used, so the largest step is already taken off `free`.
        free, total = torch.cuda.mem_get_info(device)
        share = settings.gpu_memory_utilization * total - torch.cuda.memory_reserved(device)
        budget = min(share, 0.95 * free)
    else:
        free = free_memory_bytes() // neighbours
        budget = settings.cpu_memory_utilization * free
    if settings.kv_blocks:
        if (needed := settings.kv_blocks * shape.block_bytes) > free:
            raise StartupError(
                f"--kv-blocks {settings.kv_blocks} needs {needed / 1e6:,.0f} MB, "
                f"but {device} has {free / 1e6:,.0f} MB free"
            )
        return settings.kv_blocks
    if budget < shape.block_bytes:
        flag = f"--{'gpu' if device.type == 'cuda' else 'cpu'}-memory-utilization"
        raise StartupError(f"no memory is left on {device} for a KV pool: raise {flag}")
    return int(budget // shape.block_bytes)


def _fingerprint(model: BuiltModel, shape: KVShape, weights: str, tokenizer: str) -> dict[str, str]:
    return {
        "weights": weights,
        "architecture": digest(model.architecture),
        "tokenizer": tokenizer,
        "dtype": str(shape.dtype).removeprefix("torch."),
        "block size": str(shape.block_size),
        "cache layout": LAYOUT,
    }
