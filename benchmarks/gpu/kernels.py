"""Kernels and bare steps, beside torch's SDPA and transformers."""

import statistics
import time
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig

from engine.batch import Batch
from engine.kernels.cuda.ops import GpuOps
from engine.kernels.cuda.runner import GpuKernels
from engine.kernels.cuda.staging import Staging
from engine.kernels.cuda.tiling import Counts, Tiling
from engine.kernels.interface import AttentionSpec
from engine.kv_cache.storage import KVShape, KVStorage
from engine.models.hf_config import reduce_config
from engine.models.llama import Llama
from engine.plan import GREEDY, Chunk
from engine.quantization.rounding import quantize
from engine.quantization.weight import Format
from engine.worker import Worker

DTYPE = torch.bfloat16


class Weights:
    """A transformers model, in the place of a checkpoint."""

    quantization_config = None

    def __init__(self, model: Any) -> None:
        self._tensors = model.state_dict()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Any:
        return self._tensors[name]


def seconds(work: Callable[[], object], repeats: int) -> float:
    """Calls are queued back to back, so that launching one overlaps running the last."""
    samples = []
    for _ in range(4):
        began_at = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.accelerator.synchronize()
        samples.append((time.perf_counter() - began_at) / repeats)
    return statistics.median(samples[1:])


def chunks(sequences: int, length: int, start: int) -> list[Chunk]:
    blocks = -(-(start + length) // 16)
    tables = [array("i", range(i * blocks, (i + 1) * blocks)) for i in range(sequences)]
    return [Chunk(0, [1] * length, start, table, [GREEDY]) for table in tables]


def attention_s(config: Any, device: torch.device, step: list[Chunk]) -> tuple[float, KVStorage]:
    """The paged kernels' time for decodes, or for one prompt, and the KV that they read."""
    heads, kv_heads, head_dim = config.heads, config.kv_heads, config.head_dim
    shape = KVShape(layers=1, kv_heads=kv_heads, head_dim=head_dim, block_size=16, dtype=DTYPE)
    storage = KVStorage(shape, blocks=max(max(it.blocks) for it in step) + 1, device=device)
    storage.tensor.normal_()
    batch, tiling = Batch(step, block_size=16), Tiling(heads, storage)
    rows = len(batch.tokens)
    decoding = rows if rows == len(step) else 0
    tiles = [it for row in range(decoding, rows, tiling.tile_tokens) for it in (0, row)]
    longest = 16 * max(len(it.blocks) for it in step)
    staging = Staging(
        storage, max_rows=rows, max_sequences=len(step), max_tokens=longest, split_width=kv_heads
    )
    staging.fill(batch, decoding=decoding, tiles=tiles, padded_rows=rows)
    counts = Counts(rows=rows, sampled=len(step), decoding=decoding, tiles=len(tiles) // 2)
    ops = GpuOps(heads, storage, tiling, staging.arrays, counts)
    qkv = torch.randn(rows, (heads + 2 * kv_heads) * head_dim, dtype=DTYPE, device=device)
    return seconds(lambda: ops.attention(qkv, layer=0, spec=AttentionSpec()), 20), storage


def sdpa_s(config: Any, storage: KVStorage, *, sequences: int, queries: int) -> float:
    """On the same KV, laid out contiguously."""
    keys, values = storage.tensor.view(2, sequences, config.kv_heads, -1, config.head_dim)
    query = keys.new_empty(sequences, config.heads, queries, config.head_dim).normal_()
    attend = partial(
        functional.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True
    )
    return seconds(lambda: attend(query, keys, values), 20)


def report_attention(config: Any, device: torch.device, *, context: int, bandwidth: float) -> None:
    for sequences, length in ((64, context), (8, 8 * context)):
        ours_s, storage = attention_s(config, device, chunks(sequences, 1, start=length - 1))
        print(
            f"decode attention, {sequences} x {length}: {1e6 * ours_s:.0f} µs, "
            f"{storage.size_bytes / ours_s / bandwidth:.0%} of bandwidth; "
            f"SDPA {1e6 * sdpa_s(config, storage, sequences=sequences, queries=1):.0f} µs"
        )
    (long,), short = (
        chunks(1, 1, start=32 * context - 1),
        chunks(context // 16, 1, start=context // 2 - 1),
    )
    for chunk in short:
        chunk.blocks = array("i", (len(long.blocks) + block for block in chunk.blocks))
    ours_s, storage = attention_s(config, device, [long, *short])
    share = storage.size_bytes / ours_s / bandwidth
    print(
        f"decode attention, {len(short)} x {context // 2} and 1 x {32 * context}: "
        f"{share:.0%} of bandwidth"
    )
    ours_s, storage = attention_s(config, device, chunks(1, context, start=0))
    ratio = ours_s / sdpa_s(config, storage, sequences=1, queries=context)
    print(f"prefill attention, {context} tokens: {ratio:.2f} x SDPA's time")


def decode_step(worker: Worker, step: list[Chunk]) -> float:
    """A step's time with overlap scheduling: launch one, then await the previous one's tokens."""
    waits = [worker.launch(step)()]

    def advance() -> None:
        waits.append(worker.launch(step)())
        if callable(wait := waits.pop(0)):
            wait()

    return seconds(advance, 30)


def quantized_matmuls(config: Any, device: torch.device, rows: int) -> dict[str, float]:
    """The time of an MLP's gate and up projections, by the format of their weights."""
    matrix = torch.randn(2 * config.intermediate_size, config.hidden_size, dtype=DTYPE)
    formats = (Format.FP8, Format.INT8, Format.INT4)
    weights = {"bfloat16": matrix} | {it.value: quantize(matrix, it) for it in formats}
    storage = KVStorage(KVShape(1, 1, config.head_dim, 16, DTYPE), blocks=1, device=device)
    counts = Counts(rows=rows, sampled=rows, decoding=rows, tiles=0)
    ops = GpuOps(1, storage, Tiling(1, storage), {}, counts)
    kernels = GpuKernels(device, DTYPE, graphs=None)
    x = torch.randn(rows, config.hidden_size, dtype=DTYPE, device=device)
    return {
        name: seconds(partial(ops.gated, x, kernels.gated_matrix(weight)), 20)
        for name, weight in weights.items()
    }


@torch.inference_mode()
def main(
    device: torch.device, shapes: dict[str, Any], context: int, graphs: Any
) -> dict[int, float]:
    """Returns a bare decode step's seconds, by its streams."""
    source = torch.empty(context << 18, dtype=torch.uint8, device=device).random_()
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source), 10)
    print(f"memory bandwidth, by a copy: {bandwidth / 1e9:.0f} GB/s")
    theirs = LlamaConfig(**shapes, max_position_embeddings=2 * context)
    config = reduce_config(theirs)
    report_attention(config, device, context=context, bandwidth=bandwidth)
    for rows in (1, max(1, context // 64), context):
        times = quantized_matmuls(config, device, rows).items()
        print(f"gate and up, {rows} rows:", ", ".join(f"{it} {1e6 * s:.0f} µs" for it, s in times))

    with device:
        peer = AutoModelForCausalLM.from_config(theirs, dtype=DTYPE).eval()
    kernels = GpuKernels(device, DTYPE, graphs)
    model = Llama(config, Weights(peer), kernels, 2 * context)  # type: ignore[arg-type]
    shape = KVShape(config.layers, config.kv_heads, config.head_dim, 16, DTYPE)
    short, streams = context // 8, max(1, context // 16)
    storage = KVStorage(shape, max(context // 16, streams * (short // 16 + 1)), device)
    storage.tensor.normal_()
    worker = Worker(kernels.runner(model, storage, max_rows=context, max_sampled=streams), storage)
    ids = torch.ones(1, context, dtype=torch.long, device=device)
    for length in (max(2, context // 32), short, context // 2, context):
        ours_s = seconds(partial(worker.execute, chunks(1, length, start=0)), 2)
        peer_s = seconds(partial(peer, ids[:, :length], logits_to_keep=1), 2)
        print(f"a prompt of {length}: {1e3 * ours_s:.1f} ms; transformers {1e3 * peer_s:.1f} ms")
    read = [p for name, p in peer.named_parameters() if "embed" not in name]
    floor_s, cache = sum(p.nbytes for p in read) / bandwidth, peer(ids[:, :128]).past_key_values
    ours_s = decode_step(worker, chunks(1, length=1, start=context // 32))
    peer_s = seconds(lambda: peer(ids[:, :1], past_key_values=cache).logits.argmax().item(), 10)
    print(
        f"a batch-1 step: {1e3 * ours_s:.2f} ms, {ours_s / floor_s:.2f} x the time to read the "
        f"weights; transformers {1e3 * peer_s:.2f} ms"
    )
    steps_s = {}
    for count in sorted({max(1, streams // 16), max(1, streams // 2), streams}):
        steps_s[count] = decode_step(worker, chunks(count, length=1, start=short))
        print(f"a step of {count} streams at {short} tokens: {1e3 * steps_s[count]:.2f} ms")
    return steps_s
