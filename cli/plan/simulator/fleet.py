"""Runs a workload on a simulated fleet, and searches for the fleet's goodput."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from cli.bench.load import SLO_ATTAINMENT
from cli.bench.workload import BenchRequest, Limits, Prompts
from cli.plan.hardware import Hardware
from cli.plan.simulator.clock import Clock
from cli.plan.simulator.engine import SimulatedEngine
from cli.plan.simulator.server import SimulatedRequest, SimulatedServer
from common.latency.targets import Targets
from engine.kv_cache.block_pool import BlockHashes
from engine.messages import CacheKeyExtras

PRECISION = 1.03  # A search ends when a sustained rate and one that is not are this close.
MAX_TAIL_GAIN = 4  # A run that is nearly all tail says too little to extrapolate further.
SLOWEST = 1e-3  # of the first guess. Below that, the goodput counts as 0.


@dataclass(frozen=True, kw_only=True)
class FleetSpec:
    hardware: Hardware  # of the prefill or local servers
    servers: int
    decode_nodes: int = 0
    node_hardware: Hardware | None = None  # if the decode nodes' differs
    elastic: bool = False
    has_itl_target: bool = True  # Without one, chunks have the scheduler's fixed size.
    # How a gRPC load balancer spreads requests over the servers
    front: Literal["round-robin", "least-requests"] = "round-robin"


@dataclass(frozen=True)
class Outcome:
    sustained: bool
    duration_s: float
    reasons: Counter[str]  # the requests that finished, by their placement


class Simulator:
    """`jobs` arrive at one a second on average. A run scales their arrival times to its rate."""

    def __init__(self, jobs: Sequence[BenchRequest], limits: Limits, *, block_size: int) -> None:
        self._jobs, self._limits, self._block_size = jobs, limits, block_size
        self._prompts = list(map(Prompts(range(999)).of, jobs))
        self._keys = [BlockHashes(CacheKeyExtras(), block_size).of(it) for it in self._prompts]

    def throughput(self, fleet: FleetSpec) -> float:
        """Requests a second while there are always more waiting. No higher rate can last.

        A run ends with its longest answers on idle engines. Half of the requests end the same way,
        so the difference between the two runs leaves that out.
        """
        by_size = sorted(self._jobs, key=lambda it: (-it.output_tokens, -it.prompt_tokens))
        half = Simulator(by_size[::2], self._limits, block_size=self._block_size)
        all_s, half_s = (it.run(fleet, math.inf, to_the_end=True).duration_s for it in (self, half))
        whole_run = len(by_size) / all_s
        if all_s <= half_s:
            return MAX_TAIL_GAIN * whole_run
        return min(max(whole_run, len(by_size) // 2 / (all_s - half_s)), MAX_TAIL_GAIN * whole_run)

    def goodput(
        self, fleet: FleetSpec, *, guess: float, at_least: float = 0.0, at_most: float = math.inf
    ) -> float:
        """The highest rate at which enough requests stay within the limits. 0 if none does.

        `at_least` is a rate that is known to be sustained.
        """
        low, high, rate, factor = at_least, math.inf, min(guess, at_most), 1.12
        while high > PRECISION * low and low < at_most:
            low, high = (rate, high) if self.run(fleet, rate).sustained else (low, rate)
            if high < SLOWEST * guess:
                return 0.0
            if low and high < math.inf:
                rate = math.sqrt(low * high)
            else:
                rate, factor = min(low * factor, at_most) if low else high / factor, factor**2
        return low

    def run(self, fleet: FleetSpec, rate: float, *, to_the_end: bool = False) -> Outcome:
        """Stops as soon as too many requests are late, unless `to_the_end`."""
        clock, limits = Clock(), self._limits
        servers = self._servers(fleet, clock)
        turns, late, reasons = itertools.cycle(servers), set(), Counter[str]()
        max_late = len(self._jobs) - math.ceil(SLO_ATTAINMENT * len(self._jobs) - 1e-9)

        def on_progress(request: SimulatedRequest) -> None:
            itls_s = [b - a for a, b in itertools.pairwise(request.token_times)]
            if not limits.met(request.token_times[0] - request.arrived_at, itls_s):
                late.add(request)
            reasons[request.reason] += request.finished
            clock.stopped = len(late) > max_late and not to_the_end

        def arrive(job: BenchRequest, prompt: list[int], keys: list[bytes]) -> None:
            server = next(turns)
            if fleet.front == "least-requests":
                server = min([server, *servers], key=lambda it: it.requests)
            server.serve(
                SimulatedRequest(
                    prompt=prompt,
                    keys=keys,
                    output_tokens=job.output_tokens,
                    arrived_at=clock.now,
                    on_progress=on_progress,
                )
            )

        for job, prompt, keys in zip(self._jobs, self._prompts, self._keys, strict=True):
            clock.after(job.at_s / rate, partial(arrive, job, prompt, keys))
        clock.run()
        return Outcome(len(late) <= max_late, clock.now, reasons)

    def _servers(self, fleet: FleetSpec, clock: Clock) -> list[SimulatedServer]:
        seeds, limits = itertools.count(), self._limits
        nodes = [
            SimulatedEngine(fleet.node_hardware or fleet.hardware, clock, seed=next(seeds))
            for _ in range(fleet.decode_nodes)
        ]
        return [
            SimulatedServer(
                SimulatedEngine(fleet.hardware, clock, seed=next(seeds)),
                nodes,
                hardware=fleet.hardware,
                clock=clock,
                target_itl_s=limits.itl_s if fleet.has_itl_target else None,
                elastic_targets=Targets(limits.ttft_s, limits.itl_s) if fleet.elastic else None,
            )
            for _ in range(fleet.servers)
        ]
