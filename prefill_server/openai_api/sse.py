"""Server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from aiohttp import web
from pydantic_core import to_json

from common.server.http_errors import HttpError

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the tokens back
}
ERROR_WRITE_TIMEOUT_S = 1.0  # for writing the error event that ends a failed stream


def encode(events: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(event) for event in events)


class SseStream:
    """Sends the headers with the first event, so that an earlier failure gets its HTTP status."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=HEADERS)
        self._request, self._write_lock = request, asyncio.Lock()

    @contextlib.asynccontextmanager
    async def until_done(self) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            if not self.response.prepared:
                raise
            try:
                async with asyncio.timeout(ERROR_WRITE_TIMEOUT_S):
                    await self.write(encode([HttpError.of(error).body()]))
            except TimeoutError:  # The client has stopped reading.
                if transport := self._request.transport:
                    transport.abort()
                return
        await self.write(b"data: [DONE]\n\n")

    async def write(self, data: bytes) -> None:
        if not data:
            return
        try:
            async with self._write_lock:
                await self.response.prepare(self._request)
                await self.response.write(data)
        except ConnectionError:
            raise asyncio.CancelledError from None
