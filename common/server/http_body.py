"""Reads request bodies and writes long responses, within limits on size and time."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import web

from common.rpc import MESSAGE_LIMIT_BYTES
from common.server.http_errors import HttpError

BODY_TIMEOUT_S = 20  # without a byte
MIN_BYTES_PER_S = 16 << 10  # on average, after the first BODY_TIMEOUT_S
MAX_HELD_BYTES = 256 << 20  # over all the bodies that are being read or parsed
ALWAYS_READ_BYTES = 64 << 10  # so that large bodies cannot crowd out ordinary ones
WRITE_BYTES = 256 << 10
WRITE_TIMEOUT_S = 60


class BodyReader:
    def __init__(self) -> None:
        self._held_bytes = 0

    @contextlib.asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytearray]:
        """Yields the decompressed body, which counts as held until the block ends."""
        body = bytearray()
        try:
            await self._read_into(body, request)
            yield body
        finally:
            self._held_bytes -= len(body)

    async def _read_into(self, body: bytearray, request: web.Request) -> None:
        _check_size(request.content_length or 0)
        loop = asyncio.get_running_loop()
        began_at = loop.time()
        try:
            while not request.content.at_eof():
                due = min(loop.time(), began_at + len(body) / MIN_BYTES_PER_S) + BODY_TIMEOUT_S
                async with asyncio.timeout_at(due):
                    body += (chunk := await request.content.readany())
                self._held_bytes += len(chunk)
                _check_size(len(body))
                if len(body) > ALWAYS_READ_BYTES:
                    if self._held_bytes > MAX_HELD_BYTES:
                        message = "the server is reading too many large bodies; try again in 1 s"
                        raise HttpError(429, "queue_full", message, retry_s=1)
                    await asyncio.sleep(0)  # Decompressing what has already arrived never waits.
        except TimeoutError:
            message = f"the body stopped, or came too slowly, after {len(body):,} bytes"
            raise HttpError(408, "body_timeout", message) from None
        except (web.RequestPayloadError, ConnectionError):
            message = "the body is cut short or wrongly encoded"
            raise HttpError(400, "invalid_body", message) from None


async def send_json(request: web.Request, *pieces: bytes) -> web.StreamResponse:
    """Responds with the pieces, joined. A long response is written a slice at a time."""
    if (size := sum(map(len, pieces))) <= WRITE_BYTES:
        return web.Response(body=b"".join(pieces), content_type="application/json")
    response = web.StreamResponse()
    response.content_type, response.content_length = "application/json", size
    unsent = deque(memoryview(piece) for piece in pieces)
    try:
        await response.prepare(request)
        while unsent:
            data = bytearray()
            while unsent and (room := WRITE_BYTES - len(data)):
                data += (piece := unsent.popleft())[:room]
                if len(piece) > room:
                    unsent.appendleft(piece[room:])
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                await response.write(data)
            await asyncio.sleep(0)
    except (TimeoutError, ConnectionError):  # The client has stopped reading, or has gone.
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None
    return response


def _check_size(size: int) -> None:
    if size > MESSAGE_LIMIT_BYTES:
        message = f"the body is over the limit of {MESSAGE_LIMIT_BYTES:,} bytes"
        raise HttpError(413, "body_too_large", message)
