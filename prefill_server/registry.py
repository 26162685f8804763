"""The requests that a server holds: their ids, their number, and ending one from outside."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass

from common.errors import RequestFailure
from kvrelay.v1 import errors_pb2 as errors
from prefill_server.request import Timeline

log = logging.getLogger(__name__)

WAITING_STAGES = ("tokenize", "queue", "allocate")


@dataclass
class Entry:
    timeline: Timeline
    scope: asyncio.Timeout
    failure: RequestFailure | None = None


class Registry:
    def __init__(self, most_requests: int) -> None:
        self.draining = False
        self._most_requests = most_requests
        self._entries: dict[str, Entry] = {}
        self._empty = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, request_id: str, timeout_s: float) -> AsyncIterator[Entry]:
        """Interrupts its body with a `RequestFailure` at the timeout, or when `end` is called."""
        self._check_room(request_id)
        timeline = Timeline(request_id, asyncio.get_running_loop().time)
        entry = Entry(timeline, asyncio.timeout(None if math.isinf(timeout_s) else timeout_s))
        self._entries[request_id] = entry
        try:
            async with entry.scope:
                yield entry
        except TimeoutError:
            message = f"the request's {timeout_s:.3g} s ran out in the {timeline.current} stage"
            raise entry.failure or RequestFailure(errors.ERROR_REASON_TIMED_OUT, message) from None
        finally:
            log.debug("request %s: ended, at stage %s", request_id, timeline.current)
            del self._entries[request_id]
            if self.draining and not self._entries:
                self._empty.set()

    def end(self, request_id: str, failure: RequestFailure) -> bool:
        entry = self._entries.get(request_id)
        if entry and not entry.scope.expired():
            entry.failure = failure
            entry.scope.reschedule(0)
        return entry is not None

    def counts(self) -> tuple[int, int]:
        """Requests running, and requests waiting."""
        waiting = sum(entry.timeline.current in WAITING_STAGES for entry in self._entries.values())
        return len(self._entries) - waiting, waiting

    async def drain(self, grace_s: float) -> None:
        self.draining = True
        for wait_s in (grace_s, 1.0):
            if self._entries:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await self._empty.wait()
            for request_id in self._entries:
                self.end(request_id, _draining())

    def _check_room(self, request_id: str) -> None:
        if self.draining:
            raise _draining()
        if request_id in self._entries:
            message = f"request_id {request_id!r} is still in use"
            raise RequestFailure(errors.ERROR_REASON_REQUEST_ID_IN_USE, message)
        if len(self._entries) >= self._most_requests:
            message = f"the server holds its limit of {self._most_requests} requests; try again"
            raise RequestFailure(errors.ERROR_REASON_QUEUE_FULL, message)


def _draining() -> RequestFailure:
    return RequestFailure(errors.ERROR_REASON_DRAINING, "the server is draining; try another")
