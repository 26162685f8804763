"""Batches the tokens of all requests from one prefill server, so that a step is one message."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.messages import BeamStep, Token
from kvrelay.v1.decode_pb2 import FollowResponse
from serving import proto_convert

FULL_BYTES = 4 << 20  # A message of this size takes no more tokens.
MAX_UNREAD_BYTES = 64 << 20
# What each stream may add to a feed that is over that limit. So a stream of raw logits is preempted
# at once, and its plain neighbours only if the prefill server stays behind.
MAX_OVERFLOW_BYTES = 64 << 10


@dataclass
class Batch:
    message: FollowResponse = field(default_factory=FollowResponse)
    size_bytes: int = 0
    on_delivered: list[Callable[[], None]] = field(default_factory=list)


class TokenFeedWriter:
    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self._unread_bytes = 0
        self._on_delivered: list[Callable[[], None]] = []  # of the batch that was taken last
        self._filled = asyncio.Event()

    @property
    def backed_up(self) -> bool:
        return len(self._batches) > 1

    @property
    def over_limit(self) -> bool:
        return self._unread_bytes > MAX_UNREAD_BYTES

    def add(self, tag: int, event: Token | BeamStep, size_bytes: int) -> None:
        if not self._batches or self._batches[-1].size_bytes > FULL_BYTES:
            self._batches.append(Batch())
        batch = self._batches[-1]
        proto_convert.write_tokens(tag, event, batch.message)
        batch.size_bytes += size_bytes
        self._unread_bytes += size_bytes
        self._filled.set()

    def when_delivered(self, callback: Callable[[], None]) -> None:
        """Calls back once the prefill server has delivered the token that was just added."""
        self._batches[-1].on_delivered.append(callback)

    async def take(self) -> FollowResponse:
        """The prefill server asks for a message only when it has delivered the one before."""
        while self._on_delivered:
            self._on_delivered.pop()()
        await self._filled.wait()
        batch = self._batches.popleft()
        if not self._batches:
            self._filled.clear()
        self._unread_bytes -= batch.size_bytes
        self._on_delivered = batch.on_delivered
        return batch.message
