"""The `bench` command."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from cli.bench.flags import POSITIVE, Counts, Several, parse_trace, parse_workload, workload_flags
from cli.bench.workload import BenchRequest, Limits, Prompts, sped_up
from cli.config import keep_strongest
from cli.flags import flag
from cli.help import Subcommand
from common.addresses import Address

FORMAT_VERSION = 1
OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(cls=Subcommand)
@click.argument("target", default="127.0.0.1:50051")
@flag(
    "concurrency",
    topic="Load",
    type=Several(click.IntRange(min=1), "N,..."),
    help="Concurrent requests. One run for each value.",
)
@flag(
    "rate",
    topic="Load",
    type=Several(POSITIVE, "R,..."),
    help="Poisson arrivals a second. One run for each value.",
)
@flag(
    "speed",
    topic="Load",
    type=Several(POSITIVE, "X,..."),
    default="1",
    help="Replay speed of the trace. One run for each value.",
)
@flag(
    "processes",
    topic="Load",
    type=click.IntRange(1, 256),
    help="Processes that send the requests. Default: as many as the load needs, on half the cores.",
)
@workload_flags(requests=32)
@flag(
    "token_ids",
    topic="Workload",
    type=Counts(minimum=0),
    default="1000-29999",
    help="Token ids to sample the prompts from.",
)
@flag(
    "served_model_name",
    topic="Server",
    help="For a URL: the model to ask for. Default: the first it lists.",
)
@flag("api_key", topic="Server", help="A bearer token, which is sent to whichever server is named.")
@flag(
    "timeout",
    topic="Server",
    type=POSITIVE,
    default=600.0,
    help="Seconds after which a request fails.",
)
@flag("json", topic="Output", type=OUTPUT, help="Write the figures to this file.")
@flag(
    "plot",
    topic="Output",
    type=OUTPUT,
    help="Plot latency against load in this .png, .svg or .pdf file.",
)
def bench(target: str, **values: Any) -> None:
    """Measure a server under load.

    TARGET is a prefill server's host:port, or the URL of any OpenAI-style server. Without
    --concurrency, --rate or --trace, 8 requests run at once.
    """
    import asyncio

    workload, limits = parse_workload(values)
    keep_strongest(values, "concurrency", "rate", "trace")
    _check(target, values)
    try:
        if "://" not in target:
            Address.parse(target)
        if trace := parse_trace(values):
            loads = [("speed", speed, sped_up(trace, speed)) for speed in values["speed"]]
        elif values["rate"]:
            loads = [("rate", rate, workload.jobs(rate)) for rate in values["rate"]]
        else:
            loads = [("concurrency", n, workload.jobs()) for n in values["concurrency"] or [8]]
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    runs = asyncio.run(_measure(target, loads, limits, values))
    if any(run["errors"] for run in runs):
        raise click.ClickException("some requests failed")


def _check(target: str, values: dict[str, Any]) -> None:
    """Validates the flags up front, so that no run is wasted on a bad one."""
    if sum(bool(values[name]) for name in ("concurrency", "rate", "trace")) > 1:
        raise click.UsageError("Give one of --concurrency, --rate and --trace.")
    if values["plot"] and values["plot"].suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--plot must end in .png, .svg or .pdf.")
    for name in ("json", "plot"):
        if values[name] and not values[name].parent.is_dir():
            raise click.UsageError(f"--{name}: there is no folder {values[name].parent}.")


async def _measure(
    target: str,
    loads: list[tuple[str, Any, list[BenchRequest]]],
    limits: Limits,
    values: dict[str, Any],
) -> list[dict[str, Any]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from cli.bench import load, processes, report, targets

    console, runs = Console(markup=False, highlight=False, soft_wrap=True), []
    connect = partial(
        targets.connect,
        target,
        timeout_s=values["timeout"],
        model=values["served_model_name"],
        api_key=values["api_key"],
    )
    async with connect() as ask:
        short = BenchRequest(at_s=0, prompt_tokens=8, output_tokens=2)
        (warm_up,) = await load.send(ask, [short], Prompts(values["token_ids"]))
    if warm_up.error:
        raise click.ClickException(f"{target} failed a first request: {warm_up.error}")
    for kind, level, jobs in loads:
        run = processes.Run(
            connect=connect,
            jobs=jobs,
            prompts=Prompts(values["token_ids"]),
            concurrency=level if kind == "concurrency" else None,
        )
        count = processes.processes_for(run, values["processes"])
        columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
            task = progress.add_task(f"{kind} {level:g}", total=len(jobs))
            try:
                replies, cpu_share = await processes.send_from(
                    count, run, partial(progress.advance, task)
                )
            except ChildProcessError as error:
                raise click.ClickException(str(error)) from None
        client = {"client_processes": count, "client_cpu_share": cpu_share}
        runs.append({"load": kind, "level": level, **load.summarise(replies, limits), **client})
        report.print_run(console, runs[-1])
        # Written after each run, so that Ctrl-C keeps the finished ones.
        if values["json"]:
            head = {"version": FORMAT_VERSION, "target": target, "limits": limits.to_json()}
            values["json"].write_text(json.dumps(head | {"runs": runs}, indent=2) + "\n")
        if values["plot"]:
            report.plot({target: runs}, limits, values["plot"])
    if len(runs) > 1:
        sustained = [run["level"] for run in runs if run["share_in_time"] >= load.SLO_ATTAINMENT]
        best = f"{max(sustained):g}" if sustained else "none of these"
        console.print(f"The highest {kind} with {load.SLO_ATTAINMENT:.0%} in time: {best}")
    return runs
