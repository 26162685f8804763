"""The `plan` command."""

import json
import logging
from dataclasses import asdict, replace
from typing import Any

import click

from cli.bench.flags import POSITIVE, parse_workload, workload_flags
from cli.bench.workload import Limits, Workload
from cli.flags import flag, parse, settings_flags
from cli.help import Subcommand
from cli.plan import layouts
from common.machine import usable_cores
from common.observability import logs
from common.settings import EngineSettings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@click.command(cls=Subcommand)
@workload_flags(requests=200)
@flag(
    "rate",
    topic="Workload",
    type=POSITIVE,
    help="Requests a second to size for. Default: fill this machine.",
)
@flag("threads", type=click.IntRange(min=1), help="Cores of one node. Default: half of them.")
@flag("json", is_flag=True, help="Print JSON.")
@settings_flags(EngineSettings, without=("threads", "served_model_name", "lora", "tensor_parallel"))
def plan(rate: float | None, **values: Any) -> None:
    """Say how many prefill and decode nodes a workload needs, or that one server is better.

    Times the model on this machine, which should be idle, then simulates the workload. Goodput is
    the highest Poisson rate at which 90% of the requests meet both limits.
    """
    from common.errors import StartupError

    logs.configure("plan", "info")
    settings = parse(EngineSettings, values)
    threads = settings.threads or max(1, usable_cores() // 2)
    try:
        settings = replace(settings, threads=threads)
        each, nodes, on_gpus = _capacities(settings, *parse_workload(values))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    choices = layouts.for_rate(each, rate) if rate else layouts.for_machine(each, nodes)
    if not (choices and choices[0].goodput_per_s):
        raise click.ClickException(
            "even one request at a time misses the limits here: "
            "raise --first-token-limit, --gap-limit or --threads"
        )
    if values["json"]:
        figures = {"capacities": asdict(each), "layouts": [asdict(layout) for layout in choices]}
        click.echo(json.dumps({"version": FORMAT_VERSION, "threads": threads, **figures}, indent=2))
        return
    click.echo(
        f"Requests a second for one node of {threads} threads: {each.prefill:.3g} as prefill, "
        f"{each.decode:.3g} as decode.\nA local server takes the place of {each.local_size}.\n"
    )
    for layout in choices:
        click.echo(f"  {layout!s:<26} goodput {layout.goodput_per_s:.3g} requests/s")
    best = choices[0]
    command = f"up --prefill-nodes {best.prefill_nodes} --decode-nodes {best.decode_nodes}"
    if best.local_servers:
        click.echo(f"\nDo not split. Run {best}: kvrelay prefill --local-only")
    elif best.prefill_nodes + best.decode_nodes > nodes:
        click.echo(f"\nSplit. Run {best}, which takes more than this machine.")
    elif on_gpus:  # `up` would put them all on one.
        click.echo(f"\nSplit. Run {best}: kvrelay prefill and decode, each with a --device cuda:N")
    else:
        click.echo(f"\nSplit. Run {best}: kvrelay {command}")


def _capacities(
    settings: EngineSettings, workload: Workload, limits: Limits
) -> tuple[layouts.Capacities, int, bool]:
    """Also returns how many nodes this machine holds, and whether they are GPUs."""
    import torch

    from cli.plan.costs import busy, measure
    from cli.plan.simulation import Simulation
    from common.errors import StartupError
    from engine.kernels.selector import select_device
    from engine.startup import load_model

    def simulation(settings: EngineSettings) -> Simulation:
        model = load_model(settings)
        longest = max(workload.prompt_tokens) + max(workload.output_tokens)
        if longest > (limit := model.info.max_request_tokens):
            raise StartupError(f"a request has {longest} tokens, but {limit} fit")
        log.info("timing steps on %d threads", settings.threads)
        return Simulation(
            workload, limits, scheduler=model.info.scheduler, step_seconds=measure(model).of
        )

    cores, threads = usable_cores(), settings.threads or 1
    if on_gpus := select_device(settings.device).type == "cuda":
        nodes, local_size = torch.cuda.device_count(), 1
    else:
        nodes = local_size = max(1, cores // threads)
    if local_size == 1:
        node = local = simulation(settings)
    else:
        with busy(load_model(replace(settings, threads=cores - threads))):
            node = simulation(settings)
        local = simulation(replace(settings, threads=cores))
    log.info("simulating")
    rates = node.capacity("prefill"), node.capacity("decode"), local.capacity("local")
    return layouts.Capacities(*rates, local_size), nodes, on_gpus
