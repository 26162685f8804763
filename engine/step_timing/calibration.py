"""Times steps on dummy tokens, so that the cost model has samples before the first request."""

import time
from array import array
from collections.abc import Callable

from engine.plan import GREEDY, Chunk, ChunkState, SampleRequest, StateWrite, step_work
from engine.sampling.params import SamplingParams
from engine.step_timing.learner import Sample
from engine.worker import Worker

LONG_ENOUGH_S = 0.05  # Prompts grow until a step takes this long, which keeps the start quick.
STREAMS, CONTEXT_TOKENS = 4, 1024


def dummy_step(worker: Worker, *, sequences: int, tokens: int, start: int) -> list[Chunk]:
    """Reads and writes the pool's first blocks, and its last for states, so none may be in use."""
    shape, pool_blocks = worker.storage.shape, worker.storage.blocks
    count = -(-(start + tokens) // shape.block_size) * len(shape.groups)

    def blocks(first: int, count: int) -> "array[int]":
        return array("i", (it % pool_blocks for it in range(first, first + count)))

    chunks = [
        Chunk(0, [0] * tokens, start, blocks(n * count, count), [GREEDY]) for n in range(sequences)
    ]
    for n, chunk in enumerate(chunks, 1):
        if size := shape.groups.state_blocks:
            state = blocks(-n * size, size)
            chunk.state = ChunkState(state, [StateWrite(start + tokens, state)])
    return chunks


def profile_run(worker: Worker, *, sequences: int, length: int) -> None:
    """Runs a dummy step, which compiles the kernels and reserves activation memory."""
    chunks = dummy_step(worker, sequences=sequences, tokens=length, start=0)
    sampling = SamplingParams(max_tokens=1, temperature=1, top_p=0.9)
    for chunk in chunks:
        chunk.sample_requests = [SampleRequest(sampling, choice=0, position=0)]
    worker.execute(chunks)


def time_step(worker: Worker, chunks: list[Chunk]) -> Sample:
    began_at = time.perf_counter()
    worker.execute(chunks)
    return step_work(chunks), time.perf_counter() - began_at


def calibrate(
    worker: Worker,
    *,
    max_tokens: int,
    max_sequences: int,
    context_length: int,
    on_all_ranks: Callable[[float], list[float]],
) -> list[Sample]:
    """All TP ranks run it together, and take the slowest one's times."""
    samples: list[Sample] = []

    def run(*, sequences: int = 1, tokens: int = 1, start: int = 0) -> float:
        chunks = dummy_step(worker, sequences=sequences, tokens=tokens, start=start)
        if worker.storage.on_gpu:
            worker.execute(chunks)  # The first step of a size may compile kernels.
        work, seconds = time_step(worker, chunks)
        samples.append((work, max(on_all_ranks(seconds))))
        return samples[-1][1]

    far = min(CONTEXT_TOKENS, context_length // 2)
    longest = min(max_tokens, context_length - far)
    run()
    run()
    run(sequences=min(STREAMS, max_sequences))
    run(sequences=min(STREAMS, max_sequences), start=far)
    tokens = min(16, longest)
    while run(tokens=tokens) < LONG_ENOUGH_S and tokens < longest:
        tokens = min(4 * tokens, longest)
    run(tokens=tokens, start=far)
    run(tokens=min(2 * tokens, longest))
    return samples
