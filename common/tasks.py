"""Fire-and-forget asyncio tasks."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks(set[asyncio.Future[Any]]):
    """Holds each task until it is done, since the event loop keeps only weak references."""

    def spawn(self, work: Awaitable[T]) -> asyncio.Future[T]:
        self.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self.discard)
        return task

    async def shielded(self, work: Awaitable[T]) -> T:
        """Waits for the work, which goes on if the caller is cancelled."""
        task = self.spawn(work)
        task.add_done_callback(
            lambda _: task.cancelled() or task.exception()
        )  # so it is not logged
        return await asyncio.shield(task)
