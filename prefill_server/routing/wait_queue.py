"""The queue in which requests wait for free KV blocks on a decode node."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator


class WaitQueue:
    """Only the request at the head may ask for a lease.

    So small requests cannot starve a large one, and a preempted request goes before newer ones.
    """

    def __init__(self) -> None:
        self._places: list[tuple[float, int, asyncio.Event]] = []
        self._room_freed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._places)

    def note_room(self) -> None:
        self._room_freed.set()

    async def wait_for_room(self, max_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max_s):
                await self._room_freed.wait()
        self._room_freed.clear()

    @contextlib.asynccontextmanager
    async def join(self, effective_arrival: float) -> AsyncIterator[asyncio.Event]:
        """Yields an event that is set while the request is at the head."""
        first = asyncio.Event()
        place = (effective_arrival, id(first), first)
        bisect.insort(self._places, place)
        self._mark_first()
        try:
            yield first
        finally:
            del self._places[bisect.bisect_left(self._places, place)]
            self._mark_first()

    def _mark_first(self) -> None:
        for index, (_, _, first) in enumerate(self._places[:2]):
            first.clear() if index else first.set()
