"""One request's puts over one link."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from kv_transfer.interface import Link, PutBatch, Range, RangeArray, Region


class LinkPush:
    """Thread-safe: the engine thread calls `put`, and the request may call `stop` at any time."""

    def __init__(self, link: Link, region: Region) -> None:
        self.size_bytes = 0
        self.in_flight_s = 0.0  # excludes time spent waiting for the next layer's KV
        self._completed_at = 0.0
        self._link, self._region = link, region
        self._lock = threading.Lock()
        self._stopped = False
        self._last: Future[None] | None = None

    def put(self, ranges: RangeArray | list[Range], written: Callable[[], bool]) -> None:
        rows = np.ascontiguousarray(ranges, np.int64).reshape(-1, 3)
        size_bytes = int(rows[:, 2].sum())
        with self._lock:
            if self._stopped:
                return
            self.size_bytes += size_bytes
            self._last = Future()
            self._last.set_running_or_notify_cancel()  # so a cancelled waiter cannot cancel it
            self._last.add_done_callback(partial(self._on_complete, time.monotonic()))
            self._link.send(
                PutBatch(
                    self._region, rows, size_bytes=size_bytes, written=written, delivered=self._last
                )
            )

    def stop(self) -> None:
        """Ignores every later put."""
        with self._lock:
            self._stopped = True

    async def finish(self) -> None:
        """Stops, and waits until no put is in flight. Raises if any was lost."""
        self.stop()
        if self._last:
            await asyncio.wrap_future(self._last)

    def _on_complete(self, sent_at: float, _: object) -> None:
        began_at, self._completed_at = max(sent_at, self._completed_at), time.monotonic()
        self.in_flight_s += self._completed_at - began_at
