"""The written side. Its thread never stops, because over TCP it is what applies the puts."""

import asyncio
import logging
import queue
import threading
from concurrent.futures import Future
from ctypes import byref, c_void_p
from dataclasses import dataclass, field

from common.addresses import Address
from kv_transfer.interface import Pool, TransferError
from kv_transfer.ucx import abi
from kv_transfer.ucx.library import Context, Ucx
from kv_transfer.ucx.worker import Endpoint, Worker, is_loopback, resolve, socket_address

log = logging.getLogger(__name__)

# On these the writer reaches into the pool by itself, so closing this end does not stop it.
UNFENCED_LANES = frozenset({"cma", "cuda_ipc", "knem", "posix", "rocm_ipc", "sysv", "xpmem"})


@dataclass
class Writer:
    epoch: int
    endpoint: Endpoint
    fences: "list[Future[None]]" = field(default_factory=list)


class UcxReceiver:
    def __init__(self, ucx: Ucx, pool: Pool, address: Address) -> None:
        resolved = resolve(address)
        context = Context(ucx, pool, is_loopback(resolved))
        self.region = context.region()
        self._worker = Worker(context)
        self._writers: list[Writer] = []
        self._fences: queue.SimpleQueue[tuple[int, Future[None]]] = queue.SimpleQueue()
        self._handler = abi.ConnectionHandler(abi.ConnectionCallback(self._accept))
        self._listener = c_void_p()
        params = abi.listener_params(address=socket_address(resolved), handler=self._handler)
        status = ucx.call.ucp_listener_create(
            self._worker.handle, byref(params), byref(self._listener)
        )
        if status == abi.BUSY:
            raise TransferError(f"the data port {address} is already in use")
        ucx.check(status, f"listen on {address}")
        attributes = abi.listener_attributes(address=abi.SockAddrStorage())
        ucx.check(ucx.call.ucp_listener_query(self._listener, byref(attributes)), "name its port")
        self.port = int.from_bytes(bytes(attributes.address)[2:4])
        threading.Thread(target=self._serve, name="ucx", daemon=True).start()

    def is_open(self, epoch: int) -> bool:
        return any(writer.epoch == epoch and not writer.fences for writer in self._writers)

    async def fence(self, epoch: int) -> None:
        fenced: Future[None] = Future()
        fenced.set_running_or_notify_cancel()
        self._fences.put((epoch, fenced))
        self._worker.wake()
        await asyncio.wrap_future(fenced)

    def _accept(self, connection: int, _argument: int) -> None:
        attributes = abi.connection_attributes(client_id=0)
        self._worker.ucx.call.ucp_conn_request_query(connection, byref(attributes))
        try:
            endpoint = Endpoint(self._worker, connection=connection)
        except TransferError as error:
            log.warning("a data connection was turned away: %s", error)
        else:
            self._writers = [*self._writers, Writer(attributes.client_id, endpoint)]

    def _serve(self) -> None:
        self._worker.context.pool.bind_thread()
        while True:
            while not self._fences.empty():
                epoch, fenced = self._fences.get()
                if writer := next((w for w in self._writers if w.epoch == epoch), None):
                    writer.fences.append(fenced)
                else:
                    fenced.set_result(None)
            # Closing one endpoint makes progress, which may fail another: so look again.
            if writer := next(filter(_may_close, self._writers), None):
                self._writers = [other for other in self._writers if other is not writer]
                writer.endpoint.close()
                for fenced in writer.fences:
                    fenced.set_result(None)
            else:
                self._worker.turn(None)


def _may_close(writer: Writer) -> bool:
    """A writer that cannot be fenced is waited for, until it closes its end or dies."""
    if writer.endpoint.failure:
        return True
    return bool(writer.fences) and UNFENCED_LANES.isdisjoint(dict(writer.endpoint.lanes()))
