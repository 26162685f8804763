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
from kvrelay.v1.transfer_pb2_grpc import TransferServiceStub

MESSAGE_BYTES = 1 << 20

# Whether a connection's epoch may write these (offset, size) ranges.
MayWrite = Callable[[int, list[tuple[int, int]]], Awaitable[bool]]


class GrpcSender:
    def __init__(self, pool: Pool, dialer: Dialer) -> None:
        self._pool, self._dialer = pool, dialer

    async def connect(self, address: Address) -> "GrpcLink":
        link = GrpcLink(self._pool, *self._dialer.open(address, TransferServiceStub))
        try:
            await asyncio.shield(link.connected)
        except asyncio.CancelledError:
            link.close("it was no longer wanted")
            raise
        return link


class GrpcLink:
    """Has a channel of its own, so that tokens never queue behind KV."""

    transport, lanes = "grpc", "tcp"

    def __init__(self, pool: Pool, channel: Any, stub: Any) -> None:
        self.epoch = secrets.randbits(64)
        self._pool, self._loop = pool, asyncio.get_running_loop()
        self.connected: asyncio.Future[None] = self._loop.create_future()
        self._cause: str | None = None
        self._batches: deque[PutBatch] = deque()
        self._arrived = asyncio.Event()
        self._task = asyncio.create_task(self._serve(channel, stub))

    @property
    def open(self) -> bool:
        return self._cause is None

    def send(self, batch: PutBatch) -> None:
        self._loop.call_soon_threadsafe(self._enqueue, batch)

    def close(self, cause: str) -> None:
        if self._cause is None:
            self._cause = cause
            self._task.cancel()
            if not self.connected.done():
                self.connected.set_exception(TransferError(cause))
            while self._batches:
                self._enqueue(self._batches.popleft())

    def _enqueue(self, batch: PutBatch) -> None:
        if self.open:
            self._batches.append(batch)
            self._arrived.set()
        else:
            batch.delivered.set_exception(TransferError(self._cause))

    async def _serve(self, channel: Any, stub: Any) -> None:
        try:
            async with channel:
                call = stub.Put()
                await self._exchange(call, pb.PutRequest(epoch=self.epoch), CONNECT_TIMEOUT_S)
                call.add_done_callback(lambda _: self.close("the gRPC data stream ended"))
                self.connected.set_result(None)
                while await self._arrived.wait():
                    self._arrived.clear()
                    while self._batches:
                        while not self._batches[0].written():  # noqa: ASYNC110
                            await asyncio.sleep(WRITTEN_POLL_S)
                        for message in self._messages(self._batches[0]):
                            await self._exchange(call, message, STALL_TIMEOUT_S)
                        self._batches.popleft().delivered.set_result(None)
        except grpc.aio.AioRpcError as error:
            self.close(f"the gRPC data stream failed: {error.details()}")
        except Exception as error:
            self.close(str(error))

    @staticmethod
    async def _exchange(call: Any, message: pb.PutRequest, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await call.write(message)
                if await call.read() is grpc.aio.EOF:
                    raise TransferError("the node closed the gRPC data stream")
        except TimeoutError:
            raise TransferError(f"the gRPC data stream was silent for {timeout_s:g} s") from None

    def _messages(self, batch: PutBatch) -> Iterator[pb.PutRequest]:
        for ranges in _cut(batch.ranges.tolist(), MESSAGE_BYTES):
            yield pb.PutRequest(
                epoch=self.epoch,
                ranges=[pb.PutRange(offset=target, size=size) for _, target, size in ranges],
                data=b"".join(self._pool.read(source, size) for source, _, size in ranges),
            )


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


class GrpcReceiver:
    """Serves `TransferService`. It writes on the event loop, so a fence holds at once."""

    region = Region()

    def __init__(self, pool: Pool, *, port: int, may_write: MayWrite) -> None:
        self.port = port
        self._pool, self._may_write = pool, may_write
        self._epochs: dict[int, asyncio.Timeout] = {}  # Expiring the timeout ends the stream.

    def is_open(self, epoch: int) -> bool:
        return epoch in self._epochs

    async def fence(self, epoch: int) -> None:
        if stream := self._epochs.pop(epoch, None):
            stream.reschedule(0)

    async def Put(self, requests: AsyncIterator[pb.PutRequest], context: Any) -> None:
        epoch = None
        with contextlib.suppress(TimeoutError, grpc.aio.InternalError):
            async with asyncio.timeout(None) as stream:
                try:
                    async for request in requests:
                        if epoch is None:
                            self._epochs[epoch := request.epoch] = stream
                        if epoch not in self._epochs:
                            return
                        if not await self._write(epoch, request):
                            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "not in a lease")
                        await context.write(pb.PutResponse())
                finally:
                    if epoch is not None:
                        self._epochs.pop(epoch, None)

    async def _write(self, epoch: int, request: pb.PutRequest) -> bool:
        data, ranges = memoryview(request.data), [(r.offset, r.size) for r in request.ranges]
        inside = all(offset + size <= self._pool.size_bytes for offset, size in ranges)
        if not inside or sum(size for _, size in ranges) != len(data):
            return False
        allowed = await self._may_write(epoch, ranges)
        if not (allowed and self.is_open(epoch)):  # It may have been fenced meanwhile.
            return False
        for offset, size in ranges:
            self._pool.write(offset, data[:size])
            data = data[size:]
        return True
