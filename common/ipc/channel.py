"""Calls in both directions over one socket. Messages arrive in the order of sending."""

import asyncio
import contextlib
import inspect
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from common.ipc.codec import Codec
from common.tasks import Tasks

log = logging.getLogger(__name__)

READ_BYTES = 64 << 10
# A peer counts as gone if it is this far behind, and has read nothing for this long.
MAX_UNSENT_BYTES, MAX_UNREAD_S = 1 << 30, 60.0
NOTIFY, CALL, HOLD, RELEASE, RESULT, ERROR = range(6)

Handlers = Mapping[str, Callable[..., Any]]


class Channel:
    """Use it on the event loop. A handler may be a function or a coroutine function.

    A call raises its handler's error if the codec knows that type. For any other error, and once
    the peer is gone, it raises what `failure` makes of a message.
    """

    def __init__(
        self,
        connection: socket.socket,
        *,
        peer: str,
        codec: Codec,
        failure: Callable[[str], Exception],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._socket, self._codec, self._failure = connection, codec, failure
        self.peer, self._handlers = peer, dict[str, Callable[..., Any]]()
        self._incoming, self._unsent = codec.stream(), bytearray()
        self._written_at = self._loop.time()
        self._ids, self._tasks = itertools.count(), Tasks()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._holds: dict[int, asyncio.Task[None]] = {}  # the peer's, by their id
        connection.setblocking(False)
        self._loop.add_reader(connection, self._read)

    def serve(self, handlers: Handlers) -> None:
        """Adds handlers. Call it before the peer has a reason to use them."""
        self._handlers |= handlers

    def notify(self, name: str, /, *arguments: Any, **named: Any) -> None:
        """A call without a reply. It is dropped if the peer is gone, or does not serve it yet."""
        self._send([NOTIFY, 0, name, list(arguments), named])

    async def call(self, name: str, /, *arguments: Any, **named: Any) -> Any:
        """A caller that is cancelled stops waiting, but the handler runs to its end."""
        return await self._ask(CALL, next(self._ids), name, list(arguments), named)

    @contextlib.asynccontextmanager
    async def hold(self, name: str, /, *arguments: Any) -> AsyncIterator[Any]:
        """Enters the async context manager that the handler returns, for as long as this one."""
        hold_id = next(self._ids)
        try:
            yield await self._ask(HOLD, hold_id, name, list(arguments), {})
        finally:
            with contextlib.suppress(Exception):  # A peer that is gone holds nothing.
                await self._ask(RELEASE, next(self._ids), "", [hold_id], {})

    async def _ask(self, kind: int, call_id: int, *rest: Any) -> Any:
        if self.closed.done():
            raise self._failure(f"{self.peer} is gone")
        self._send([kind, call_id, *rest])
        self._replies[call_id] = self._loop.create_future()
        try:
            if self.closed.done():
                raise self._failure(f"{self.peer} is gone")
            return await self._replies[call_id]
        finally:
            del self._replies[call_id]

    def _send(self, message: list[Any]) -> None:
        if len(self._unsent) > MAX_UNSENT_BYTES and (
            self._loop.time() - self._written_at > MAX_UNREAD_S
        ):
            self._close()
        if self.closed.done():
            return
        is_waiting = bool(self._unsent)
        self._unsent += self._codec.pack(message)
        if not is_waiting and not self._write():
            self._loop.add_writer(self._socket, self._resume_writing)

    def _write(self) -> bool:
        """Returns whether nothing is left to write."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # Reading finds that the peer is gone, after its last messages.
            self._unsent.clear()
        if self._unsent:
            self._written_at = self._loop.time()
        return not self._unsent

    def _resume_writing(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        """Takes all that has come, so that a busy process does not fall ever further behind."""
        while not self.closed.done():
            try:
                data = self._socket.recv(READ_BYTES)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                return self._close()
            self._incoming.feed(data)
            for message in self._incoming:
                self._dispatch(*message)
            if len(data) < READ_BYTES:
                return

    def _dispatch(self, kind: int, call_id: int, *body: Any) -> None:
        if kind in (RESULT, ERROR):
            if (reply := self._replies.get(call_id)) and not reply.done():
                if kind == RESULT:
                    reply.set_result(body[0])
                else:
                    is_text = isinstance(body[0], str)
                    reply.set_exception(self._failure(body[0]) if is_text else body[0])
            return
        name, arguments, named = body
        reply_to = None if kind == NOTIFY else call_id
        if kind == NOTIFY and name not in self._handlers:
            return
        try:
            result = (self._release if kind == RELEASE else self._handlers[name])(
                *arguments, **named
            )
            if kind == HOLD:
                self._holds[call_id] = asyncio.create_task(self._keep(call_id, result))
            elif inspect.isawaitable(result):
                self._tasks.spawn(self._finish(reply_to, result))
            elif reply_to is not None:
                self._send([RESULT, reply_to, result])
        except Exception as error:
            self._send_error(reply_to, error)

    async def _finish(self, call_id: int | None, work: Any) -> None:
        try:
            result = await work
            if call_id is not None:
                self._send([RESULT, call_id, result])
        except Exception as error:
            self._send_error(call_id, error)

    async def _keep(self, hold_id: int, context: Any) -> None:
        try:
            async with context as value:
                self._send([RESULT, hold_id, value])
                await asyncio.Future()
        except Exception as error:
            self._send_error(hold_id, error)

    async def _release(self, hold_id: int) -> None:
        if task := self._holds.pop(hold_id, None):
            task.cancel()
            await asyncio.wait([task])

    def _send_error(self, call_id: int | None, error: Exception) -> None:
        if call_id is None or not self._codec.knows(error):
            log.error("a call from %s failed", self.peer, exc_info=error)
        if call_id is not None:
            is_known = self._codec.knows(error)
            self._send(
                [ERROR, call_id, error if is_known else "internal error: see the server's log"]
            )

    def _close(self) -> None:
        if self.closed.done():
            return
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._unsent.clear()
        self.closed.set_result(None)
        for task in self._holds.values():
            task.cancel()
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(self._failure(f"{self.peer} is gone"))
