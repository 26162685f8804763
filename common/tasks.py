"""Fire-and-forget asyncio tasks, and threads that never delay an exit."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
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
        # Retrieve the exception, so that asyncio does not log it.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return await asyncio.shield(task)


async def uninterrupted(work: Awaitable[T]) -> T:
    """If the caller is cancelled, it still waits for the work to end, and so keeps its locks."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, this never keeps the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
