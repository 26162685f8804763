"""Reads one decode node's tokens, and hands each to its request."""

import asyncio
import contextlib
import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import grpc

from common.latency.load import EngineLoad
from common.latency.wire import parse_load
from engine.messages import BeamStep
from engine.sampling.params import Logprobs
from kvrelay.v1.decode_pb2 import FollowRequest, FollowResponse
from serving import proto_convert

OPEN_TIMEOUT_S = 4.0
# gRPC accepts only one new call in each iteration of the event loop, so yield to it often.
STREAMS_PER_YIELD = 32

Reader = Callable[[int | Logprobs | BeamStep | None], None]  # None: the feed has ended


class TokenFeedReader:
    def __init__(self, stub: Any, on_load: Callable[[EngineLoad], None] | None = None) -> None:
        """With `on_load`, the node's load comes with each message."""
        self._on_load = on_load
        self.id = secrets.randbits(64)
        self._readers: dict[int, Reader] = {}
        self._tags = itertools.count()
        self._confirmed = asyncio.Event()
        self._call = stub.Follow()
        self._task = asyncio.create_task(self._read())

    @property
    def open(self) -> bool:
        return self._confirmed.is_set() and not self._task.done()

    async def opened(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OPEN_TIMEOUT_S):
                await self._confirmed.wait()
        return self.open

    def subscribe(self, reader: Reader) -> int:
        """Returns the tag that the node should put on this reader's tokens."""
        self._readers[tag := next(self._tags)] = reader
        if not self.open:
            reader(None)
        return tag

    def unsubscribe(self, tag: int) -> None:
        del self._readers[tag]

    def close(self) -> None:
        self._call.cancel()

    async def _read(self) -> None:
        """Asks for the next message only after delivering the last.

        So if this server falls behind, tokens are batched on the node, and reach each client
        several to a message.
        """
        try:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                request = FollowRequest(feed_id=self.id, wants_load=bool(self._on_load))
                while True:
                    await self._call.write(request)
                    if (message := await self._call.read()) is grpc.aio.EOF:
                        return
                    self._confirmed.set()
                    await self._deliver(message)
        finally:
            self._confirmed.set()
            for reader in self._readers.values():
                reader(None)

    async def _deliver(self, message: FollowResponse) -> None:
        if self._on_load and (load := parse_load(message.load)):
            self._on_load(load)
        by_tag = defaultdict(list)
        for tag, token in proto_convert.parse_tokens(message):
            by_tag[tag].append(token)
        for count, (tag, tokens) in enumerate(by_tag.items(), 1):
            if reader := self._readers.get(tag):
                for token in tokens:
                    reader(token)
            if count % STREAMS_PER_YIELD == 0:
                await asyncio.sleep(0)
