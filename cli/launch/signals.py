"""Stop signals for a server process, and background threads that never delay its exit."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class StopSignals:
    """SIGTERM asks for a drain. SIGINT, at any time, asks to stop now."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.drain: asyncio.Future[None] = loop.create_future()
        self.now: asyncio.Future[None] = loop.create_future()
        loop.add_signal_handler(signal.SIGTERM, self.ask_to_drain)
        loop.add_signal_handler(signal.SIGINT, self._set, self.drain, self.now)

    def ask_to_drain(self) -> None:
        self._set(self.drain)

    @staticmethod
    def _set(*futures: asyncio.Future[None]) -> None:
        for future in futures:
            if not future.done():
                future.set_result(None)


def on_sigquit(handler: Callable[[], object]) -> None:
    """Runs `handler` on a thread, so it works even if the event loop is stuck in Python code."""
    signal.signal(signal.SIGQUIT, lambda *_: in_thread(handler))


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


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


def exit_with_parent() -> None:
    """Exits at EOF on stdin. The parent holds that pipe open, so EOF means the parent is gone."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
