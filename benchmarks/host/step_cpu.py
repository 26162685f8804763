"""The engine's CPU time for one step: the GPU runner's host code, with kernels that do nothing."""

import gc
import random
import time
from collections import defaultdict
from statistics import median
from types import SimpleNamespace
from typing import Any

import click
import torch

from engine.config import SchedulerConfig
from engine.engine import Engine
from engine.kv_cache.storage import KVShape, KVStorage
from engine.messages import JobInput, Load, Receive, Run
from engine.sampling.params import SamplingParams
from engine.watchdog import StepWatchdog
from engine.worker import Worker
from serving.engine_process.wire import CODEC

# So small that a torch operation on the logits takes about as long as its launch on a GPU would.
# The host's work in a step does not depend on it.
VOCABULARY = 32
STEPS, ROUNDS = 64, 7
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "penalties and min_p": {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "min_p": 0.05,
    },
}


def _engine(streams: int, tokens: int) -> Engine:
    from engine.kernels.cuda import runner, sampler

    sampler.triton_sampler.sample = defaultdict(lambda: lambda *_, **__: None)  # type: ignore[attr-defined]
    length = tokens + STEPS * (ROUNDS + 1)
    config = SchedulerConfig(
        num_blocks=streams * (length // 16 + 2),
        block_size=16,
        max_num_seqs=streams,
        token_budget=8192,
    )
    storage = KVStorage(KVShape(1, 1, 16, 16, torch.float16), 1, torch.device("cpu"))
    model: Any = SimpleNamespace(
        heads=1,
        context_length=2 * length,
        forward=lambda ops: (None, torch.zeros(ops.counts.sampled, VOCABULARY)),
    )
    gpu = runner.GpuRunner(model, storage, 8192, streams, capture=lambda launch: lambda: None)
    executor: Any = SimpleNamespace(launch=Worker(gpu, storage).launch, parse_adapter=None)
    no_grammars: Any = None
    return Engine(
        config,
        executor,
        compile_grammar=no_grammars,
        emit=CODEC.pack,
        watchdog=StepWatchdog(),
    )


def step_cpu_s(streams: int, tokens: int, settings: dict[str, Any]) -> float:
    engine, source = _engine(streams, tokens), random.Random(0)
    for job_id in range(streams):
        prompt = source.choices(range(VOCABULARY), k=tokens + job_id % 16)
        sampling = SamplingParams(10**6, temperature=0.7, top_p=0.9, seed=job_id, **settings)
        engine.submit(Receive(job_id, JobInput(prompt)))
        engine.submit(Load(job_id))
        engine.submit(Run(job_id, sampling, outputs={0: [1]}))
    engine._iterate()
    gc.freeze()  # as a server does
    rounds = []
    for _ in range(ROUNDS):
        began_at = time.process_time()
        for _ in range(STEPS):
            engine._iterate()
        rounds.append((time.process_time() - began_at) / STEPS)
    assert engine._stats().tokens_generated == streams * STEPS * ROUNDS
    return median(rounds)


@click.command()
@click.option("--streams", default=256, show_default=True)
@click.option("--tokens", default=2048, show_default=True, help="In each stream's context.")
def step_cpu(streams: int, tokens: int) -> None:
    """The engine's CPU time for one decode step on a GPU, without the kernels."""
    torch.set_num_threads(1)
    for name, settings in CASES.items():
        click.echo(f"  {name}: {1e3 * step_cpu_s(streams, tokens, settings):.2f} ms a step")
