"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Awaitable


class Tasks(set[asyncio.Future[None]]):
    """Holds each until it is done, since the event loop keeps only weak references."""

    def spawn(self, work: Awaitable[None]) -> None:
        self.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self.discard)
