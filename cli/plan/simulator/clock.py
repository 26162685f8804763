"""The simulated clock."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now, self.stopped = 0.0, False
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()

    def time(self) -> float:
        return self.now

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (self.now + delay_s, next(self._numbers), action))

    def run(self) -> None:
        """Returns when nothing is left to do, or `stopped` has been set."""
        while self._timers and not self.stopped:
            self.now, _, action = heapq.heappop(self._timers)
            action()
