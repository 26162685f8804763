"""KV over a gRPC stream, for where UCX does not load. It copies, so it is several times slower."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc

from common.addresses import Address
from common.security.access import Dialer
from common.tasks import Tasks
from kv_transfer.interface import (
    CONNECT_TIMEOUT_S,
    STALL_TIMEOUT_S,
    WRITTEN_POLL_S,
    Pool,
    PutBatch,
    Range,
    Region,
    TransferError,
)
from kvrelay.v1 import transfer_pb2 as pb
from kvrelay.v1.transfer_pb2_grpc import TransferServiceStub, add_TransferServiceServicer_to_server

MESSAGE_BYTES = 1 << 20

# Whether a connection's epoch may write these (offset, size) ranges.
MayWrite = Callable[[int, list[tuple[int, int]]], Awaitable[bool]]


Message = pb.PutRequest | pb.PutResponse


class GrpcLink:
    """One end of a `Put` stream. It writes to its pool on the event loop, so a fence holds at once.

    Each message with ranges is answered by one without, before its sender sends the next.
    """

    transport, lanes = "grpc", "tcp"

    def __init__(
        self,
        pool: Pool,
        epoch: int,
        *,
        write: Callable[..., Awaitable[None]],
        on_close: Callable[[], object],
    ) -> None:
        """`write` sends a message that has the fields which it is given."""
        self.epoch, self._pool, self._write, self._on_close = epoch, pool, write, on_close
        self.region: Region | None = Region()
        self._loop, self._writing = asyncio.get_running_loop(), asyncio.Lock()
        self._cause: str | None = None
        self._batches: deque[PutBatch] = deque()
        self._arrived, self._answered, self._closed = (asyncio.Event() for _ in range(3))
        self._pumping = asyncio.create_task(self._pump())

    @property
    def open(self) -> bool:
        return self._cause is None

    def send(self, batch: PutBatch) -> None:
        self._loop.call_soon_threadsafe(self._enqueue, batch)

    def close(self, cause: str) -> None:
        if self._cause is None:
            self._cause = cause
            self._pumping.cancel()
            self._on_close()
            self._closed.set()
            while self._batches:
                self._enqueue(self._batches.popleft())

    async def wait_closed(self) -> None:
        await self._closed.wait()

    async def receive(self, message: Message, may_write: MayWrite | None = None) -> bool:
        """False if the message's bytes may not be written."""
        if not (message.ranges or message.data):
            self._answered.set()
            return True
        data, ranges = memoryview(message.data), [(r.offset, r.size) for r in message.ranges]
        inside = all(offset + size <= self._pool.size_bytes for offset, size in ranges)
        if not inside or sum(size for _, size in ranges) != len(data):
            return False
        allowed = not may_write or await may_write(self.epoch, ranges)
        if not (allowed and self.open):  # It may have been fenced meanwhile.
            return False
        for offset, size in ranges:
            self._pool.write(offset, data[:size])
            data = data[size:]
        async with self._writing:
            await self._write()
        return True

    def _enqueue(self, batch: PutBatch) -> None:
        if self.open:
            self._batches.append(batch)
            self._arrived.set()
        else:
            batch.delivered.set_exception(TransferError(self._cause))

    async def _pump(self) -> None:
        try:
            while await self._arrived.wait():
                self._arrived.clear()
                while self._batches:
                    while not self._batches[0].written():  # noqa: ASYNC110
                        await asyncio.sleep(WRITTEN_POLL_S)
                    for ranges in _cut(self._batches[0].ranges.tolist(), MESSAGE_BYTES):
                        await self._put(ranges)
                    self._batches.popleft().delivered.set_result(None)
        except TimeoutError:
            self.close(f"the gRPC data stream was silent for {STALL_TIMEOUT_S:g} s")
        except Exception as error:
            self.close(_describe(error))

    async def _put(self, ranges: list[Range]) -> None:
        self._answered.clear()
        async with asyncio.timeout(STALL_TIMEOUT_S):
            async with self._writing:
                await self._write(
                    ranges=[pb.PutRange(offset=target, size=size) for _, target, size in ranges],
                    data=b"".join(self._pool.read(source, size) for source, _, size in ranges),
                )
            await self._answered.wait()


def _describe(error: BaseException) -> str:
    cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
    return f"the gRPC data stream failed: {cause}"


def _cut(ranges: list[Range], max_bytes: int) -> Iterator[list[Range]]:
    """Regroups ranges into lists of at most `max_bytes`."""
    group, room = [], max_bytes
    for source, target, size in ranges:
        while size:
            piece = min(size, room)
            group.append((source, target, piece))
            source, target, size, room = source + piece, target + piece, size - piece, room - piece
            if not room:
                yield group
                group, room = [], max_bytes
    if group:
        yield group


class GrpcSender:
    """Each link has a channel of its own, so that tokens never queue behind KV."""

    def __init__(self, pool: Pool, dialer: Dialer) -> None:
        self._pool, self._dialer, self._serving = pool, dialer, Tasks()

    async def connect(self, address: Address) -> GrpcLink:
        channel, stub = self._dialer.open(address, TransferServiceStub)
        call, epoch = stub.Put(), secrets.randbits(64)

        async def write(**fields: Any) -> None:
            await call.write(pb.PutRequest(epoch=epoch, answers=not fields, **fields))

        def end() -> None:
            self._serving.spawn(channel.close())

        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await call.write(pb.PutRequest(epoch=epoch))
                if await call.read() is grpc.aio.EOF:
                    raise TransferError("the node closed the gRPC data stream")
        except BaseException as error:
            end()
            if isinstance(error, TimeoutError):
                message = f"the gRPC data stream was silent for {CONNECT_TIMEOUT_S:g} s"
                raise TransferError(message) from None
            if isinstance(error, grpc.aio.AioRpcError | asyncio.InvalidStateError):
                raise TransferError(_describe(error)) from None
            raise
        link = GrpcLink(self._pool, epoch, write=write, on_close=end)
        self._serving.spawn(self._read(link, call))
        return link

    @staticmethod
    async def _read(link: GrpcLink, call: Any) -> None:
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if not await link.receive(message):
                    link.close("the node sent KV that does not fit the pool")
        except Exception as error:
            link.close(_describe(error))
        finally:
            link.close("the node closed the gRPC data stream")


class GrpcReceiver:
    """Serves `TransferService`."""

    region = Region()

    def __init__(self, pool: Pool, *, port: int, may_write: MayWrite) -> None:
        self.port = port
        self._pool, self._may_write = pool, may_write
        self._links: dict[int, GrpcLink] = {}

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_TransferServiceServicer_to_server(self, server)
        return ["kvrelay.v1.TransferService"]

    def is_open(self, epoch: int) -> bool:
        return self.link(epoch) is not None

    def link(self, epoch: int) -> GrpcLink | None:
        link = self._links.get(epoch)
        return link if link and link.open else None

    async def fence(self, epoch: int) -> None:
        if link := self.link(epoch):
            link.close("it was fenced")

    async def Put(self, requests: AsyncIterator[pb.PutRequest], context: Any) -> None:
        link: GrpcLink | None = None

        async def write(**fields: Any) -> None:
            await context.write(pb.PutResponse(**fields))

        def end() -> None:
            if link and self._links.get(link.epoch) is link:
                stream.reschedule(0)

        with contextlib.suppress(TimeoutError, grpc.aio.InternalError):
            async with asyncio.timeout(None) as stream:
                try:
                    async for request in requests:
                        if not link:
                            link = GrpcLink(self._pool, request.epoch, write=write, on_close=end)
                            self._links[link.epoch] = link
                        if not link.open:
                            return
                        if not await link.receive(request, self._may_write):
                            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "not in a lease")
                        if not (request.ranges or request.answers):
                            await write()
                finally:
                    if link:
                        self._links.pop(link.epoch, None)
                        link.close("the gRPC data stream ended")
