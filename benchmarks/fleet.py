"""Simulated goodput of one fleet run three ways: local servers, a fixed split, and elastic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cli.bench.flags import FILE
from cli.bench.trace import read_trace
from cli.bench.workload import Limits, at_unit_rate
from cli.plan.hardware import Hardware, read_hardware
from cli.plan.simulator.fleet import PRECISION, FleetSpec, Simulator
from common.latency.costs import Work
from common.settings import EngineSettings

H200 = Path(__file__).parents[1] / "examples" / "h200-llama-8b.json"
CHUNK_STEP = 1.25


class Search:
    """Keeps the best of the fleets that it is shown."""

    def __init__(self, simulator: Simulator, guess: float) -> None:
        self.goodput, self.name = 0.0, "none"
        self._simulator, self._guess = simulator, guess
        self.fleet: FleetSpec | None = None

    def improves(self, name: str, fleet: FleetSpec) -> bool:
        to_beat = PRECISION * self.goodput
        if to_beat and not self._simulator.run(fleet, to_beat).sustained:
            return False
        # A finite run can absorb a rate above the fleet's throughput, but that rate cannot last.
        if (throughput := self._simulator.throughput(fleet)) < to_beat:
            return False
        found = self._simulator.goodput(
            fleet, guess=1.12 * to_beat or self._guess, at_least=to_beat, at_most=throughput
        )
        if found:
            self.goodput, self.name, self.fleet = found, name, fleet
        return found > 0

    def climb(
        self, start: int, within: range, fleet: Callable[[int], tuple[str, FleetSpec]]
    ) -> None:
        """Goes from `start` in each direction, for as long as that improves the goodput."""
        self.improves(*fleet(start))
        for step in (-1, 1):
            at = start + step
            while at in within and (self.improves(*fleet(at)) or not self.goodput):
                at += step
            if at != start + step:
                return


def _with(hardware: Hardware, **sizes: Any) -> Hardware:
    return replace(hardware, scheduler=replace(hardware.scheduler, **sizes))


def _best_local(search: Search, hardware: Hardware, nodes: int, limits: Limits) -> None:
    """Tries fixed chunk sizes, chunks from the cost model, and two ways to balance the load."""
    costs, budget = hardware.costs, hardware.scheduler.token_budget
    longest = costs.tokens_within(limits.itl_s - costs.base_s, step=Work(), depth=0, limit=budget)

    def fixed(power: int) -> tuple[str, FleetSpec]:
        sized = _with(hardware, max_stall_tokens=(chunk := round(CHUNK_STEP**power)))
        return f"chunks of {chunk}", FleetSpec(hardware=sized, servers=nodes, has_itl_target=False)

    top = round(math.log(max(1, longest), CHUNK_STEP))
    search.climb(max(0, top - 3), range(top + 1), fixed)
    search.improves("chunks from the cost model", FleetSpec(hardware=hardware, servers=nodes))
    if search.fleet:
        by_load = replace(search.fleet, front="least-requests")
        search.improves(f"{search.name}, balanced by least requests", by_load)


def _best_split(search: Search, hardware: Hardware, nodes: int, *, elastic: bool) -> None:
    """Tries ratios of the roles and, for a fixed split, smaller prefill steps."""

    def ratio(prefill: int) -> tuple[str, FleetSpec]:
        decode = nodes - prefill
        fleet = FleetSpec(hardware=hardware, servers=prefill, decode_nodes=decode, elastic=elastic)
        return f"{prefill} + {decode}", fleet

    search.climb(max(1, nodes // 4 if elastic else nodes // 2 + 1), range(1, nodes), ratio)
    if (best := search.fleet) and not elastic:
        name = search.name
        search.improves(
            f"{name}, balanced by least requests", replace(best, front="least-requests")
        )
        for budget in (hardware.scheduler.token_budget // it for it in (2, 4, 8)):
            smaller = replace(search.fleet, hardware=_with(hardware, token_budget=budget))
            search.improves(f"{name}, steps of {budget}", replace(smaller, node_hardware=hardware))


@click.command()
@click.option("--trace", type=FILE, required=True, help="Azure's CSV, or Mooncake's JSONL.")
@click.option("--every", default=8, show_default=True, help="Takes every nth request of it.")
@click.option("--hardware", type=FILE, default=H200, help="Default: the H200 in examples/.")
@click.option("--nodes", default=8, show_default=True)
@click.option(
    "--targets",
    type=(float, float),
    multiple=True,
    default=[(0.15, 0.01), (0.12, 0.025), (1, 0.008), (1, 0.05)],
    help="TTFT and ITL, in seconds. Repeatable.",
)
@click.option("--first-rate", default=120.0, help="Where the search for goodput starts.")
def fleet(
    *,
    trace: Path,
    every: int,
    hardware: Path,
    nodes: int,
    targets: Sequence[tuple[float, float]],
    first_rate: float,
) -> None:
    """A simulated fleet's goodput: elastic against the best local and the best fixed split."""
    jobs, node = at_unit_rate(read_trace(trace)[::every]), read_hardware(hardware, EngineSettings())
    for limits in (Limits(*it) for it in targets):
        simulator = Simulator(jobs, limits, block_size=node.scheduler.block_size)
        _best_local(local := Search(simulator, first_rate), node, nodes, limits)
        split = Search(simulator, local.goodput or first_rate)
        _best_split(split, node, nodes, elastic=False)
        better = max(local.goodput, split.goodput)
        _best_split(elastic := Search(simulator, better or first_rate), node, nodes, elastic=True)
        click.echo(f"TTFT {limits.ttft_s:g} s, ITL {limits.itl_s:g} s; simulated requests/s")
        for kind, it in {"local": local, "split": split, "elastic": elastic}.items():
            ratio = it.goodput / better if better else math.nan
            click.echo(f"  {kind:<8}{it.goodput:7.1f} {ratio:5.2f}x  {it.name}")
