"""A server process's signals and garbage collection."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from common.tasks import in_thread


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


def ignore_stop_signals() -> None:
    """For a server's other processes, which stop when its own has drained."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)


def on_sigquit(handler: Callable[[], object]) -> None:
    """Runs `handler` on a thread, so it works even if the event loop is stuck in Python code."""
    signal.signal(signal.SIGQUIT, lambda *_: in_thread(handler))


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def exit_with_parent(after_s: float = 0) -> None:
    """Exits at EOF on stdin. The parent holds that pipe open, so EOF means the parent is gone."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        time.sleep(after_s)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def collect_rarely() -> Iterator[None]:
    """For imports and loading, during which garbage collection would cost seconds."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    yield
    gc.freeze()  # Otherwise each full collection walks all of torch, and every stream stutters.
    gc.set_threshold(*thresholds)
