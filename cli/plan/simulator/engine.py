"""An engine whose steps take simulated time, and compute nothing."""

import itertools
import random
from collections.abc import Callable
from functools import partial

from cli.plan.hardware import Hardware
from cli.plan.simulator.clock import Clock
from common.latency.costs import Work
from common.latency.load import EngineLoad
from engine.messages import Event, JobCommand, Release
from engine.plan import Chunk, step_work
from engine.scheduler.scheduler import Scheduler

MESSAGE_S = 0.0005  # from a request's task to an engine, in this process or another


class SimulatedEngine:
    """Like the real one, it handles commands only between steps, and reports at those times."""

    def __init__(self, hardware: Hardware, clock: Clock, *, seed: int) -> None:
        self.scheduler = Scheduler(hardware.scheduler, step_costs=lambda: hardware.costs)
        self.on_report: list[Callable[[], None]] = []
        self._clock, self._hardware, self._busy = clock, hardware, False
        start = random.Random(seed).randrange(len(hardware.step_ratios))
        self._ratios = itertools.islice(itertools.cycle(hardware.step_ratios), start, None)
        self._listeners: dict[int, Callable[[Event], None]] = {}
        self._ids = itertools.count()
        self._inbox: list[tuple[JobCommand, Work]] = []
        self._unreported = Work()
        self._load: EngineLoad | None = None

    @property
    def reported_load(self) -> EngineLoad:
        self._load = self._load or self.scheduler.load()  # It changes only between steps.
        return self._load

    @property
    def load(self) -> EngineLoad:
        return self.reported_load.plus(self._unreported)

    def open_job(self, listener: Callable[[Event], None]) -> int:
        self._listeners[job_id := next(self._ids)] = listener
        return job_id

    def send(self, command: JobCommand, adds: Work | None = None) -> None:
        adds = adds or Work()
        self._unreported = self._unreported.plus(adds)
        self._clock.after(MESSAGE_S, partial(self._receive, command, adds))

    def release(self, job_id: int) -> None:
        if self._listeners.pop(job_id, None):
            self.send(Release(job_id))

    def _receive(self, command: JobCommand, adds: Work) -> None:
        self._inbox.append((command, adds))
        if not self._busy:
            self._busy = True
            self._clock.after(0, partial(self._iterate, []))

    def _iterate(self, finished: list[Chunk]) -> None:
        scheduler = self.scheduler
        scheduler.complete(finished, [0] * len(finished))
        for command, adds in self._inbox:
            scheduler.handle(command)
            self._unreported = self._unreported.minus(adds)
        self._inbox.clear()
        chunks = scheduler.plan()
        self._busy, self._load = bool(chunks), None
        if chunks:
            self._clock.after(self._duration_s(chunks), partial(self._iterate, chunks))
        for report in self.on_report:
            report()
        for job_id, event in scheduler.take_events():
            if listener := self._listeners.get(job_id):
                listener(event)

    def _duration_s(self, chunks: list[Chunk]) -> float:
        predicted_s = self._hardware.costs.step_s(step_work(chunks))
        count = max(1, round(predicted_s / self._hardware.ratio_span_s))
        return predicted_s * sum(itertools.islice(self._ratios, count)) / count
