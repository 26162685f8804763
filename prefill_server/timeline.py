"""How long a request spends in each stage."""

import logging
from collections.abc import Callable
from typing import NamedTuple

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    name: str
    start_s: float  # since the request arrived
    duration_s: float


class Timeline:
    """Stages follow one another without gaps: entering one ends the one before."""

    def __init__(self, request_id: str, clock: Callable[[], float]) -> None:
        self.stages: list[Stage] = []
        self.current = "tokenize"
        self.arrived_at = self._entered_at = clock()
        self._request_id, self._clock = request_id, clock

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self.arrived_at

    @property
    def in_stage_s(self) -> float:
        return self._clock() - self._entered_at

    def totals_s(self) -> dict[str, float]:
        """The time in each stage that has ended, summed over its repeats."""
        totals: dict[str, float] = {}
        for stage in self.stages:
            totals[stage.name] = totals.get(stage.name, 0) + stage.duration_s
        return totals

    def enter(self, name: str) -> None:
        if name == self.current:
            return
        now = self._clock()
        stage = Stage(self.current, self._entered_at - self.arrived_at, now - self._entered_at)
        log.debug(
            "request %s: %s took %.1f ms", self._request_id, stage.name, 1e3 * stage.duration_s
        )
        self.stages.append(stage)
        self.current, self._entered_at = name, now

    def resume_queue(self) -> None:
        """Counts a refused allocation as queueing, so that a long wait stays one stage."""
        if self.current == "allocate":
            self.current = "queue"
            if self.stages[-1].name == "queue":
                self._entered_at -= self.stages.pop().duration_s
