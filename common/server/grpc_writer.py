"""Writes a gRPC stream's messages without waking its task when each write completes."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

Write = Callable[[Any], Coroutine[Any, Any, None]]


class WriteBehind:
    """`write` starts a write and returns. The next call ends it, so one at most is in flight.

    That halves the wake-ups of a stream's task. A write's error is raised by the next call, or
    when the `async with` block ends.
    """

    __slots__ = ("_awaited", "_write", "_writing")

    def __init__(self, write: Write) -> None:
        self._write = write
        self._writing: Coroutine[Any, Any, None] | None = None
        self._awaited: asyncio.Future[Any] | None = None  # what `_writing` waits for

    async def write(self, message: Any) -> None:
        if self._awaited and self._awaited.done():
            self._advance()
        if self._awaited:
            await self.flush()
        self._writing = self._write(message)
        self._advance()

    async def flush(self) -> None:
        while self._awaited:
            await asyncio.wait([self._awaited])
            self._advance()

    async def __aenter__(self) -> "WriteBehind":
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            if not error_type:
                await self.flush()
            elif self._awaited and error_type is not asyncio.CancelledError:
                # The first write carries the headers, without which no status can follow.
                await asyncio.wait([self._awaited], timeout=1)
        finally:
            if self._awaited:
                self._awaited.cancel()
                with contextlib.suppress(Exception, asyncio.CancelledError):
                    self._advance()

    def _advance(self) -> None:
        """Runs the write's coroutine up to its next wait, as a task would."""
        assert self._writing
        self._awaited = None
        try:
            self._awaited = self._writing.send(None)
        except StopIteration:
            self._writing = None
