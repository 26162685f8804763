"""The sending side: a worker and a thread for each link, so that a slow node blocks no other."""

import asyncio
import itertools
import logging
import secrets
import threading
import time
from array import array
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from common.addresses import Address
from kv_transfer.interface import (
    CONNECT_TIMEOUT_S,
    STALL_TIMEOUT_S,
    WRITTEN_POLL_S,
    Pool,
    PutBatch,
    Region,
    TransferError,
    TransportUnavailable,
)
from kv_transfer.lanes import has_lane, is_rdma
from kv_transfer.ucx import abi
from kv_transfer.ucx.context import AddressKind, Context
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.packing import OFFER, Packer
from kv_transfer.ucx.selector import rdma_cards
from kv_transfer.ucx.worker import Endpoint, UcxWorker, resolve, socket_address

log = logging.getLogger(__name__)

FLUSH_BYTES = 8 << 20  # A flush costs a round trip, but is also the only sign of progress.
MAX_FLUSHES = 4
PAUSE_AFTER_FAILED_START_S = 30.0  # Each attempt may pin the whole pool.


class UcxSender:
    def __init__(self, ucx: Ucx, pool: Pool, *, required_lane: str | None = None) -> None:
        """Raises `TransportUnavailable` if the pool cannot use a required RDMA lane."""
        self._ucx, self._pool, self._required_lane = ucx, pool, required_lane
        self._contexts: dict[AddressKind, Context] = {}
        self._failures: dict[AddressKind, tuple[str, float]] = {}  # the cause, and when to retry
        self._lock = threading.Lock()
        if is_rdma(required_lane):
            self._new_context(AddressKind()).close()

    async def connect(self, address: Address) -> "UcxLink":
        link = UcxLink()
        threading.Thread(target=link.serve, args=(self, address), name="ucx", daemon=True).start()
        try:
            await asyncio.wrap_future(link.connected)
        except asyncio.CancelledError:
            link.close("it was no longer wanted")
            raise
        return link

    def context(self, address_kind: AddressKind) -> Context:
        with self._lock:
            cause, retry_at = self._failures.get(address_kind, ("", 0.0))
            if time.monotonic() < retry_at:
                raise TransportUnavailable(cause)
            if address_kind not in self._contexts:
                try:
                    self._contexts[address_kind] = self._new_context(address_kind)
                except TransportUnavailable as error:
                    retry_at = time.monotonic() + PAUSE_AFTER_FAILED_START_S
                    self._failures[address_kind] = str(error), retry_at
                    raise
            return self._contexts[address_kind]

    def _new_context(self, kind: AddressKind) -> Context:
        return Context(self._ucx, self._pool, address_kind=kind, required_lane=self._required_lane)


@dataclass
class _Flush:
    """Some batches' puts, and the flush that follows them, or their packed messages."""

    batches: int = 0
    # The puts' requests come before the flush's own, because a flush succeeds after a failed put.
    requests: "array[int]" = field(default_factory=lambda: array("q"))
    packed_end: int = 0  # the total that the receiver must ack
    read_back: tuple[Region, int] | None = None  # the last byte put, if it has yet to be read


class UcxLink:
    transport = "ucx"

    def __init__(self) -> None:
        self.epoch = secrets.randbits(64)
        self.lanes = ""
        self.connected: Future[None] = Future()
        self.connected.set_running_or_notify_cancel()
        self._lock = threading.Lock()
        self._cause: str | None = None  # why it is closed, or closing
        self._stopped = self._reads_back = False
        self._worker: UcxWorker | None = None
        self._packer: Packer | None = None
        self._queued: deque[PutBatch] = deque()
        self._in_flight: deque[PutBatch] = deque()

    @property
    def open(self) -> bool:
        return self._cause is None

    def send(self, batch: PutBatch) -> None:
        with self._lock:
            if self._stopped:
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

    def serve(self, sender: UcxSender, address: Address) -> None:
        endpoint, failure = None, TransferError
        try:
            resolved = resolve(address)
            context = sender.context(AddressKind.of(resolved))
            context.pool.bind_thread()
            worker = self._worker = UcxWorker(context, client_id=self.epoch)
            endpoint = Endpoint(
                worker,
                flags=abi.EP_CLIENT_SERVER | abi.EP_SEND_CLIENT_ID,
                address=socket_address(resolved),
            )
            self._handshake(worker, endpoint, loopback=AddressKind.of(resolved).loopback)
            self._pump(worker, endpoint)
        except Exception as error:
            self.close(str(error))
            if isinstance(error, TransportUnavailable):
                failure = TransportUnavailable
        if endpoint:
            endpoint.close()
        with self._lock:
            self._stopped = True
            if self._worker:
                self._worker.destroy()
            pending = self._in_flight + self._queued
            for future in [self.connected, *(batch.delivered for batch in pending)]:
                if not future.done():
                    future.set_exception(failure(self._cause))

    def _handshake(self, worker: UcxWorker, endpoint: Endpoint, loopback: bool) -> None:
        request, deadline = endpoint.flush(), time.monotonic() + CONNECT_TIMEOUT_S
        while not worker.finished(request, "connect"):
            if time.monotonic() > deadline:
                raise TransferError(f"UCX did not connect within {CONNECT_TIMEOUT_S:g} s")
            worker.progress(timeout_s=0.1)
        lanes = ["/".join(lane) for lane in endpoint.lanes()]
        self.lanes = ", ".join(lanes)
        # An RDMA flush ends when the remote card has the bytes, which may not be in memory yet. A
        # read cannot overtake them. Other lanes need none, and over TCP one can abort its target.
        self._reads_back = has_lane(set(lanes) & set(worker.context.registered_lanes), "rdma")
        only_tcp = not self._reads_back and all(has_lane([lane], "tcp") for lane in lanes)
        if only_tcp and worker.context.can_pack and (native := worker.ucx.native):
            self._packer = Packer(native, worker=worker, endpoint=endpoint)
        if rdma_cards() and not (loopback or has_lane(lanes, "rdma")):
            log.warning(
                "this machine has an RDMA card, but %s chose only %s: see --ucx-library",
                worker.ucx.path,
                self.lanes,
            )
        self.connected.set_result(None)

    def _pump(self, worker: UcxWorker, endpoint: Endpoint) -> None:
        flushes: deque[_Flush] = deque()
        progressed_at = time.monotonic()
        while self.open:
            if endpoint.failure:
                raise TransferError(f"the UCX connection failed: {endpoint.failure}")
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
