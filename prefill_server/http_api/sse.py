"""Server-sent events."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from common.server.http_errors import HttpError
from kvrelay.v1.inference_pb2 import GenerateResponse

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the tokens back
}
ERROR_WRITE_TIMEOUT_S = 1.0  # for writing the error event that ends a failed stream


def encode(events: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(event) for event in events)


def encode_named(name: str, /, **fields: Any) -> bytes:
    """An event whose name is also its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), to_json({"type": name} | fields))


class SseStream:
    """Sends the headers with the first event, so that an earlier failure gets its HTTP status."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=HEADERS)
        self._request, self._opening, self._is_open = request, asyncio.Lock(), False

    @contextlib.asynccontextmanager
    async def ending_errors_with(self, events: Callable[[HttpError], bytes]) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            if not self.response.prepared:
                raise
            try:
                async with asyncio.timeout(ERROR_WRITE_TIMEOUT_S):
                    await self.write(events(HttpError.of(error)))
            except TimeoutError:  # The client has stopped reading.
                if transport := self._request.transport:
                    transport.abort()

    async def write(self, data: bytes) -> None:
        if not data:
            return
        try:
            if not self._is_open:
                async with self._opening:
                    await self.response.prepare(self._request)
                self._is_open = True
            await self.response.write(data)
        except ConnectionError:
            raise asyncio.CancelledError from None


class TextEvents:
    """Writes the events of tokens that bring only text, which differ in nothing but that text.

    So it serializes one such event, and then fills in each token's text.
    """

    def __init__(self, stream: SseStream, encode: Callable[[GenerateResponse], bytes]) -> None:
        self._stream, self._encode = stream, encode
        self._frames: dict[tuple[int, str], list[bytes]] = {}  # by choice and field

    def write(self, index: int, texts: list[tuple[str, str]]) -> Awaitable[None]:
        events = []
        for reasoning, text in texts:
            if reasoning and text:
                events.append(self._event(index, reasoning=reasoning, text=text))
                continue
            key = index, "reasoning" if reasoning else "text"
            frame = self._frames.get(key) or self._new_frame(*key)
            events.append(to_json(reasoning or text).join(frame))
        return self._stream.write(b"".join(events))

    def _new_frame(self, index: int, field: str) -> list[bytes]:
        placeholder = secrets.token_hex(16)
        frame = self._frames[index, field] = self._event(index, **{field: placeholder}).split(
            to_json(placeholder)
        )
        return frame

    def _event(self, index: int, **fields: Any) -> bytes:
        return self._encode(GenerateResponse(index=index, token_ids=[0], **fields))
