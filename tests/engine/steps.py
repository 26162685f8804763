"""Drives a worker by hand, so that a test chooses the batches, the chunks and the blocks."""

import random
from array import array
from pathlib import Path
from unittest.mock import Mock

import torch

from engine.distributed.sharding import Shard
from engine.distributed.tp_group import TPGroup
from engine.kv_cache.storage import KVStorage
from engine.models.checkpoint import Checkpoint
from engine.models.lora import AdapterFiles, parse_adapter
from engine.models.registry import build_model
from engine.plan import GREEDY, Chunk, ChunkState, SampleRequest, StateWrite
from engine.sampling.params import SamplingParams
from engine.sampling.reference import sample
from engine.worker import Worker


def make_worker(
    folder,
    kernels,
    dtype,
    block_size=16,
    device="cpu",
    tokens=1024,
    adapters=(),
    unfused=False,
    quantization=None,
    kv_cache_dtype="auto",
    blocks=None,
):
    """The worker's KV cache starts full of NaN, so that a read of an unused slot shows."""
    device, checkpoint = torch.device(device), Checkpoint(Path(folder))
    model = build_model(
        checkpoint,
        kernels,
        device=device,
        dtype=dtype,
        max_model_len=tokens,
        tp_group=TPGroup(),
        quantization=quantization,
    )
    shape = model.kv.shape(
        Shard(), block_size=block_size, dtype=dtype, kv_cache_dtype=kv_cache_dtype
    )
    enough = (tokens // block_size + 16) * len(shape.groups) + 16 * shape.groups.state_blocks
    storage = KVStorage(shape, blocks or enough, device)
    storage.tensor.fill_(255 if shape.quantized else torch.nan)
    runner = kernels.runner(
        Unfused(model.model) if unfused else model.model, storage, max_rows=tokens, max_sampled=16
    )
    worker = Worker(runner, storage)
    for path in filter(None, adapters):
        adapter = parse_adapter(
            AdapterFiles.read(Path(path)), model.lora_targets, model.hidden_size
        )
        worker.set_adapter(path, adapter.deltas)
    return worker


class Unfused:
    """A model with a pause after each RoPE, so that no back end can fuse it with the KV write."""

    def __init__(self, model):
        self._model = model

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, ops):
        def rope(qkv, table):
            ops.rope(qkv, table)
            ops.call(lambda rows: None, qkv)

        return self._model.forward(Mock(wraps=ops, rope=rope))


def fused_and_unfused(folder, kernels, dtype, lengths, device="cpu"):
    """For each way to run RoPE and the KV write: its worker, its logits and its KV cache."""
    for unfused in (False, True):
        worker = make_worker(folder, kernels, dtype, device=device, unfused=unfused)
        logits = run_shuffled(worker, random_prompts(0, lengths), seed=0, singles=1)
        yield worker, torch.stack(list(logits.values())), worker.storage.tensor.nan_to_num()


def random_prompts(seed, lengths):
    source = random.Random(seed)
    return [[source.randrange(256) for _ in range(length)] for length in lengths]


def run_shuffled(worker, prompts, seed, sizes=(1, 1, 2, 5, 17, 40, 200), singles=0, adapters=()):
    """Logits by (prompt, position), from random batches of random chunks in scattered blocks.

    The last `singles` tokens of each prompt go one at a time. Prompts take the adapters in turn.
    """
    source, block_size = random.Random(seed), worker.storage.shape.block_size
    free = source.sample(range(worker.storage.blocks), worker.storage.blocks)
    counts = (-(-len(it) // block_size) * len(worker.storage.shape.groups) for it in prompts)
    tables = [array("i", [free.pop() for _ in range(count)]) for count in counts]
    state_blocks = range(worker.storage.shape.groups.state_blocks)
    states = [[array("i", [free.pop() for _ in state_blocks]) for _ in "ab"] for _ in prompts]
    done, logits = [0] * len(prompts), {}
    while live := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        chunks = []
        for i in source.sample(live, source.randint(1, len(live))):
            size = min(source.choice(sizes), max(1, len(prompts[i]) - singles - done[i]))
            sample_requests = [GREEDY] if size == 1 or source.random() < 0.8 else []
            chunks.append(
                Chunk(i, prompts[i][done[i] : done[i] + size], done[i], tables[i], sample_requests)
            )
            chunks[-1].adapter = adapters[i % len(adapters)] if adapters else ""
            if state_blocks:
                chunks[-1].state = shuffled_state(chunks[-1], states[i], source)
            done[i] += size
        sampled = [chunk.job_id for chunk in chunks if chunk.sample_requests]
        for i, row in zip(sampled, worker.logits(chunks), strict=True):
            logits[i, done[i] - 1] = row.cpu().clone()
    return logits


def shuffled_state(chunk, pair, source):
    """Updates the first state in place, or moves to the other, or goes by way of a snapshot."""
    first, end = pair[0], chunk.start + len(chunk.tokens)
    if source.random() < 0.3:
        pair.reverse()
    elif source.random() < 0.5:
        snapshot = StateWrite(source.randint(chunk.start + 1, end), pair[1])
        if snapshot.position == end:
            pair.reverse()
        return ChunkState(first, [snapshot, StateWrite(end, first)])
    return ChunkState(first, [StateWrite(end, pair[0])])


def worst_error(logits, expected):
    """`expected` has all positions' logits for each prompt. NaN counts as infinite."""
    errors = [(row - expected[i][position]).abs().max() for (i, position), row in logits.items()]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def relative_error(expected, got, folder, dtype):
    """The worst row's error, or for a 16-bit MoE the median, as rounding may change a route."""
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    routed = "num_experts_per_tok" in Checkpoint(Path(folder)).config and dtype != torch.float32
    return errors.median() if routed else errors.max()


def compare_with_reference_sampler(other, vocabulary, repeats):
    source = torch.Generator().manual_seed(0)
    # (temperature, top_p, top_k)
    settings = [(0, 1, 0), (1, 1, 0), (0.7, 0.9, 0), (2, 1, 7), (1.5, 0.8, 40), (1, 0.5, 10**6)]
    settings += [(1e-30, 1, 0), (1e-4, 1, 0), (1, 1e-300, 0), (1e300, 1, 1)]
    sample_requests = [
        SampleRequest(SamplingParams(1, temperature, top_p, top_k, seed=i), choice=0, position=i)
        for i, (temperature, top_p, top_k) in enumerate(settings * repeats)
    ]
    logits = (
        (4 * torch.randn(len(sample_requests), vocabulary, generator=source)).bfloat16().float()
    )
    logits[1::3, ::2] = -torch.inf
    assert other(logits, sample_requests) == sample(logits, sample_requests)
    for broken in (torch.nan, torch.inf, -torch.inf):
        logits[:, :: 1 + (broken > 0)] = broken
        assert all(0 <= token < vocabulary for token in other(logits[:5], sample_requests[:5]))
