"""The side that listens."""

import logging
import threading
from ctypes import byref, c_void_p

from common.addresses import Address
from kv_transfer.interface import Pool, TransferError
from kv_transfer.ucx import abi
from kv_transfer.ucx.context import AddressKind, Context
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.link import UNMAPPED, UcxLink, close_all
from kv_transfer.ucx.packing import offered_region
from kv_transfer.ucx.worker import Endpoint, UcxWorker, resolve, socket_address

log = logging.getLogger(__name__)


class UcxReceiver:
    def __init__(
        self, ucx: Ucx, pool: Pool, *, address: Address, required_lane: str | None = None
    ) -> None:
        resolved = resolve(address)
        self._context = Context(
            ucx, pool, address_kind=AddressKind.of(resolved), required_lane=required_lane
        )
        self.region = offered_region(self._context)
        try:
            self._worker = UcxWorker(self._context)
        except TransferError:
            self._context.close()
            raise
        self._links: dict[int, UcxLink] = {}
        self._accepting, self._is_mapped = threading.Lock(), True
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
        return self.link(epoch) is not None

    def link(self, epoch: int) -> UcxLink | None:
        link = self._links.get(epoch)
        return link if link and link.open else None

    async def fence(self, epoch: int) -> None:
        if link := self._links.get(epoch):
            link.close("it was fenced")
            await link.wait_closed()

    async def unmap_pool(self) -> None:
        with self._accepting:
            self._is_mapped = False
        await close_all(list(self._links.values()))
        self._context.unmap_pool()

    def map_pool(self) -> None:
        if not self._context.memory:
            self._context.map_pool()
        self.region, self._is_mapped = offered_region(self._context), True

    def _listen(self) -> None:
        self._context.pool.bind_thread()
        while True:
            self._worker.progress(timeout_s=None)

    def _accept(self, connection: int, _argument: int) -> None:
        attributes = abi.connection_attributes(client_id=0)
        self._context.ucx.call.ucp_conn_request_query(connection, byref(attributes))
        link, worker, endpoint = UcxLink(attributes.client_id), None, None
        with self._accepting:
            try:
                worker = UcxWorker(self._context)
                link.attach(worker, endpoint := Endpoint(worker, connection=connection))
                if not self._is_mapped:
                    raise TransferError(UNMAPPED)
            except TransferError as error:
                log.warning("a data connection was turned away: %s", error)
                return link.tear_down(worker, endpoint)
            self._links[link.epoch] = link
        arguments = (link, worker, endpoint)
        threading.Thread(target=self._serve, args=arguments, name="ucx", daemon=True).start()

    def _serve(self, link: UcxLink, worker: UcxWorker, endpoint: Endpoint) -> None:
        self._context.pool.bind_thread()
        try:
            link.pump(worker, endpoint, takes_any_puts=True)
        except Exception as error:
            link.close(str(error))
        link.tear_down(worker, endpoint)
        self._links.pop(link.epoch, None)
