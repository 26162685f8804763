"""The ids of a server's requests, over all its API workers. They are unique, and limited."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from common.errors import RequestFailure
from kvrelay.v1 import errors_pb2 as errors

MAX_ID_CHARACTERS = 256

# Fails the request with an id, in the process that has it. False if that has none.
EndRequest = Callable[[str, RequestFailure], Awaitable[bool]]


class RequestIds(Protocol):
    @property
    def room(self) -> int: ...

    def hold(
        self, request_id: str, end: EndRequest, retry_hint_s: float
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Raises `RequestFailure` if the id is in use, or the server is full."""

    async def end(self, request_id: str, failure: RequestFailure) -> bool:
        """False if no request has that id."""


class RequestIdTable:
    def __init__(self, max_requests: int) -> None:
        self._max_requests, self._holders = max_requests, dict[str, EndRequest]()

    @property
    def room(self) -> int:
        return self._max_requests - len(self._holders)

    @contextlib.asynccontextmanager
    async def hold(
        self, request_id: str, end: EndRequest, retry_hint_s: float
    ) -> AsyncIterator[None]:
        if request_id in self._holders:
            message = f"request_id {request_id[:MAX_ID_CHARACTERS]!r} is still in use"
            raise RequestFailure(errors.ERROR_REASON_REQUEST_ID_IN_USE, message)
        if self.room <= 0:
            message = (
                f"the server holds its limit of {self._max_requests} requests; "
                f"try again in {retry_hint_s:.1f} s"
            )
            raise RequestFailure(
                errors.ERROR_REASON_QUEUE_FULL, message, retry_after_s=retry_hint_s
            )
        self._holders[request_id] = end
        try:
            yield
        finally:
            del self._holders[request_id]

    async def end(self, request_id: str, failure: RequestFailure) -> bool:
        return request_id in self._holders and await self._holders[request_id](request_id, failure)
