"""Where a CPU step's time goes, by kind of operation."""

import time
from array import array
from collections import Counter

import click

from common.settings import EngineSettings
from engine.batch import Batch
from engine.kernels.cpu.native import Kind, Step
from engine.kernels.cpu.runner import Program, describe_step
from engine.plan import Chunk, SampleRequest
from engine.sampling.params import SamplingParams
from engine.startup import load_model

STEPS = {  # sequences, tokens of each, and their context
    "prompt of 256": (1, 256, 0),
    "512 tokens after 768": (1, 512, 768),
    "decode 1": (1, 1, 192),
    "decode 16": (16, 1, 288),
}
ROUNDS = 7


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--threads", type=int)
def kernels(model: str, threads: int | None) -> None:
    """The CPU kernels' time and rate in typical steps. Each operation's best round counts."""
    worker = load_model(EngineSettings(model, device="cpu", threads=threads, kv_blocks=320)).worker
    program, sample_request = worker._runner, SampleRequest(SamplingParams(1), 0, 0)
    if not isinstance(program, Program):
        raise click.ClickException("the tuned CPU kernels do not run here")
    worker.storage.tensor.normal_()
    for name, (sequences, length, context) in STEPS.items():
        blocks = -(-(context + length) // 16)
        tables = [array("i", range(i * blocks, (i + 1) * blocks)) for i in range(sequences)]
        program(
            batch := Batch(
                [Chunk(0, [7] * length, context, t, [sample_request]) for t in tables], 16
            )
        )
        ops, step = (
            program._plain.ops,
            describe_step(program._model.attention, worker.storage, batch),
        )
        rounds = [[_seconds(program, step, i) for i in range(len(ops))] for _ in range(ROUNDS)]
        seconds, flops, weight_bytes = Counter[str](), Counter[str](), 0
        for op, times in zip(ops, zip(*rounds, strict=True), strict=True):
            rows, kind = sequences if op.sampled_only else len(batch.tokens), "other"
            if op.kind in (Kind.LINEAR, Kind.LINEAR_ADD, Kind.GATED):
                kind, weights = "matmul", op.in_width * op.out_width * (1 + (op.kind == Kind.GATED))
                flops[kind] += 2 * rows * weights
                weight_bytes += weights * worker.storage.shape.dtype.itemsize
            elif op.kind == Kind.ATTEND:
                kind = "attention"
                flops[kind] += 4 * op.out_width * rows * (context + length // 2)
            seconds[kind] += min(times)
        parts = (
            f"{kind} {1e3 * s:.1f} ms"
            + (f" ({flops[kind] / s / 1e9:.0f} GFLOP/s)" * bool(flops[kind]))
            for kind, s in seconds.most_common()
        )
        readout = weight_bytes / seconds["matmul"] / 1e9
        click.echo(f"  {name:<22}{', '.join(parts)}; weights at {readout:.1f} GB/s")


def _seconds(program: Program, step: Step, index: int) -> float:
    began_at = time.perf_counter()
    program._kernels.library.run(
        program._plain.ops, index, index + 1, step, program._kernels.threads
    )
    return time.perf_counter() - began_at
