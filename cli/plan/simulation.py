"""Finds what one node sustains, by running the real scheduler on a simulated clock."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cli.bench.load import SLO_ATTAINMENT
from cli.bench.workload import Limits, Prompts, Workload
from engine.config import SchedulerConfig
from engine.messages import JobInput, Load, Receive, Reserve, Reserved, Run, Token
from engine.plan import Chunk
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler

Role = Literal["prefill", "decode", "local"]

SEARCH_STEPS = 6


@dataclass(frozen=True)
class Simulation:
    workload: Workload
    limits: Limits
    scheduler: SchedulerConfig
    step_seconds: Callable[[list[Chunk]], float]

    def capacity(self, role: Role) -> float:
        """The highest rate at which enough requests stay within the limits. 0 if none does."""
        # A finite run can absorb a burst, but no rate above the node's throughput can last.
        high = self.workload.requests / self._run(role, math.inf, patient=True)[1]
        low = high
        while self._run(role, low)[0] < SLO_ATTAINMENT:
            if low < 1e-3 * high or self._run(role, 1e-9)[0] < SLO_ATTAINMENT:
                return 0.0
            low /= 2
        high = min(high, 2 * low)
        for _ in range(SEARCH_STEPS if high > low else 0):
            middle = math.sqrt(low * high)
            sustained = self._run(role, middle)[0] >= SLO_ATTAINMENT
            low, high = (middle, high) if sustained else (low, middle)
        return low

    def _run(self, role: Role, rate: float, patient: bool = False) -> tuple[float, float]:
        """The share within the limits, and the run's seconds. Refusals and preemptions fail."""
        scheduler, jobs = Scheduler(self.scheduler), self.workload.jobs(rate)
        prompts = Prompts(range(999))
        wanted = [1 if role == "prefill" else job.output_tokens for job in jobs]
        times: list[list[float]] = [[] for _ in jobs]
        waiting, now, busy, held = deque(enumerate(jobs)), 0.0, False, 0
        while waiting or busy:
            if not busy:
                now = max(now, waiting[0][1].at_s)
            while waiting and waiting[0][1].at_s <= now:
                if patient and held >= scheduler.max_num_seqs and busy:
                    break
                (index, job), held = waiting.popleft(), held + 1
                command = Receive if role == "decode" else Reserve
                scheduler.handle(command(index, JobInput(prompts.of(job), arrived_at=job.at_s)))
            if chunks := scheduler.plan():
                now += self.step_seconds(chunks)
                scheduler.complete(chunks, [0] * len(chunks))
            events = scheduler.take_events()
            for index, event in events:
                sampling = SamplingParams(wanted[index])
                if isinstance(event, Reserved) and role == "decode":
                    times[index].append(jobs[index].at_s)  # The first token came with the request.
                    scheduler.handle(Load(index))
                    scheduler.handle(Run(index, sampling, outputs={0: [0]}))
                elif isinstance(event, Reserved):
                    scheduler.handle(Run(index, sampling))
                elif isinstance(event, Token):
                    times[index].append(now)
                    held -= len(times[index]) >= wanted[index]
                else:
                    held -= 1
            busy = bool(chunks or events)
        in_time = sum(
            len(seen) >= count
            and self.limits.met(seen[0] - job.at_s, [b - a for a, b in itertools.pairwise(seen)])
            for job, count, seen in zip(jobs, wanted, times, strict=True)
        )
        return in_time / len(jobs), now
