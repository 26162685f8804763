"""Times a few steps of the real model, and fits a cost model that predicts any step's time."""

import contextlib
import math
import statistics
import threading
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engine.plan import Chunk, SampleRequest
from engine.sampling.params import SamplingParams
from engine.startup import LoadedModel

ROUNDS = 3
DECODE_ROWS = (1, 2, 4, 8, 16, 32)
PROMPT_ROWS = 128
LONG_CONTEXT = 1024
GREEDY = SampleRequest(SamplingParams(max_tokens=1), choice=0, position=0)


@dataclass(frozen=True)
class Costs:
    rows: list[int]
    seconds: list[float]  # for a step of that many rows, without attention
    prompt_row_s: float
    prompt_pair_s: float  # one query of a prompt against one key
    decode_pair_s: float

    def of(self, chunks: list[Chunk]) -> float:
        prompts = [chunk for chunk in chunks if len(chunk.tokens) > 1]
        singles = len(chunks) - len(prompts)
        if singles > self.rows[-1]:
            decode_s = self.seconds[-1] * singles / self.rows[-1]
        else:
            decode_s = float(np.interp(singles, self.rows, self.seconds))
        # Prefill rows are compute-bound, which hides the time that reading the weights takes.
        prompt_s = self.prompt_row_s * sum(len(chunk.tokens) for chunk in prompts)
        matmul_s = max(decode_s, prompt_s + singles * self.seconds[-1] / self.rows[-1])
        return (
            matmul_s
            + self.prompt_pair_s * sum(map(_pairs, prompts))
            + self.decode_pair_s * sum(_pairs(c) for c in chunks if len(c.tokens) == 1)
        )


def measure(model: LoadedModel) -> Costs:
    scheduler, pool = model.info.scheduler, model.worker.storage
    rows = [count for count in DECODE_ROWS if count <= scheduler.max_num_seqs]
    prompt_rows = min(PROMPT_ROWS, scheduler.token_budget, model.info.max_request_tokens // 2)
    far = min(LONG_CONTEXT, model.info.max_request_tokens - prompt_rows)
    readers = min(4, rows[-1])
    blocks = math.ceil((far + prompt_rows) / scheduler.block_size)
    pool.tensor[:, : readers * blocks] = 0.01  # Unwritten pages would all map to one zero page.

    def step(sequences: int, length: int, start: int) -> list[Chunk]:
        tables = [[(i * blocks + b) % pool.blocks for b in range(blocks)] for i in range(sequences)]
        return [Chunk(0, [1] * length, start, array("i", table), [GREEDY]) for table in tables]

    def seconds(chunks: list[Chunk]) -> float:
        began_at = time.perf_counter()
        model.worker.execute(chunks)
        return time.perf_counter() - began_at

    near_prompt, far_prompt = step(1, prompt_rows, 0), step(1, prompt_rows, far)
    steps = [near_prompt, far_prompt, step(readers, 1, far), *(step(n, 1, 0) for n in rows)]
    # In rounds, so that a passing disturbance touches only one sample of each step.
    rounds = [[seconds(chunks) for chunks in steps] for _ in range(1 + ROUNDS)][1:]
    near_s, far_s, long_s, *decode_s = map(statistics.median, zip(*rounds, strict=True))
    prompt_pair_s = max(0, far_s - near_s) / (prompt_rows * far)
    return Costs(
        rows=rows,
        seconds=decode_s,
        prompt_row_s=(near_s - prompt_pair_s * _pairs(near_prompt[0])) / prompt_rows,
        prompt_pair_s=prompt_pair_s,
        decode_pair_s=max(0, long_s - decode_s[rows.index(readers)]) / (readers * far),
    )


@contextlib.contextmanager
def busy(neighbour: LoadedModel) -> Iterator[None]:
    """Keeps another model decoding, since nodes on one machine share its memory bandwidth."""
    done = threading.Event()
    rows = min(4, neighbour.info.scheduler.max_num_seqs)
    step = [Chunk(0, [1], 0, array("i", [0]), [GREEDY])] * rows

    def decode() -> None:
        while not done.is_set():
            neighbour.worker.execute(step)

    thread = threading.Thread(target=decode)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _pairs(chunk: Chunk) -> float:
    return len(chunk.tokens) * (chunk.start + len(chunk.tokens) / 2)
