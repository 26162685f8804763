"""Batches the tokens of all requests from one prefill server, so that a step is one message."""

import asyncio
from collections import deque

from engine.messages import BeamStep, Token
from kvrelay.v1.decode_pb2 import FollowResponse
from serving import proto_convert

FULL_BYTES = 4 << 20  # A message of this size takes no more tokens.


class TokenFeedWriter:
    def __init__(self) -> None:
        self._messages: deque[FollowResponse] = deque()
        self._last_bytes = 0
        self._filled = asyncio.Event()

    @property
    def backed_up(self) -> bool:
        return len(self._messages) > 1

    def add(self, tag: int, event: Token | BeamStep, size_bytes: int) -> None:
        if not self._messages or self._last_bytes > FULL_BYTES:
            self._messages.append(FollowResponse())
            self._last_bytes = 0
        proto_convert.write_tokens(tag, event, self._messages[-1])
        self._last_bytes += size_bytes
        self._filled.set()

    async def take(self) -> FollowResponse:
        await self._filled.wait()
        if len(self._messages) == 1:
            self._filled.clear()
        return self._messages.popleft()
