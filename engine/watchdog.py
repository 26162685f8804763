"""Tells a stalled engine from a slow one, by the pace of its own last step."""

LOOK_INTERVAL_S = 0.25
MIN_PATIENCE_S = 3.0
PATIENCE = 4  # times what the last step would explain
FEW_ROWS = 16  # take little longer than one


class StepWatchdog:
    """The engine's thread marks its turns, and another thread looks at them."""

    def __init__(self) -> None:
        self.rows = 0  # of the turn under way
        self._turns, self._began_at = 0, 0.0  # an odd count: one is under way
        self._last_rows, self._last_s = 1, 0.0
        self._turns_seen, self._waited_s = 0, 0.0

    def begin(self, now: float) -> None:
        self._turns, self._began_at = self._turns + 1, now

    def end(self, now: float) -> None:
        self._turns += 1
        if self.rows:
            seen_s = self._waited_s + 2 * LOOK_INTERVAL_S  # less, if the process was paused
            self._last_rows, self._last_s = self.rows, min(now - self._began_at, seen_s)

    def look(self) -> float:
        """How long this turn has run. Looks are counted, so a pause of the process is no stall."""
        same_turn = self._turns % 2 and self._turns == self._turns_seen
        self._waited_s = self._waited_s + LOOK_INTERVAL_S if same_turn else 0.0
        self._turns_seen = self._turns
        return self._waited_s

    @property
    def stalled_s(self) -> float:
        """How long this turn has run, if the last step does not explain that. Otherwise 0."""
        expected_s = self._last_s * max(1, self.rows / max(self._last_rows, FEW_ROWS))
        stalled = self._waited_s >= max(MIN_PATIENCE_S, PATIENCE * expected_s)
        return self._waited_s if stalled and self._turns == self._turns_seen else 0.0
