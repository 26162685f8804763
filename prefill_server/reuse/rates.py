"""How fast each source of KV has lately been."""

import asyncio
import contextlib
from collections.abc import Iterator

MIN_SAMPLE_BYTES = 4 << 20  # A smaller load's time is mostly latency.
FORGET_AFTER_S = 30.0  # A source that is passed over for being slow is then tried again.
NEW_SAMPLE_WEIGHT = 0.3


class LoadRates:
    def __init__(self) -> None:
        self.pending_bytes = 0  # of all the loads that are running
        self._clock = asyncio.get_running_loop().time
        self._samples: dict[str, tuple[float, float]] = {}  # (seconds a byte, when), by name

    @contextlib.contextmanager
    def timing(self, source: str, size_bytes: int) -> Iterator[None]:
        """A load that fails counts too, for the time that it cost."""
        began_at = self._clock()
        self.pending_bytes += size_bytes
        try:
            yield
        finally:
            self.pending_bytes -= size_bytes
        if size_bytes >= MIN_SAMPLE_BYTES:
            old = self.seconds(source, size_bytes)  # From 0, so one slow load bars no source.
            mean_s = old + NEW_SAMPLE_WEIGHT * (self._clock() - began_at - old)
            self._samples[source] = (mean_s / size_bytes, self._clock())

    def seconds(self, source: str, size_bytes: int) -> float:
        """0 for a source that has not been timed lately."""
        per_byte_s, timed_at = self._samples.get(source, (0.0, 0.0))
        return per_byte_s * size_bytes if self._clock() - timed_at < FORGET_AFTER_S else 0.0
