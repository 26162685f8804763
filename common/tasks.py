"""Fire-and-forget asyncio tasks."""

import asyncio
from collections.abc import Awaitable
from typing import Any


class Tasks(set[asyncio.Future[Any]]):
    """Holds each task until it is done, since the event loop keeps only weak references."""

    def spawn(self, work: Awaitable[object]) -> None:
        self.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self.discard)
