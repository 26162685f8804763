"""Searches for the best layout of each kind, for a machine or for a rate."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from cli.bench.workload import BenchRequest, Limits
from cli.plan.hardware import Hardware
from cli.plan.simulator.fleet import PRECISION, FleetSpec, Simulator
from common.latency.costs import StepCosts

log = logging.getLogger(__name__)

Kind = Literal["local", "split", "elastic"]  # simplest first
KINDS: tuple[Kind, ...] = get_args(Kind)
MIN_GOODPUT_GAIN = (
    1.05  # Within the prediction's error, the simpler layout is the better one to run.
)
MAX_SIMULATED_NODES = 8  # A larger fleet is scaled up from one of this size.


@dataclass(frozen=True)
class Capacities:
    """The requests a second that one server sustains in each role, if the other role is ideal."""

    prefill: float
    decode: float
    local: float
    local_size: int  # how many nodes' cores a local server takes


@dataclass(frozen=True)
class Layout:
    kind: Kind
    goodput_per_s: float
    prefill_nodes: int = 0
    decode_nodes: int = 0
    local_servers: int = 0

    def __str__(self) -> str:
        if self.kind == "local":
            return f"{self.local_servers} local server{'s' * (self.local_servers > 1)}"
        elastic = ", elastic" * (self.kind == "elastic")
        return f"{self.prefill_nodes} prefill + {self.decode_nodes} decode{elastic}"


class Planner:
    def __init__(
        self,
        jobs_for: Callable[[int], Sequence[BenchRequest]],
        limits: Limits,
        *,
        node: Hardware,
        local: Hardware,
        local_size: int,
    ) -> None:
        """`jobs_for` gives a run for a fleet as large as that many local servers."""
        self._node, self._local, self._local_size = node, local, local_size
        block_size = node.scheduler.block_size
        self._simulator = functools.cache(
            lambda servers: Simulator(jobs_for(servers), limits, block_size=block_size)
        )
        self._best = functools.cache(self._find_best)
        prompts = [replace(job, output_tokens=1) for job in jobs_for(1)]
        prefill_only = Simulator(prompts, limits, block_size=block_size)
        instant = replace(node, costs=StepCosts(), transfer_token_s=0)
        decode_only = FleetSpec(hardware=instant, servers=1, decode_nodes=1, node_hardware=node)
        self.capacities = Capacities(
            prefill=_goodput(prefill_only, FleetSpec(hardware=node, servers=1)),
            decode=_goodput(self._simulator(1), decode_only),
            local=self._best("local", 1).goodput_per_s,
            local_size=local_size,
        )

    def for_machine(self, nodes: int) -> list[Layout]:
        """The best use of `nodes` for each kind. The recommended one comes first."""
        layouts = [self._fill("local", max(1, nodes // self._local_size))]
        layouts += [self._fill(kind, nodes) for kind in KINDS[1:] if nodes > 1]
        top = max(it.goodput_per_s for it in layouts)
        return sorted(layouts, key=lambda it: -min(MIN_GOODPUT_GAIN * it.goodput_per_s, top))

    def for_rate(self, rate: float) -> list[Layout]:
        """The smallest layout of each kind that sustains `rate`. The smallest comes first."""
        layouts = filter(None, (self._smallest(kind, rate) for kind in KINDS))
        return sorted(layouts, key=self.size_of)

    def size_of(self, layout: Layout) -> int:
        return layout.prefill_nodes + layout.decode_nodes + layout.local_servers * self._local_size

    def _fill(self, kind: Kind, count: int) -> Layout:
        cell = self._best(kind, simulated := min(count, MAX_SIMULATED_NODES))
        factor, prefill = count / simulated, round(cell.prefill_nodes * count / simulated)
        if kind == "local":
            return Layout(kind, factor * cell.goodput_per_s, local_servers=count)
        return Layout(kind, factor * cell.goodput_per_s, prefill, count - prefill)

    def _smallest(self, kind: Kind, rate: float) -> Layout | None:
        count = least = 1 if kind == "local" else 2
        while (layout := self._best(kind, count)).goodput_per_s < rate:
            if not layout.goodput_per_s:
                return None
            factor = rate / layout.goodput_per_s
            if count == MAX_SIMULATED_NODES:
                counts = layout.prefill_nodes, layout.decode_nodes, layout.local_servers
                scaled = [math.ceil(factor * it) for it in counts]
                factor = min(new / old for new, old in zip(scaled, counts, strict=True) if old)
                return Layout(kind, factor * layout.goodput_per_s, *scaled)
            least, count = count + 1, min(math.ceil(factor * count), MAX_SIMULATED_NODES)
        while count > least and (smaller := self._best(kind, count - 1)).goodput_per_s >= rate:
            layout, count = smaller, count - 1
        return layout

    def _find_best(self, kind: Kind, count: int) -> Layout:
        """`count` is of local servers, or else of nodes."""
        log.info("simulating: %s, %d in all", kind, count)
        if kind == "local":
            fleet = FleetSpec(hardware=self._local, servers=count)
            return Layout(kind, _goodput(self._simulator(count), fleet), local_servers=count)
        simulator, each = self._simulator(max(1, count // self._local_size)), self.capacities
        balanced = max(
            range(1, count), key=lambda n: min(n * each.prefill, (count - n) * each.decode)
        )
        # Elastic nodes take prompts too, so fewer prefill servers may be better.
        trials = [balanced, balanced - 1, balanced + 1]
        trials = [balanced // 2, 1, *trials[:2]] if kind == "elastic" else trials
        best: Layout | None = None
        for prefill in (it for it in dict.fromkeys(trials) if 0 < it < count):
            fleet = FleetSpec(
                hardware=self._node,
                servers=prefill,
                decode_nodes=count - prefill,
                elastic=kind == "elastic",
            )
            to_beat = PRECISION * best.goodput_per_s if best else 0
            if to_beat and not simulator.run(fleet, to_beat).sustained:
                continue
            if (goodput := _goodput(simulator, fleet)) > to_beat or not best:
                best = Layout(kind, goodput, prefill, count - prefill)
        assert best
        return best


def _goodput(simulator: Simulator, fleet: FleetSpec) -> float:
    """A finite run can absorb a burst, but no rate above the fleet's throughput can last."""
    throughput = simulator.throughput(fleet)
    return simulator.goodput(fleet, guess=throughput, at_most=throughput)
