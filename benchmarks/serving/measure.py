"""kvrelay in each layout, against llama.cpp, OpenVINO and vLLM, on the same cores."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Container, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import tokenizers

from benchmarks import servers
from benchmarks.serving.peers import (
    THROUGHPUT_ROWS,
    Contender,
    llama_cpp_peers,
    openvino_peers,
    vllm_peers,
)
from benchmarks.workloads import Workloads
from cli.bench import report, targets
from cli.bench.flags import FILE
from cli.bench.trace import read_trace
from cli.bench.workload import Limits, Prompts
from common.settings import EngineSettings
from engine.models import hub

GOODPUT_ROWS = ("goodput", "answers", "trace")
ITL_TARGET, TTFT_TARGET = "--target-itl={0.itl_s}", "--target-ttft={0.ttft_s}"
LOCAL = ("prefill", "--local-only")
INT8_KV = "--kv-cache-dtype=int8"
OUR_SETTINGS = {
    "local": (LOCAL, (*THROUGHPUT_ROWS, "stall", *GOODPUT_ROWS)),
    "int8": ((*LOCAL, "--quantization=int8", INT8_KV), THROUGHPUT_ROWS),
    "int4": ((*LOCAL, "--quantization=int4", INT8_KV), THROUGHPUT_ROWS),
    "local-target": ((*LOCAL, ITL_TARGET), ("batch", "stall", *GOODPUT_ROWS)),
    "split": (("up",), ("solo", "batch", "stall", *GOODPUT_ROWS, "handoff")),
    "elastic": (
        ("up", "--split=elastic", TTFT_TARGET, ITL_TARGET),
        ("solo", "batch", "stall", *GOODPUT_ROWS),
    ),
    "reference-kernels": ((*LOCAL, "--kernels=reference"), ("solo",)),
}
OUR_BITS = {"int8": 8, "int4": 4}
# Keeps answers in English. A server may hold back part of a character, which looks like a stall.
ENDING = "\n\nOnce upon a time there was a"


@click.command()
@click.option("--llama-server", default="", help="llama.cpp's binary, built for this machine.")
@click.option("--gguf", multiple=True, metavar="[BITS=]FILE", help="Its weights. Repeatable.")
@click.option("--openvino", multiple=True, metavar="[BITS=]URL", help="A server. Repeatable.")
@click.option("--vllm", multiple=True, metavar="[BITS=]URL|PATH", help="A server, or the command.")
@click.option("--model", default=EngineSettings.model)
@click.option(
    "--only",
    default="solo,prefill,batch,stall,goodput,handoff",
    show_default=True,
    help="The rows to run. There are also `answers` and `trace`.",
)
@click.option(
    "--ours",
    type=click.Choice(list(OUR_SETTINGS)),
    multiple=True,
    default=list(OUR_SETTINGS),
    help="The kvrelay layouts to run. Repeatable. Default: all.",
)
@click.option("--trace", type=FILE, help="For the `trace` row: Azure's CSV, or Mooncake's JSONL.")
@click.option("--trace-scale", default=0.25, show_default=True, help="Multiplies its lengths.")
@click.option("--rounds", default=3, show_default=True, help="Interleaved; goodput runs once.")
@click.option("--scale", default=1.0, help="Multiplies every prompt's length.")
@click.option("--limit-scale", default=1.0, help="Scales the limits: TTFT 8 s and ITL 0.25 s.")
@click.option("--first-rate", default=0.4, help="Where the search for goodput starts.")
@click.option("--output", type=Path, default=Path("build/bench"), show_default=True)
def serving(model: str, only: str, rounds: int, **options: Any) -> None:
    """Speed against the peers. Each figure is the median of its rounds.

    BITS is the width of a peer's weights: 16, 8 or 4. The default is 16.
    """
    limits = Limits(ttft_s=8 * options["limit_scale"], itl_s=0.25 * options["limit_scale"])
    if ("trace" in only.split(",")) != bool(trace := options["trace"]):
        raise click.UsageError("--trace and the `trace` row of --only need each other.")
    scale = options["trace_scale"]
    trace_jobs = read_trace(trace, prompt_scale=scale, output_scale=scale) if trace else []
    contenders = {}
    for name in options["ours"]:
        templates, rows = OUR_SETTINGS[name]
        arguments = [*(it.format(limits) for it in templates), f"--model={model}"]
        start = partial(servers.kvrelay, *arguments)
        contenders[f"kvrelay {name}"] = Contender(start, rows, bits=OUR_BITS.get(name, 16))
    peers = llama_cpp_peers(options["llama_server"], options["gguf"])
    peers |= openvino_peers(options["openvino"]) | vllm_peers(options["vllm"], model)
    contenders |= peers
    tokenizer = tokenizers.Tokenizer.from_file(str(hub.locate(model) / "tokenizer.json"))
    prompts = Prompts(range(1000, 30000), tokenizer.encode(ENDING, add_special_tokens=False).ids)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    curves = {}

    async def measure(name: str, target: str, rows: list[str]) -> None:
        async with targets.connect(target, timeout_s=900) as ask:
            workloads = Workloads(
                ask,
                prompts,
                scale=options["scale"],
                limits=limits,
                first_rate=options["first_rate"],
                trace_jobs=trace_jobs,
            )
            await workloads.one(prompt_tokens=32, output_tokens=8)
            for row in rows:
                for figure, value in (await getattr(workloads, row)()).items():
                    figures[figure][name].append(value)
                    click.echo(f"{name}: {figure} {value:.4g}", err=True)
        if workloads.goodput_runs:
            curves[name] = workloads.goodput_runs

    for round_number in range(rounds):
        for name, contender in contenders.items():
            wanted = set(only.split(",")) - set(GOODPUT_ROWS if round_number else ())
            if chosen := [row for row in contender.rows if row in wanted]:
                with contender.start() as server:
                    asyncio.run(measure(name, server.target, chosen))

    _print_table(figures, contenders, peers)
    options["output"].mkdir(parents=True, exist_ok=True)
    result = {"version": 1, "model": model, "figures": figures, "goodput_runs": curves}
    (options["output"] / "serving.json").write_text(json.dumps(result, indent=2))
    if curves:
        report.plot(curves, limits, options["output"] / "goodput.png")


def _print_table(
    figures: dict[str, dict[str, list[float]]],
    contenders: Mapping[str, Contender],
    peers: Container[str],
) -> None:
    for figure, by_server in figures.items():
        medians = {name: median(values) for name, values in by_server.items()}
        best = partial(max if figure.endswith("/s") else min, default=0.0)
        rivals = [(contenders[name].bits, it) for name, it in medians.items() if name in peers]
        click.echo(figure)
        for name, values in by_server.items():
            bits = contenders[name].bits
            baselines = {
                "the best peer": best(it for _, it in rivals),
                f"the best at {bits} bits": best(it for width, it in rivals if width == bits),
            }
            ratios = [f"{medians[name] / it:.2f} x {what}" for what, it in baselines.items() if it]
            spread = f"({min(values):.4g} to {max(values):.4g})"
            click.echo(f"  {name:<42}{medians[name]:9.4g} {spread:<20}{', '.join(ratios)}")
