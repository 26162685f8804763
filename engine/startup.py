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
from engine.distributed.sharding import ALONE, Seat
from engine.distributed.tp_group import Team
from engine.kernels.selector import choose_device, choose_kernels
from engine.kv_cache.storage import LAYOUT, KvPool, KvShape
from engine.models import hub
from engine.models.checkpoint import Checkpoint, digest
from engine.models.families import TEXT_PREFIXES
from engine.models.projections import Site
from engine.models.registry import Opened, open_model
from engine.plan import Chunk, Draw
from engine.sampling.logits_processors import load_processors
from engine.sampling.params import Sampling
from engine.scheduler.scheduler import Scheduler
from engine.worker import Worker

if TYPE_CHECKING:
    from engine.models.vision import Vision

log = logging.getLogger(__name__)

STEP_TOKENS = {"cpu": 512, "cuda": 8192}
STALL_TOKENS = {"cpu": 48, "cuda": 2048}  # A CPU's matmul is at full speed from about 16 rows.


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
    sites: Mapping[str, Site]
    takes_virtual_tokens: bool
    team: Team
    vision: "Vision | None"

    @property
    def pool_tokens(self) -> int:
        return self.worker.pool.blocks * self.worker.pool.shape.block_size

    @property
    def max_request_tokens(self) -> int:
        return min(self.context_length, self.pool_tokens)


def load_model(settings: EngineSettings, seat: Seat = ALONE, images: bool = False) -> LoadedModel:
    """Every rank of a server calls it. `images` loads the vision tower too, if there is one."""
    began_at = time.monotonic()
    device = choose_device(settings.device, seat.local.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threads = settings.threads or max(1, usable_cores() // seat.local.ranks)
    torch.set_num_threads(threads)
    processors = load_processors(settings.logits_processor)
    checkpoint = Checkpoint(hub.locate(settings.model, settings.revision))
    tokenizer_digest = checkpoint.tokenizer_digest()
    dtype = checkpoint.usual_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if device.type == "cpu":
        _check_weights_fit(
            checkpoint.parameters * dtype.itemsize * seat.local.ranks // seat.shard.ranks
        )
    team = Team(seat.shard, seat.rendezvous, cuda=device.type == "cuda")
    kernels = choose_kernels(settings, device, dtype, threads)
    step_tokens = settings.max_num_batched_tokens or STEP_TOKENS[device.type]
    stall_tokens = settings.max_stall_tokens or STALL_TOKENS[device.type]
    sequences = min(settings.max_num_seqs, step_tokens)

    def new_worker(blocks: int) -> Worker:
        pool = KvPool(shape, blocks, device)
        return Worker(kernels.runner(model.model, pool, step_tokens, sequences), pool, processors)

    try:
        model = open_model(checkpoint, kernels, device, dtype, settings.max_model_len, team)
        vision = _load_vision(checkpoint, device, dtype) if images else None
        context_length, heads = model.context_length, len(seat.shard.kv_heads(model.kv_heads))
        shape = KvShape(model.layers, heads, model.head_dim, settings.block_size, dtype)
        fingerprint = _fingerprint(model, shape, checkpoint.weights_digest(), tokenizer_digest)
        sizes = f"{context_length} {step_tokens} {sequences} {kernels.name == 'triton'}"
        _check_ranks_agree(team, fingerprint | {"limits or devices": sizes})
        if device.type == "cuda":
            _rehearse(new_worker(1), sequences, min(context_length, step_tokens // sequences))
        blocks = _pool_blocks(settings, shape, device, seat.local.ranks)
        blocks = settings.kv_blocks or min(
            blocks, sequences * -(-context_length // shape.block_size)
        )
        worker = new_worker(blocks := min(team.exchange(blocks)))
        worker.warm_up()
        _rehearse(worker, sequences=1, length=1)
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
        scheduler=Scheduler(blocks, settings.block_size, sequences, step_tokens, stall_tokens),
        worker=worker,
        kv_heads=model.kv_heads,
        sites=model.sites,
        takes_virtual_tokens=model.takes_virtual_tokens,
        team=team,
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
        worker.pool.size_bytes / 1e6,
    )
    if loaded.pool_tokens < context_length and not seat.shard.rank:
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


def _check_ranks_agree(team: Team, facts: dict[str, str]) -> None:
    first, *others = team.exchange(facts)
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


def _rehearse(worker: Worker, sequences: int, length: int) -> None:
    """Runs a throwaway step in block 0. It compiles the kernels and sets aside their memory."""
    table = array("i", [0] * -(-length // worker.pool.shape.block_size))
    draw = Draw(Sampling(max_tokens=1, temperature=1, top_p=0.9), choice=0, position=0)
    worker.execute([Chunk(i, [0] * length, 0, table, [draw]) for i in range(sequences)])


def _pool_blocks(
    settings: EngineSettings, shape: KvShape, device: torch.device, neighbours: int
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


def _fingerprint(model: Opened, shape: KvShape, weights: str, tokenizer: str) -> dict[str, str]:
    return {
        "weights": weights,
        "architecture": digest(model.architecture),
        "tokenizer": tokenizer,
        "dtype": str(shape.dtype).removeprefix("torch."),
        "block size": str(shape.block_size),
        "cache layout": LAYOUT,
    }
