"""Detects that this process was paused: stopped by a signal, or with its event loop blocked."""

import asyncio
import math

CHECK_INTERVAL_S = 0.25
MIN_PAUSE_S = 1.0  # A shorter pause trips no timeout, here or on a peer.


class PauseDetector:
    """A pause makes timeouts fire at both ends of a healthy connection, which is not to blame."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running_at = self._loop.time()
        self._paused_s, self._resumed_at = 0.0, -math.inf  # of the latest pause
        self._check_regularly()

    def explains(self, *, since: float, max_lag_s: float) -> bool:
        """Whether a pause may have caused the failure of something that has run since `since`.

        The effects of a pause outlast it by its own length, up to `max_lag_s`.
        """
        self._check()  # After a pause, the caller may run before the timer does.
        return self._resumed_at + min(self._paused_s, max_lag_s) >= since

    def _check(self) -> None:
        now = self._loop.time()
        if now - self._running_at >= MIN_PAUSE_S:
            self._paused_s, self._resumed_at = now - self._running_at, now
        self._running_at = now

    def _check_regularly(self) -> None:
        self._check()
        self._loop.call_later(CHECK_INTERVAL_S, self._check_regularly)
