"""From settings to a loaded model with its pool, ready to run."""

import dataclasses
import errno
import logging
import time
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.errors import StartupError
from common.machine import free_memory_bytes, usable_cores
from common.settings import EngineSettings
from engine import hub
from engine.checkpoint import Checkpoint, digest
from engine.kernels.choose import choose_device, choose_kernels
from engine.kv_pool import LAYOUT, KvPool, KvShape
from engine.models.config import ModelConfig, read_config
from engine.models.llama import EMBEDDING, Llama
from engine.plan import Chunk, Draw
from engine.processors import load_processors
from engine.sampling import Sampling
from engine.scheduler import Scheduler
from engine.worker import Worker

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

    @property
    def pool_tokens(self) -> int:
        return self.worker.pool.blocks * self.worker.pool.shape.block_size

    @property
    def max_request_tokens(self) -> int:
        return min(self.context_length, self.pool_tokens)


def load_model(settings: EngineSettings) -> LoadedModel:
    began_at = time.monotonic()
    device = choose_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threads = settings.threads or usable_cores()
    torch.set_num_threads(threads)
    processors = load_processors(settings.logits_processor)
    checkpoint = Checkpoint(hub.locate(settings.model, settings.revision))
    config = read_config(checkpoint)
    tokenizer_digest = checkpoint.tokenizer_digest()
    context_length = settings.max_model_len or config.context_length
    if context_length > config.context_length:
        raise StartupError(
            f"--max-model-len {context_length} is beyond the model's {config.context_length} tokens"
        )
    auto = settings.dtype == "auto"
    dtype = checkpoint.dtype_of(EMBEDDING) if auto else getattr(torch, settings.dtype)
    kernels = choose_kernels(settings, device, dtype, threads)
    shape = KvShape(config.layers, config.kv_heads, config.head_dim, settings.block_size, dtype)
    if device.type == "cpu":
        _check_weights_fit(checkpoint.parameters * dtype.itemsize)
    step_tokens = settings.max_num_batched_tokens or STEP_TOKENS[device.type]
    stall_tokens = settings.max_stall_tokens or STALL_TOKENS[device.type]
    sequences = min(settings.max_num_seqs, step_tokens)

    def new_worker(blocks: int) -> Worker:
        pool = KvPool(shape, blocks, device)
        return Worker(kernels.runner(model, pool, step_tokens, sequences), pool, processors)

    try:
        model = Llama(config, checkpoint, kernels, context_length)
        if device.type == "cuda":
            _rehearse(new_worker(1), sequences, min(context_length, step_tokens // sequences))
        blocks = _pool_blocks(settings, shape, device, sequences, context_length)
        worker = new_worker(blocks)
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
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        generation_config=checkpoint.generation_config(),
        eos_token_ids=checkpoint.eos_token_ids(),
        context_length=context_length,
        fingerprint=_fingerprint(config, shape, checkpoint.weights_digest(), tokenizer_digest),
        scheduler=Scheduler(blocks, settings.block_size, sequences, step_tokens, stall_tokens),
        worker=worker,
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
    if loaded.pool_tokens < context_length:
        log.warning(
            "the KV pool is smaller than the context of %d tokens, so a request may have only %d",
            context_length,
            loaded.pool_tokens,
        )
    return loaded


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
    settings: EngineSettings, shape: KvShape, device: torch.device, sequences: int, context: int
) -> int:
    if device.type == "cuda":
        # torch keeps what the rehearsal used, so the largest step is already taken off `free`.
        free, total = torch.cuda.mem_get_info(device)
        share = settings.gpu_memory_utilization * total - torch.cuda.memory_reserved(device)
        budget = min(share, 0.95 * free)
    else:
        free = free_memory_bytes()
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
    return min(int(budget // shape.block_bytes), sequences * -(-context // shape.block_size))


def _fingerprint(
    config: ModelConfig, shape: KvShape, weights: str, tokenizer: str
) -> dict[str, str]:
    architecture = dataclasses.asdict(config)
    del architecture["rope_frequencies"], architecture["rope_scale"]
    return {
        "weights": weights,
        "architecture": digest(architecture),
        "tokenizer": tokenizer,
        "dtype": str(shape.dtype).removeprefix("torch."),
        "block size": str(shape.block_size),
        "cache layout": LAYOUT,
    }
