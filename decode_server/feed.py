"""Gathers the tokens bound for one prefill server, so that a step costs it one message."""

import asyncio

from kvrelay.v1.decode_pb2 import FollowResponse


class Feed:
    def __init__(self) -> None:
        self._next = FollowResponse()
        self._filled = asyncio.Event()

    def add(self, tag: int, token: int) -> None:
        self._next.tags.append(tag)
        self._next.token_ids.append(token)
        self._filled.set()

    async def take(self) -> FollowResponse:
        await self._filled.wait()
        self._filled.clear()
        taken, self._next = self._next, FollowResponse()
        return taken
