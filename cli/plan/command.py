"""The `plan` command."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from cli.bench.flags import (
    FILE,
    POSITIVE,
    parse_trace,
    parse_workload,
    refuse_ignored,
    workload_flags,
)
from cli.bench.workload import BenchRequest, Limits, Workload, at_unit_rate
from cli.flags import flag, parse, settings_flags
from cli.help import TOPICS, Subcommand
from common.machine import usable_cores
from common.observability import logs
from common.settings import EngineSettings

if TYPE_CHECKING:
    from cli.plan.hardware import Hardware
    from cli.plan.layouts import Layout

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SCHEDULER_FLAGS = (
    "kv_blocks",
    "block_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_stall_tokens",
)
_MEASURING_FLAGS = [it.name for it in fields(EngineSettings) if it.name not in _SCHEDULER_FLAGS]


class Machine(NamedTuple):
    node: "Hardware"
    local: "Hardware"
    local_size: int  # how many nodes' cores a local server takes
    nodes: int  # that this machine holds
    shares_cores: bool  # so that `kvrelay up` can run a split


@click.command(cls=Subcommand)
@workload_flags(requests=200, trace_requests=1000)
@flag(
    "rate",
    topic="Workload",
    type=POSITIVE,
    help="Requests a second to size for. Default: fill this machine, or --nodes.",
)
@flag("nodes", topic="Compute", type=click.IntRange(1, 100_000), help="Nodes to divide.")
@flag(
    "hardware",
    topic="Compute",
    type=FILE,
    help="A JSON file with one node's step costs, to use instead of timing the model here.",
)
@flag("threads", type=click.IntRange(min=1), help="Cores of one node. Default: half of them.")
@flag("json", is_flag=True, help="Print JSON.")
@settings_flags(
    EngineSettings,
    without=(
        "threads",
        "served_model_name",
        "lora",
        "tensor_parallel",
        "expert_parallel",
        *TOPICS["Speculative decoding"].split(),
    ),
)
def plan(rate: float | None, nodes: int | None, hardware: Path | None, **values: Any) -> None:
    """Say whether a workload is best served local, split or elastic, and on how many nodes.

    Times the model on this machine, which should be idle, then simulates each layout. Goodput is
    the highest rate at which 90% of the requests meet both limits.
    """
    from cli.plan.hardware import read_hardware
    from cli.plan.layouts import Planner
    from common.errors import StartupError

    if rate and nodes:
        raise click.UsageError("Give --rate or --nodes, not both.")
    if hardware and not (rate or nodes):
        raise click.UsageError("--hardware needs --rate or --nodes.")
    if hardware:
        refuse_ignored(_MEASURING_FLAGS, because="--hardware replaces timing the model")
    if values["trace"]:
        refuse_ignored([it.name for it in fields(Workload)], because="--trace gives the requests")
    logs.configure("plan", "info")
    settings, (workload, limits) = parse(EngineSettings, values), parse_workload(values)
    threads = settings.threads or max(1, usable_cores() // 2)
    try:
        jobs_for, longest = _jobs(workload, values)
        if hardware:
            given = read_hardware(hardware, settings)
            _check_fit(longest, given.scheduler.num_blocks * given.scheduler.block_size)
            machine = Machine(given, given, local_size=1, nodes=0, shares_cores=False)
        else:
            machine = _measure(replace(settings, threads=threads), longest)
    except (StartupError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if nodes and nodes % machine.local_size:  # Local servers must get the same cores in all.
        machine = machine._replace(local=machine.node, local_size=1)
    planner = Planner(
        jobs_for, limits, node=machine.node, local=machine.local, local_size=machine.local_size
    )
    layouts = planner.for_rate(rate) if rate else planner.for_machine(nodes or machine.nodes)
    if not (layouts and layouts[0].goodput_per_s):
        raise click.ClickException(
            "even one request at a time misses the limits here: "
            "raise --first-token-limit, --gap-limit or --threads"
        )
    each = planner.capacities
    if values["json"]:
        figures = {
            "capacities": asdict(each),
            # Readers of version 1 take any layout with nodes for a fixed split.
            "layouts": [asdict(it) for it in layouts if it.kind != "elastic"],
            "elastic": next((asdict(it) for it in layouts if it.kind == "elastic"), None),
            "recommended": asdict(layouts[0]),
        }
        click.echo(json.dumps({"version": FORMAT_VERSION, "threads": threads, **figures}, indent=2))
        return
    click.echo(
        f"Requests a second for one node{'' if hardware else f' with --threads {threads}'}: "
        f"{each.prefill:.3g} as prefill, {each.decode:.3g} as decode.\n"
        f"A local server is given the hardware of {each.local_size} such nodes.\n"
    )
    for layout in layouts:
        click.echo(f"  {layout!s:<34} simulated goodput {layout.goodput_per_s:.3g} requests/s")
    fits = machine.shares_cores and planner.size_of(layouts[0]) <= machine.nodes
    click.echo(f"\n{_advice(layouts[0], limits, runs_with_up=fits)}")


def _jobs(
    workload: Workload, values: dict[str, Any]
) -> tuple[Callable[[int], Sequence[BenchRequest]], int]:
    """A run for a fleet as large as so many local servers, and its longest request's tokens."""
    if trace := parse_trace(values):
        jobs = at_unit_rate(trace)
        log.info("using the first %d requests of the trace (--trace-requests)", len(jobs))
        return lambda servers: jobs, max(it.prompt_tokens + it.output_tokens for it in jobs)
    longest = max(workload.prompt_tokens) + max(workload.output_tokens)
    return lambda servers: replace(workload, requests=workload.requests * servers).jobs(1), longest


def _check_fit(longest: int, limit: int) -> None:
    if longest > limit:
        raise ValueError(f"a request has {longest} tokens, but {limit} fit")


def _measure(settings: EngineSettings, longest: int) -> Machine:
    import torch

    from cli.plan.measure import busy, measure
    from engine.kernels.selector import select_device
    from engine.startup import load_model

    def timed(threads: int) -> "Hardware":
        model = load_model(replace(settings, threads=threads))
        _check_fit(longest, model.info.max_request_tokens)
        log.info("timing steps on %d threads", threads)
        return measure(model)

    cores, threads = usable_cores(), settings.threads or 1
    if select_device(settings.device).type == "cuda":
        gpu = timed(threads)
        return Machine(gpu, gpu, local_size=1, nodes=torch.cuda.device_count(), shares_cores=False)
    if (nodes := max(1, cores // threads)) == 1:
        node = local = timed(threads)
    else:
        with busy(load_model(replace(settings, threads=cores - threads))):
            node = timed(threads)
        local = timed(cores)
    return Machine(node, local, local_size=nodes, nodes=nodes, shares_cores=True)


def _advice(best: "Layout", limits: Limits, *, runs_with_up: bool) -> str:
    if best.kind == "local":
        command = f"kvrelay prefill --local-only --target-itl {limits.itl_s:g}"
        return f"Do not split. Run {best}: {command}"
    targets = f" --split elastic --target-ttft {limits.ttft_s:g} --target-itl {limits.itl_s:g}"
    flags = targets if best.kind == "elastic" else ""
    if runs_with_up:
        counts = f"--prefill-nodes {best.prefill_nodes} --decode-nodes {best.decode_nodes}"
        return f"Split. Run {best}: kvrelay up {counts}{flags}"
    return f"Split. Run {best}, each on a device of its own: kvrelay decode, kvrelay prefill{flags}"
