"""The sending side: a worker and a thread for each link, so that a slow node blocks no other."""

import asyncio
import logging
import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future

from common.addresses import Address
from kv_transfer.interface import (
    CONNECT_TIMEOUT_S,
    STALL_TIMEOUT_S,
    WRITTEN_POLL_S,
    Pool,
    PutBatch,
    TransferError,
)
from kv_transfer.lanes import has_lane
from kv_transfer.ucx import abi
from kv_transfer.ucx.library import AddressKind, Context, Ucx, rdma_cards
from kv_transfer.ucx.worker import Endpoint, UcxWorker, resolve, socket_address

log = logging.getLogger(__name__)

FLUSH_BYTES = 8 << 20  # A flush costs a round trip, but is also the only sign of progress.
MAX_FLUSHES = 4


class UcxSender:
    def __init__(self, ucx: Ucx, pool: Pool) -> None:
        self._ucx, self._pool = ucx, pool
        self._contexts: dict[AddressKind, Context] = {}
        self._lock = threading.Lock()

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
            if address_kind not in self._contexts:
                self._contexts[address_kind] = Context(self._ucx, self._pool, address_kind)
            return self._contexts[address_kind]


class UcxLink:
    transport = "ucx"

    def __init__(self) -> None:
        self.epoch = secrets.randbits(64)
        self.lanes = ""
        self.connected: Future[None] = Future()
        self.connected.set_running_or_notify_cancel()
        self._lock = threading.Lock()
        self._cause: str | None = None  # why it is closed, or closing
        self._stopped = False
        self._worker: UcxWorker | None = None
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
                self._worker.wake()

    def close(self, cause: str) -> None:
        with self._lock:
            self._cause = self._cause or cause
            if self._worker:
                self._worker.wake()

    def serve(self, sender: UcxSender, address: Address) -> None:
        endpoint = None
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
        if endpoint:
            endpoint.close()
        with self._lock:
            self._stopped = True
            if self._worker:
                self._worker.destroy()
            pending = self._in_flight + self._queued
            for future in [self.connected, *(batch.delivered for batch in pending)]:
                if not future.done():
                    future.set_exception(TransferError(self._cause))

    def _handshake(self, worker: UcxWorker, endpoint: Endpoint, loopback: bool) -> None:
        request, deadline = endpoint.flush(), time.monotonic() + CONNECT_TIMEOUT_S
        while not worker.finished(request, "connect"):
            if time.monotonic() > deadline:
                raise TransferError(f"UCX did not connect within {CONNECT_TIMEOUT_S:g} s")
            worker.progress(timeout_s=0.1)
        lanes = ["/".join(lane) for lane in endpoint.lanes()]
        self.lanes = ", ".join(lanes)
        if rdma_cards() and not (loopback or has_lane(lanes, "rdma")):
            log.warning(
                "this machine has an RDMA card, but %s chose only %s: see --ucx-library",
                worker.ucx.path,
                self.lanes,
            )
        self.connected.set_result(None)

    def _pump(self, worker: UcxWorker, endpoint: Endpoint) -> None:
        flushes: deque[tuple[int, int]] = deque()  # (UCX request, number of batches it confirms)
        progressed_at = time.monotonic()
        while self.open:
            if endpoint.failure:
                raise TransferError(f"the UCX connection failed: {endpoint.failure}")
            has_room = len(flushes) < MAX_FLUSHES
            if has_room and (batches := self._put_ready(endpoint)):
                if not flushes:
                    progressed_at = time.monotonic()
                flushes.append((endpoint.flush(), batches))
            elif flushes and worker.finished(flushes[0][0], "deliver KV"):
                for _ in range(flushes.popleft()[1]):
                    self._in_flight.popleft().delivered.set_result(None)
                progressed_at = time.monotonic()
            elif flushes and time.monotonic() - progressed_at > STALL_TIMEOUT_S:
                raise TransferError(f"no put was confirmed for {STALL_TIMEOUT_S:g} s")
            elif has_room and self._queued:
                worker.progress(timeout_s=WRITTEN_POLL_S)
            else:
                worker.progress(timeout_s=1.0 if flushes else None)

    def _put_ready(self, endpoint: Endpoint) -> int:
        """Starts as many ready batches as one flush should cover, and returns their number."""
        batches = size_bytes = 0
        while size_bytes < FLUSH_BYTES and self._queued and self._queued[0].written():
            self._in_flight.append(batch := self._queued.popleft())
            endpoint.put(batch.region, batch.ranges)
            batches, size_bytes = batches + 1, size_bytes + sum(size for *_, size in batch.ranges)
        return batches
