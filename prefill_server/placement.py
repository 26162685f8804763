"""One placement of a request: what it holds here and on a decode node, and how it lets go."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from common.errors import RequestFailure
from engine.loop import Engine
from engine.messages import Destination, Event, Evicted, Failed, Park, Reserve, Reserved, Run, Token
from kv_transfer.interface import TransferError
from kv_transfer.push import Push
from kvrelay.v1 import errors_pb2 as errors
from load_balancer.node import Node
from prefill_server.connections import Connection
from prefill_server.faults import NodeFault
from prefill_server.line import Line
from prefill_server.request import Request
from prefill_server.stage_stream import Leased, Loaded, Reply, StageStream, Stalled

T = TypeVar("T")

OVERDUE_AFTER_S = 0.25  # for a lease, which a node gives between two of its steps


class Displaced(Exception):
    """The request lost its blocks: to older requests, or because its client is not reading."""


@dataclass(frozen=True)
class Flushed:
    pass


@dataclass
class Site:
    """What all of a server's placements share."""

    engine: Engine
    block_size: int
    fingerprint: Mapping[str, str]
    checksum: Callable[[list[int]], Awaitable[int]] | None = None
    deliveries: int = 0  # of tokens to requests, which show that the server is serving
    sent_bytes: Counter[str] = field(default_factory=Counter)
    line: Line = field(default_factory=Line)
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def spawn(self, work: Any) -> None:
        """Runs what must finish even if its request is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def settle(self, timeout_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)


class Placement:
    """The engine and the node report to one inbox, so any wait also hears of any failure."""

    def __init__(self, site: Site, request: Request) -> None:
        self.node: Node | None = None
        self._site, self._request = site, request
        self._inbox: asyncio.Queue[Event | Reply | Flushed] = asyncio.Queue()
        self._post: Callable[[Event | Reply | Flushed], None] = self._inbox.put_nowait
        self._sequence_id = site.engine.open(self._post)
        self.cached_tokens = self._counted_bytes = 0
        self.starting = False  # GENERATE has gone, and no token has come of it
        self._blocks: list[int] = []
        self._checksum: int | None = None
        self._closed = False
        self._stream: StageStream | None = None
        self._destination: Destination | None = None

    async def reserve(self) -> None:
        request = self._request
        arrived_at, urgent = (
            request.timeline.arrived_at,
            bool(request.choice.output or request.probe),
        )
        self._site.engine.send(
            Reserve(self._sequence_id, request.tokens, request.salt, arrived_at, urgent)
        )
        reserved = await self._expect(Reserved)
        self._blocks = reserved.blocks
        self.cached_tokens = reserved.cached_blocks * self._site.block_size

    async def allocate(
        self, node: Node, connection: Connection, can_leave: Callable[[], bool]
    ) -> None:
        """A node that stalls is left only if `can_leave`. Waiting is better than failing."""

        def hear(reply: Reply) -> None:
            if not isinstance(reply, Stalled):
                self._post(reply)
            elif can_leave():
                why = "its engine makes no progress"
                self._post(NodeFault(errors.ERROR_REASON_NODE_STALLED, why))

        self._stream = StageStream(connection, hear, lambda: self._site.engine.steps)
        self._stream.allocate(self._request, self._site.fingerprint)
        self.node = node
        node.own_requests += 1
        lease = await self._await_lease(node)
        self._destination = Destination(
            Push(connection.link, lease.region),
            lease.pool_blocks,
            lease.cached_blocks,
            lease.blocks,
        )

    async def prefill(self) -> None:
        """Computes the next token, pushing each layer to the node if there is one."""
        request, choice, destination = self._request, self._request.choice, self._destination
        if request.cached_tokens is None:
            request.cached_tokens = self.cached_tokens
        request.route.decode_node = str(self.node.address) if self.node else ""
        request.route.transport = destination.push.transport if destination else ""
        run = Run(
            *(self._sequence_id, request.sampling, len(choice.output), choice.index),
            destination=destination,
            probe=request.probe,
        )
        self._site.engine.send(run)
        await self.receive_tokens()

    async def flush(self) -> None:
        self._site.spawn(self._report_flush())
        await self._expect(Flushed)
        self._count_bytes()
        if self._site.checksum and self._destination:
            sent = self._blocks[self._destination.cached_blocks :]
            self._checksum = await self._site.checksum(sent)
        self._site.engine.release(self._sequence_id)  # The blocks stay as prefix cache.

    async def load_cache(self) -> None:
        assert self._stream
        self._stream.load_cache(self._checksum)
        await self._expect(Loaded)

    def generate(self) -> None:
        assert self._stream
        self._stream.generate(self._request)
        self.starting = self._inbox.empty()  # or the node had already failed

    async def receive_tokens(self) -> None:
        """Waits for a token, and takes all that are ready with it."""
        choice = self._request.choice
        while True:
            choice.add((await self._expect(Token)).token_id)
            if self.starting:
                self.starting, self._request.faults.fatal_starts = False, 0
            self._site.deliveries += not self._request.probe
            if self._inbox.empty() or choice.finish_reason:
                return

    def displace(self) -> None:
        """Lets go of everything, from outside. The request learns of it at its next wait."""
        self._post(Evicted())
        self.close()

    def close(self) -> None:
        """The one way out for all that it holds. It never waits, so it cannot be cut short."""
        if self._closed:
            return
        self._closed = True
        if self._destination:
            self._destination.push.stop()
            self._count_bytes()
        else:
            self._site.engine.release(self._sequence_id)
        if self._stream and self.node:
            self.node.own_requests -= 1
            self._site.spawn(self._wind_down(self._stream))

    async def _await_lease(self, node: Node) -> Leased:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OVERDUE_AFTER_S):
                return await self._expect(Leased)
        # Requests that are bound for other nodes must not wait behind this one.
        self._site.engine.send(Park(self._sequence_id))
        node.overdue += 1
        try:
            return await self._expect(Leased)
        finally:
            node.overdue -= 1

    def _count_bytes(self) -> None:
        assert self._destination
        push = self._destination.push
        new_bytes, self._counted_bytes = push.size_bytes - self._counted_bytes, push.size_bytes
        self._request.route.transferred_bytes += new_bytes
        if not self._request.probe:
            self._site.sent_bytes[push.transport] += new_bytes

    async def _report_flush(self) -> bool:
        assert self._destination
        try:
            await self._destination.push.finish()
        except TransferError as error:
            message = f"the KV transfer failed: {error}"
            self._post(NodeFault(errors.ERROR_REASON_TRANSFER_FAILED, message))
            return False
        self._post(Flushed())
        return True

    async def _wind_down(self, stream: StageStream) -> None:
        """Neither pool may reuse a block under a put in flight."""
        landed = not self._destination or await self._report_flush()
        self._site.engine.release(self._sequence_id)
        if landed:
            await stream.release()
        else:
            stream.abandon()  # Bytes may still be on their way, so the node must fence them.
        if self._destination:
            self._site.line.note_room()

    async def _expect(self, kind: type[T]) -> T:
        mail = await self._inbox.get()
        if isinstance(mail, kind):
            return mail
        if isinstance(mail, Exception):
            raise mail
        if isinstance(mail, Evicted):
            raise Displaced
        if isinstance(mail, Failed):
            raise RequestFailure(errors.ERROR_REASON_INTERNAL, f"the engine failed: {mail.cause}")
        message = f"it sent {type(mail).__name__} where {kind.__name__} was due"
        raise NodeFault(errors.ERROR_REASON_NODE_FAILED, message)
