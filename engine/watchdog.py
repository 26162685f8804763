"""Tells a stalled engine from a slow one, by comparing the running step with the last."""

CHECK_INTERVAL_S = 0.25
MIN_STALL_S = 3.0
STALL_FACTOR = 4  # times the duration that the last step predicts
MEMORY_BOUND_ROWS = 16  # A step of up to this many rows takes little longer than one of one row.


class StepWatchdog:
    """The engine marks each iteration of its loop, and its client checks on them.

    A stall is measured in checks, not by the clock, so a pause of the whole process is not one.
    """

    def __init__(self) -> None:
        self.rows = 0  # of the running step
        self._marks, self._began_at = 0, 0.0  # The count is odd while an iteration runs.
        self._last_rows, self._last_s, self._is_excused = 1, 0.0, False
        self._marks_seen, self._waited_s = 0, 0.0

    def begin(self, now: float) -> None:
        self._marks, self._began_at, self._is_excused = self._marks + 1, now, False

    def excuse(self) -> None:
        """This iteration is no stall however long it takes, as when it compiles a kernel."""
        self._is_excused = True

    def end(self, now: float) -> None:
        self._marks += 1
        if self.rows and not self._is_excused:
            # The clock gives more than this only if the process was paused during the step.
            counted_s = self._waited_s + 2 * CHECK_INTERVAL_S
            self._last_rows, self._last_s = self.rows, min(now - self._began_at, counted_s)

    def check(self) -> float:
        """Returns how long the current iteration has run. Call it every `CHECK_INTERVAL_S`."""
        same_iteration = self._marks % 2 and self._marks == self._marks_seen
        self._waited_s = self._waited_s + CHECK_INTERVAL_S if same_iteration else 0.0
        self._marks_seen = self._marks
        return self._waited_s

    @property
    def stalled_s(self) -> float:
        """How long the current iteration has run, if that counts as a stall. Otherwise 0."""
        expected_s = self._last_s * max(1, self.rows / max(self._last_rows, MEMORY_BOUND_ROWS))
        stalled = self._waited_s >= max(MIN_STALL_S, STALL_FACTOR * expected_s)
        is_current = self._marks == self._marks_seen and not self._is_excused
        return self._waited_s if stalled and is_current else 0.0
