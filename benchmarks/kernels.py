"""Where a CPU step's time goes, by kind of operation."""

import random
import time
from collections import Counter
from functools import partial
from typing import Any

import click

from common.settings import EngineSettings
from engine.batch import Batch
from engine.kernels.cpu.native import Kind, Step
from engine.kernels.cpu.runner import TapeRunner, describe_step
from engine.models import hub
from engine.models.checkpoint import Checkpoint
from engine.models.matrices import loaded_bytes
from engine.startup import load_model
from engine.step_timing.calibration import dummy_step

STEPS = {  # (sequences, new tokens of each, cached tokens of each)
    "prompt of 256": (1, 256, 0),
    "512 tokens after 768": (1, 512, 768),
    "decode 1": (1, 1, 192),
    "decode 16": (16, 1, 288),
}
ROUNDS = 7


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--threads", type=int)
@click.option("--quantization", type=click.Choice(["int8", "int4", "fp8"]))
@click.option("--kv-cache-dtype", type=click.Choice(["auto", "int8", "fp8"]), default="auto")
def kernels(model: str, **settings: Any) -> None:
    """The CPU kernels' time and rate in typical steps. Each operation's best round counts."""
    worker = load_model(EngineSettings(model, device="cpu", kv_blocks=320, **settings)).worker
    weight_bytes = loaded_bytes(
        Checkpoint(hub.locate(model)), worker.storage.shape.dtype, settings["quantization"]
    )
    runner, groups = worker._runner, worker.storage.shape.groups
    if not isinstance(runner, TapeRunner):
        raise click.ClickException("the tuned CPU kernels do not run here")
    # Distinct tokens take distinct experts.
    tokens = partial(random.Random(0).choices, range(1000, 30000))
    worker.storage.fill_for_timing(worker.storage.blocks)
    for name, (sequences, length, context) in STEPS.items():
        chunks = dummy_step(worker, sequences=sequences, tokens=length, start=context)
        for chunk in chunks:
            chunk.tokens = tokens(k=length)
        batch = Batch(chunks, block_size=16, groups=groups)
        runner(batch)
        ops, step = runner._base_tape.ops, describe_step(runner._model.heads, worker.storage, batch)
        rounds = [[_seconds(runner, step, i) for i in range(len(ops))] for _ in range(ROUNDS)]
        seconds, flops, routes = Counter[str](), Counter[str](), 1
        for op, times in zip(ops, zip(*rounds, strict=True), strict=True):
            rows, kind = sequences if op.sampled_only else len(batch.tokens), "other"
            if op.kind in (Kind.LINEAR, Kind.LINEAR_ADD, Kind.GATED):
                kind, weights = "matmul", op.in_width * op.out_width * (1 + (op.kind == Kind.GATED))
                flops[kind] += 2 * rows * weights * (routes if op.starts else 1)
            elif op.kind in (Kind.SORT, Kind.SPLIT_HEADS):
                routes = op.count or op.experts  # the grouped rows that each row becomes
            elif op.kind == Kind.ATTENTION:
                kind = "attention"
                flops[kind] += 4 * op.out_width * rows * (context + length // 2)
            elif op.kind in (Kind.CAUSAL_CONV, Kind.DELTA_RULE):
                kind = "recurrence"
            seconds[kind] += min(times)
        parts = (
            f"{kind} {1e3 * s:.1f} ms"
            + (f" ({flops[kind] / s / 1e9:.0f} GFLOP/s)" * bool(flops[kind]))
            for kind, s in seconds.most_common()
        )
        # Which experts a step reads is not known here.
        reading = f"; weights at {weight_bytes / seconds['matmul'] / 1e9:.1f} GB/s" * (routes == 1)
        click.echo(f"  {name:<22}{', '.join(parts)}{reading}")


def _seconds(runner: TapeRunner, step: Step, index: int) -> float:
    library, threads, ops = runner._kernels.library, runner._kernels.threads, runner._base_tape.ops
    began_at = time.perf_counter()
    library.run(ops, first=index, end=index + 1, step=step, threads=threads)
    return time.perf_counter() - began_at
