"""Calls between rank 0 and one follower, as lines of JSON."""

import asyncio
import contextlib
import itertools
import json
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from common.tasks import Tasks
from kv_transfer.interface import TransferError, TransportUnavailable

MAX_LINE_BYTES = 64 << 20

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]


class RpcChannel:
    """Either end calls the other's handlers. A call raises only `TransferError`."""

    def __init__(self, connection: socket.socket, handlers: Handlers) -> None:
        self._handlers, self._call_ids = handlers, itertools.count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._tasks = Tasks()
        self._streams = asyncio.ensure_future(
            asyncio.open_connection(sock=connection, limit=MAX_LINE_BYTES)
        )
        self.closed = asyncio.create_task(self._listen())

    async def call(self, name: str, **arguments: Any) -> Any:
        reply = self._replies[call_id := next(self._call_ids)] = asyncio.Future()
        try:
            await self._send({"call": name, "id": call_id, "arguments": arguments})
            either: list[asyncio.Future[Any]] = [reply, self.closed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._replies[call_id]
        outcome = reply.result() if reply.done() else {"error": "a rank is gone"}
        if "error" in outcome:
            kind = TransportUnavailable if outcome.get("unavailable") else TransferError
            raise kind(outcome["error"])
        return outcome["result"]

    def notify(self, name: str, **arguments: Any) -> None:
        """A call whose reply is ignored."""
        self._tasks.spawn(self._send({"call": name, "id": -1, "arguments": arguments}))

    async def _send(self, message: dict[str, Any]) -> None:
        if not (writer := (await asyncio.shield(self._streams))[1]).is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    async def _listen(self) -> None:
        reader, writer = await self._streams
        with contextlib.suppress(OSError):
            while (line := await reader.readline()).endswith(b"\n"):
                if "call" in (message := json.loads(line)):
                    self._tasks.spawn(self._serve(message))
                elif reply := self._replies.get(message["id"]):
                    reply.set_result(message)
        writer.close()

    async def _serve(self, message: dict[str, Any]) -> None:
        try:
            outcome = {"result": await self._handlers[message["call"]](**message["arguments"])}
        except Exception as error:
            outcome = {"error": str(error) or type(error).__name__}
            outcome["unavailable"] = isinstance(error, TransportUnavailable)
        await self._send({"id": message["id"], **outcome})
