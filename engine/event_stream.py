"""Fans the engine's step and cache events out to subscribers, none of which can slow it down."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

BACKLOG = 4096


class EventStream(Generic[T]):
    """Publishing never waits. A subscriber that falls behind loses its oldest entries."""

    def __init__(self) -> None:
        self.count = 0
        self._readers: dict[asyncio.Event, deque[tuple[int, T]]] = {}

    def publish(self, entry: T) -> None:
        self.count += 1
        for filled, backlog in self._readers.items():
            backlog.append((self.count, entry))
            filled.set()

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[AsyncIterator[tuple[int, T]]]:
        """Yields entries with their sequence numbers. A skipped number is a lost entry."""
        filled, backlog = asyncio.Event(), deque[tuple[int, T]](maxlen=BACKLOG)

        async def entries() -> AsyncIterator[tuple[int, T]]:
            while await filled.wait():
                filled.clear()
                while backlog:
                    yield backlog.popleft()

        self._readers[filled] = backlog
        try:
            yield entries()
        finally:
            del self._readers[filled]
