"""One end of a UCX connection. Either end can put, and each has a worker and a thread of its own.

The thread always progresses its worker, which is what applies the other end's puts over TCP.
Force-closing a TCP endpoint does not fence it: its worker keeps applying the puts that are already
in the socket. Only destroying the worker stops them.
"""

import asyncio
import itertools
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from kv_transfer.interface import (
    STALL_TIMEOUT_S,
    UNMAP_TIMEOUT_S,
    WRITTEN_POLL_S,
    PutBatch,
    Region,
    TransferError,
)
from kv_transfer.lanes import has_lane
from kv_transfer.ucx.packing import OFFER, Packer, Unpacker
from kv_transfer.ucx.worker import Endpoint, UcxWorker

log = logging.getLogger(__name__)

FLUSH_BYTES = 8 << 20  # A flush costs a round trip, but is also the only sign of progress.
MAX_FLUSHES = 4
UNMAPPED = "the KV pool is asleep"
# On these lanes a put writes directly into the other pool, so closing that end does not stop it.
UNFENCED_LANES = frozenset({"cma", "cuda_ipc", "knem", "posix", "rocm_ipc", "sysv", "xpmem"})


def can_be_fenced(endpoint: Endpoint) -> bool:
    return UNFENCED_LANES.isdisjoint(transport for transport, _ in endpoint.lanes())


@dataclass
class _Flush:
    """Some batches' puts, and the flush that follows them, or their packed messages."""

    batches: int = 0
    # The puts' requests come before the flush's own, because a flush succeeds after a failed put.
    requests: "array[int]" = field(default_factory=lambda: array("q"))
    packed_end: int = 0  # the total that the receiver must ack
    read_back: tuple[Region, int] | None = None  # the last byte put, if it has yet to be read


class UcxLink:
    """The methods that take a worker or an endpoint run on the link's thread."""

    transport = "ucx"

    def __init__(self, epoch: int) -> None:
        self.epoch, self.lanes = epoch, ""
        self.region: Region | None = None
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()
        self._lock = threading.Lock()
        self._cause: str | None = None  # why it is closed, or closing
        self._reads_back = False
        self._worker: UcxWorker | None = None
        self._packer: Packer | None = None
        self._unpacker: Unpacker | None = None
        self._queued: deque[PutBatch] = deque()
        self._in_flight: deque[PutBatch] = deque()

    @property
    def open(self) -> bool:
        return self._cause is None

    def send(self, batch: PutBatch) -> None:
        with self._lock:
            if self._closed.done():
                batch.delivered.set_exception(TransferError(self._cause))
            elif self._worker:
                self._queued.append(batch)
                if len(self._queued) == 1:  # The link's thread comes back for a longer queue.
                    self._worker.wake()

    def close(self, cause: str) -> None:
        with self._lock:
            self._cause = self._cause or cause
            if self._worker:
                self._worker.wake()

    async def wait_closed(self) -> None:
        await asyncio.wrap_future(self._closed)

    def attach(self, worker: UcxWorker, endpoint: Endpoint) -> None:
        self._worker = worker
        if worker.context.can_pack and (native := worker.ucx.native):
            self._unpacker = Unpacker(native, worker=worker, endpoint=endpoint)

    def read_lanes(self, worker: UcxWorker, endpoint: Endpoint) -> list[str]:
        """Chooses how to put. UCX knows the lanes only once the connection is made."""
        lanes = ["/".join(lane) for lane in endpoint.lanes()]
        self.lanes = ", ".join(lanes)
        # An RDMA flush ends when the remote card has the bytes, which may not be in memory yet. A
        # read cannot overtake them. Other lanes need none, and over TCP one can abort its target.
        self._reads_back = has_lane(set(lanes) & set(worker.context.registered_lanes), "rdma")
        only_tcp = not self._reads_back and all(has_lane([lane], "tcp") for lane in lanes)
        if only_tcp and worker.context.can_pack and (native := worker.ucx.native):
            self._packer = Packer(native, worker=worker, endpoint=endpoint)
        return lanes

    def pump(self, worker: UcxWorker, endpoint: Endpoint, *, takes_any_puts: bool) -> None:
        """Runs until the link is closed. Raises `TransferError` if it fails.

        With `takes_any_puts`, lanes that cannot be fenced stay until the other end closes or dies.
        """
        flushes: deque[_Flush] = deque()
        progressed_at = time.monotonic()
        while self.open or (takes_any_puts and not (endpoint.failure or can_be_fenced(endpoint))):
            if endpoint.failure:
                raise TransferError(f"the UCX connection failed: {endpoint.failure}")
            if self._unpacker and self._unpacker.refused and self.open:
                log.warning("a data connection is closed: it sent KV that does not fit the pool")
                self.close("it sent KV that does not fit the pool")
            if self._queued and not self.lanes:
                self.read_lanes(worker, endpoint)
            has_room = len(flushes) < MAX_FLUSHES
            if has_room and (flush := self._put_ready(endpoint)):
                if not flushes:
                    progressed_at = time.monotonic()
                flushes.append(flush)
            elif flushes and self._has_landed(flushes[0], worker=worker, endpoint=endpoint):
                for _ in range(flushes.popleft().batches):
                    self._in_flight.popleft().delivered.set_result(None)
                progressed_at = time.monotonic()
            elif flushes and time.monotonic() - progressed_at > STALL_TIMEOUT_S:
                raise TransferError(f"no put was confirmed for {STALL_TIMEOUT_S:g} s")
            elif has_room and self._queued:
                worker.progress(timeout_s=WRITTEN_POLL_S)
            else:
                worker.progress(timeout_s=1.0 if flushes else None)

    def tear_down(self, worker: UcxWorker | None, endpoint: Endpoint | None) -> None:
        """Call it after `close`."""
        if self._unpacker:
            self._unpacker.stop()
        if endpoint:
            endpoint.close()
        with self._lock:
            if worker:
                worker.destroy()
            self._closed.set_result(None)
            for batch in self._in_flight + self._queued:
                batch.delivered.set_exception(TransferError(self._cause))

    def _put_ready(self, endpoint: Endpoint) -> _Flush | None:
        """Starts as many ready batches as one flush should cover, and then that flush."""
        batches, size_bytes = [], 0
        while size_bytes < FLUSH_BYTES and self._queued and self._queued[0].written():
            self._in_flight.append(batch := self._queued.popleft())
            batches.append(batch)
            size_bytes += batch.size_bytes
        if not batches:
            return None
        flush, has_puts = _Flush(len(batches)), False
        for region, group in itertools.groupby(batches, key=lambda batch: batch.region):
            ranges = np.concatenate([batch.ranges for batch in group])
            if self._packer and region.key.endswith(OFFER):
                flush.requests += self._packer.send(ranges)
                flush.packed_end = self._packer.sent
                continue
            flush.requests += endpoint.put(region, ranges)
            has_puts = True
            if self._reads_back and len(ranges):
                _, target, size = ranges[-1].tolist()
                flush.read_back = region, target + size - 1
        if has_puts:
            flush.requests.append(endpoint.flush())
        return flush

    def _has_landed(self, flush: _Flush, *, worker: UcxWorker, endpoint: Endpoint) -> bool:
        """Whether the flush's bytes are in the remote pool. Raises if a put has failed."""
        worker.reap(flush.requests, "deliver KV")
        if not flush.requests and flush.read_back:
            flush.requests.append(endpoint.read_byte(*flush.read_back))
            flush.read_back = None
            worker.reap(flush.requests, "deliver KV")
        return not flush.requests and (not self._packer or self._packer.acked >= flush.packed_end)


async def close_all(links: Sequence[UcxLink]) -> None:
    """Before the pool is unmapped. Raises `TransferError` if some peer can still write to it."""
    for link in links:
        link.close(UNMAPPED)
    try:
        async with asyncio.timeout(UNMAP_TIMEOUT_S):
            await asyncio.gather(*(link.wait_closed() for link in links))
    except TimeoutError:
        raise TransferError("a prefill server keeps a data connection open") from None
