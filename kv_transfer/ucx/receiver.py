"""The receiving side. Its threads always progress their workers, which applies puts over TCP."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import byref, c_void_p
from dataclasses import replace
from functools import partial

from common.addresses import Address
from kv_transfer.interface import Pool, TransferError
from kv_transfer.ucx import abi
from kv_transfer.ucx.context import AddressKind, Context
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.packing import OFFER, Unpacker
from kv_transfer.ucx.worker import Endpoint, UcxWorker, resolve, socket_address

log = logging.getLogger(__name__)

# On these lanes the sender writes directly into the pool, so closing this end does not stop it.
UNFENCED_LANES = frozenset({"cma", "cuda_ipc", "knem", "posix", "rocm_ipc", "sysv", "xpmem"})


class IncomingLink:
    """One incoming connection, on a worker of its own.

    Force-closing a TCP endpoint does not fence it: its worker keeps applying the puts that are
    already in the socket. Only destroying the worker stops them.
    """

    def __init__(self, context: Context, connection: int) -> None:
        self.fenced = False
        self.closed: Future[None] = Future()
        self.closed.set_running_or_notify_cancel()
        self._worker = UcxWorker(context)
        self._unpacker: Unpacker | None = None
        try:
            self._endpoint = Endpoint(self._worker, connection=connection)
            if context.can_pack and (native := context.ucx.native):
                self._unpacker = Unpacker(native, worker=self._worker, endpoint=self._endpoint)
        except TransferError:
            self._worker.destroy()
            raise

    def fence(self) -> None:
        self.fenced = True
        self._worker.wake()

    def serve(self, on_closed: Callable[[], object]) -> None:
        self._worker.context.pool.bind_thread()
        # If the lanes cannot be fenced, wait until the sender closes its end or dies.
        while not (self._endpoint.failure or (self.fenced and self._can_be_fenced())):
            self._worker.progress(timeout_s=None)
            if self._unpacker and self._unpacker.refused and not self.fenced:
                log.warning("a data connection is closed: it sent KV that does not fit the pool")
                self.fenced = True
        self.fenced = True
        if self._unpacker:
            self._unpacker.stop()
        self._endpoint.close()
        self._worker.destroy()
        self.closed.set_result(None)
        on_closed()

    def _can_be_fenced(self) -> bool:
        return UNFENCED_LANES.isdisjoint(transport for transport, _ in self._endpoint.lanes())


class UcxReceiver:
    def __init__(
        self, ucx: Ucx, pool: Pool, *, address: Address, required_lane: str | None = None
    ) -> None:
        resolved = resolve(address)
        self._context = Context(
            ucx, pool, address_kind=AddressKind.of(resolved), required_lane=required_lane
        )
        self.region = self._context.region
        if self._context.can_pack:
            self.region = replace(self.region, key=self.region.key + OFFER)
        try:
            self._worker = UcxWorker(self._context)
        except TransferError:
            self._context.close()
            raise
        self._links: dict[int, IncomingLink] = {}
        self._handler = abi.ConnectionHandler(abi.ConnectionCallback(self._accept))
        listener = c_void_p()
        params = abi.listener_params(address=socket_address(resolved), handler=self._handler)
        status = ucx.call.ucp_listener_create(self._worker.handle, byref(params), byref(listener))
        if status == abi.BUSY:
            raise TransferError(f"cannot listen on {address} (--data-port): it is already in use")
        ucx.check(status, f"listen on {address}")
        attributes = abi.listener_attributes(address=abi.SockAddrStorage())
        ucx.check(ucx.call.ucp_listener_query(listener, byref(attributes)), "name its port")
        self.port = int.from_bytes(bytes(attributes.address)[2:4])
        threading.Thread(target=self._listen, name="ucx", daemon=True).start()

    def is_open(self, epoch: int) -> bool:
        link = self._links.get(epoch)
        return link is not None and not link.fenced

    async def fence(self, epoch: int) -> None:
        if link := self._links.get(epoch):
            link.fence()
            await asyncio.wrap_future(link.closed)

    def _listen(self) -> None:
        self._context.pool.bind_thread()
        while True:
            self._worker.progress(timeout_s=None)

    def _accept(self, connection: int, _argument: int) -> None:
        attributes = abi.connection_attributes(client_id=0)
        self._context.ucx.call.ucp_conn_request_query(connection, byref(attributes))
        epoch = attributes.client_id
        try:
            link = self._links[epoch] = IncomingLink(self._context, connection)
        except TransferError as error:
            log.warning("a data connection was turned away: %s", error)
            return
        on_closed = partial(self._links.pop, epoch, None)
        threading.Thread(target=link.serve, args=[on_closed], name="ucx", daemon=True).start()
