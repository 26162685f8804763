"""The side that connects. Each link has its own thread, so that a slow node blocks no other."""

import asyncio
import logging
import secrets
import threading
import time
from concurrent.futures import Future

from common.addresses import Address
from kv_transfer.interface import (
    CONNECT_TIMEOUT_S,
    Pool,
    TransferError,
    TransportUnavailable,
)
from kv_transfer.lanes import has_lane, is_rdma
from kv_transfer.ucx import abi
from kv_transfer.ucx.context import AddressKind, Context
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.link import UNMAPPED, UcxLink, can_be_fenced, close_all
from kv_transfer.ucx.packing import offered_region
from kv_transfer.ucx.selector import rdma_cards
from kv_transfer.ucx.worker import Endpoint, UcxWorker, resolve, socket_address

log = logging.getLogger(__name__)

PAUSE_AFTER_FAILED_START_S = 30.0  # Each attempt may pin the whole pool.


class UcxSender:
    def __init__(self, ucx: Ucx, pool: Pool, *, required_lane: str | None = None) -> None:
        """Raises `TransportUnavailable` if the pool cannot use a required RDMA lane."""
        self._ucx, self._pool, self._required_lane = ucx, pool, required_lane
        self._contexts: dict[AddressKind, Context] = {}
        self._failures: dict[AddressKind, tuple[str, float]] = {}  # the cause, and when to retry
        self._lock, self._links, self._is_mapped = threading.Lock(), set[UcxLink](), True
        if is_rdma(required_lane):
            self._new_context(AddressKind()).close()

    async def connect(self, address: Address) -> UcxLink:
        if not self._is_mapped:
            raise TransferError(UNMAPPED)
        link, connected = UcxLink(epoch=secrets.randbits(64)), Future[None]()
        self._links.add(link)
        connected.set_running_or_notify_cancel()
        arguments = (link, address, connected)
        threading.Thread(target=self._serve, args=arguments, name="ucx", daemon=True).start()
        try:
            await asyncio.wrap_future(connected)
        except asyncio.CancelledError:
            link.close("it was no longer wanted")
            raise
        return link

    async def unmap_pool(self) -> None:
        self._is_mapped = False
        await close_all(list(self._links))
        while self._contexts:
            self._contexts.popitem()[1].close()

    def map_pool(self) -> None:
        """The next connection makes a context."""
        self._is_mapped = True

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

    def _serve(self, link: UcxLink, address: Address, connected: "Future[None]") -> None:
        worker, endpoint, failure = None, None, TransferError("the connection was closed")
        try:
            resolved = resolve(address)
            context = self.context(kind := AddressKind.of(resolved))
            context.pool.bind_thread()
            worker = UcxWorker(context, client_id=link.epoch)
            endpoint = Endpoint(
                worker,
                flags=abi.EP_CLIENT_SERVER | abi.EP_SEND_CLIENT_ID,
                address=socket_address(resolved),
            )
            link.attach(worker, endpoint)
            _handshake(worker, endpoint)
            lanes = link.read_lanes(worker, endpoint)
            if rdma_cards() and not (kind.loopback or has_lane(lanes, "rdma")):
                log.warning(
                    "this machine has an RDMA card, but %s chose only %s: see --ucx-library",
                    worker.ucx.path,
                    link.lanes,
                )
            link.region = offered_region(context) if can_be_fenced(endpoint) else None
            connected.set_result(None)
            link.pump(worker, endpoint, takes_any_puts=False)
        except Exception as error:
            failure = error if isinstance(error, TransferError) else TransferError(str(error))
            link.close(str(error))
        link.tear_down(worker, endpoint)
        self._links.discard(link)
        if not connected.done():
            connected.set_exception(failure)


def _handshake(worker: UcxWorker, endpoint: Endpoint) -> None:
    request, deadline = endpoint.flush(), time.monotonic() + CONNECT_TIMEOUT_S
    while not worker.finished(request, "connect"):
        if time.monotonic() > deadline:
            raise TransferError(f"UCX did not connect within {CONNECT_TIMEOUT_S:g} s")
        worker.progress(timeout_s=0.1)
