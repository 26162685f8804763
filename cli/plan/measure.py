"""Times the real model on this machine, more thoroughly than a server does as it starts."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

from cli.bench.workload import tail_itl
from cli.plan.hardware import Hardware
from engine.plan import Chunk
from engine.startup import LoadedModel
from engine.step_timing.calibration import dummy_step, time_step
from engine.step_timing.learner import CostLearner

ROUNDS = 3
STREAMS = (1, 2, 4, 8, 16, 32)
LONG_CONTEXT = 1024
LONG_STEP_S = 0.4  # Steps grow until they take this long.
NOISE_S, MAX_NOISE_STEPS = 5.0, 500
LINK_BYTES_PER_S = 1.5e9  # about what UCX moves over TCP
RELAY_TOKEN_S = 2e-4  # from `python -m benchmarks relay`. On a CPU it comes out of the steps' time.


def measure(model: LoadedModel) -> Hardware:
    info, worker = model.info, model.worker
    config, far = info.scheduler, min(LONG_CONTEXT, info.max_request_tokens // 2)
    worker.storage.fill_for_timing(8 * -(-far // config.block_size) * len(config.groups))

    def step(sequences: int = 1, tokens: int = 1, start: int = 0) -> list[Chunk]:
        return dummy_step(worker, sequences=sequences, tokens=tokens, start=start)

    counts = [count for count in STREAMS if count <= config.max_num_seqs]
    steps = [*map(step, counts), *(step(count, start=far) for count in counts[:4])]
    tokens, longest = 8, min(config.token_budget, far)
    while tokens <= longest:
        steps += [step(tokens=tokens), step(tokens=tokens, start=far)]
        if time_step(worker, steps[-2])[1] > LONG_STEP_S:
            break
        tokens *= 4
    # In rounds, so that a passing disturbance touches only one sample of each step.
    samples = [time_step(worker, chunks) for _ in range(ROUNDS) for chunks in steps]
    times_s = _repeat(model, step(min(2, counts[-1])))
    ratios = [seconds / mean(times_s) for seconds in times_s]
    costs, relay_s = CostLearner(samples).costs, 0 if worker.storage.on_gpu else RELAY_TOKEN_S
    token_bytes = worker.storage.shape.block_bytes * len(config.groups) / config.block_size
    return Hardware(
        costs=replace(costs, stream_s=costs.stream_s + relay_s, jitter=tail_itl(ratios) - 1),
        scheduler=config,
        transfer_token_s=token_bytes / LINK_BYTES_PER_S,
        step_ratios=ratios,
        ratio_span_s=mean(times_s),
    )


def _repeat(model: LoadedModel, chunks: list[Chunk]) -> list[float]:
    times_s: list[float] = []
    while sum(times_s) < NOISE_S and len(times_s) < MAX_NOISE_STEPS:
        times_s.append(time_step(model.worker, chunks)[1])
    return times_s


@contextlib.contextmanager
def busy(neighbour: LoadedModel) -> Iterator[None]:
    """Keeps another model decoding, since nodes on one machine share its memory bandwidth."""
    done, streams = threading.Event(), min(4, neighbour.info.scheduler.max_num_seqs)
    step = dummy_step(neighbour.worker, sequences=streams, tokens=1, start=0)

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
