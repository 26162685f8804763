"""The GPU path on random weights at Llama-8B's shapes, beside torch's SDPA and transformers.

Run by `make gpu-check`, offline, with only torch, triton and transformers.
"""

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
from engine.kernels.cuda.runner import CudaGraphs, GpuKernels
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

LLAMA_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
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


def decode_attention(config: Any, device: torch.device, sequences: int, context: int) -> Any:
    """The paged kernel's time, SDPA's time on contiguous KV, and the bytes that both read."""
    heads, kv_heads, head_dim = config.heads, config.kv_heads, config.head_dim
    shape = KVShape(layers=1, kv_heads=kv_heads, head_dim=head_dim, block_size=16, dtype=DTYPE)
    storage = KVStorage(shape, blocks=sequences * context // 16, device=device)
    storage.tensor.normal_()
    staging = Staging(
        storage,
        max_rows=sequences,
        max_sequences=sequences,
        max_tokens=context,
        split_width=kv_heads,
    )
    batch = Batch(chunks(sequences, length=1, start=context - 1), block_size=16)
    staging.fill(batch, decoding=sequences, tiles=[], padded_rows=sequences)
    counts = Counts(rows=sequences, sampled=sequences, decoding=sequences, tiles=0)
    ops = GpuOps(heads, storage, Tiling(heads, storage), staging.arrays, counts)
    qkv = torch.randn(sequences, (heads + 2 * kv_heads) * head_dim, dtype=DTYPE, device=device)
    query = qkv.view(sequences, -1, 1, head_dim)[:, :heads]
    keys, values = storage.tensor.view(2, sequences, kv_heads, context, head_dim)
    return (
        seconds(lambda: ops.attention(qkv, layer=0, spec=AttentionSpec()), 20),
        seconds(
            lambda: functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True),
            20,
        ),
        storage.size_bytes,
    )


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
def main(device: torch.device, shapes: dict[str, Any], context: int, graphs: Any) -> None:
    source = torch.empty(context << 18, dtype=torch.uint8, device=device).random_()
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source), 10)
    print(f"memory bandwidth, by a copy: {bandwidth / 1e9:.0f} GB/s")
    theirs = LlamaConfig(**shapes, max_position_embeddings=2 * context)
    config = reduce_config(theirs)
    for sequences, length in ((64, context), (8, 8 * context)):
        ours_s, sdpa_s, size_bytes = decode_attention(config, device, sequences, length)
        print(
            f"decode attention, {sequences} x {length}: {1e6 * ours_s:.0f} µs, "
            f"{size_bytes / ours_s / bandwidth:.0%} of bandwidth (goal 70%); "
            f"SDPA {1e6 * sdpa_s:.0f} µs"
        )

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
    for length in (max(2, context // 32), short, context):
        ours_s = seconds(partial(worker.execute, chunks(1, length, start=0)), 2)
        peer_s = seconds(partial(peer, ids[:, :length], logits_to_keep=1), 2)
        print(f"a prompt of {length}: {1e3 * ours_s:.1f} ms; transformers {1e3 * peer_s:.1f} ms")
    read = [p for name, p in peer.named_parameters() if "embed" not in name]
    floor_s, cache = sum(p.nbytes for p in read) / bandwidth, peer(ids[:, :128]).past_key_values
    ours_s = decode_step(worker, chunks(1, length=1, start=context // 32))
    peer_s = seconds(lambda: peer(ids[:, :1], past_key_values=cache).logits.argmax().item(), 10)
    print(
        f"a batch-1 step: {1e3 * ours_s:.2f} ms, {ours_s / floor_s:.2f} x the time to read the "
        f"weights (goal 1.3); transformers {1e3 * peer_s:.2f} ms"
    )
    for count in (max(1, streams // 16), streams):
        step_s = decode_step(worker, chunks(count, length=1, start=short))
        print(f"a step of {count} streams at {short} tokens: {1e3 * step_s:.2f} ms")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    main(torch.device("cuda:0"), LLAMA_8B, context=4096, graphs=CudaGraphs)
