"""Gathers the tokens bound for one prefill server, so that a step costs it one message."""

import asyncio

from common.errors import RequestFailure
from kvrelay.v1.decode_pb2 import FollowResponse
from kvrelay.v1.errors_pb2 import ERROR_REASON_DRAINING


class Feed:
    def __init__(self) -> None:
        self._next = FollowResponse()
        self._filled = asyncio.Event()
        self._ended = False

    def add(self, tag: int, token: int) -> None:
        self._next.tags.append(tag)
        self._next.token_ids.append(token)
        self._filled.set()

    def end(self) -> None:
        self._ended = True
        self._filled.set()

    async def take(self) -> FollowResponse:
        await self._filled.wait()
        if self._ended:
            raise RequestFailure(ERROR_REASON_DRAINING, "the node is shutting down")
        self._filled.clear()
        taken, self._next = self._next, FollowResponse()
        return taken
