"""The written side. Its threads never rest, because over TCP they are what applies the puts."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import byref, c_void_p
from functools import partial

from common.addresses import Address
from kv_transfer.interface import Pool, TransferError
from kv_transfer.ucx import abi
from kv_transfer.ucx.library import Context, Reach, Ucx
from kv_transfer.ucx.worker import Endpoint, UcxWorker, resolve, socket_address

log = logging.getLogger(__name__)

# On these the writer reaches into the pool by itself, so closing this end does not stop it.
UNFENCED_LANES = frozenset({"cma", "cuda_ipc", "knem", "posix", "rocm_ipc", "sysv", "xpmem"})


class Writer:
    """One incoming connection, on a worker of its own.

    Force-closing a TCP endpoint is no fence: its worker goes on applying the puts that are already
    in the socket. Destroying the worker is one.
    """

    def __init__(self, context: Context, connection: int) -> None:
        self.fenced = False
        self.gone: Future[None] = Future()
        self.gone.set_running_or_notify_cancel()
        self._worker = UcxWorker(context)
        try:
            self._endpoint = Endpoint(self._worker, connection=connection)
        except TransferError:
            self._worker.destroy()
            raise

    def fence(self) -> None:
        self.fenced = True
        self._worker.wake()

    def serve(self, forget: Callable[[], object]) -> None:
        self._worker.context.pool.bind_thread()
        # A writer that cannot be fenced is waited for, until it closes its end or dies.
        while not (self._endpoint.failure or (self.fenced and self._can_be_fenced())):
            self._worker.turn(None)
        self.fenced = True
        self._endpoint.close()
        self._worker.destroy()
        self.gone.set_result(None)
        forget()

    def _can_be_fenced(self) -> bool:
        return UNFENCED_LANES.isdisjoint(transport for transport, _ in self._endpoint.lanes())


class UcxReceiver:
    def __init__(self, ucx: Ucx, pool: Pool, address: Address) -> None:
        resolved = resolve(address)
        self._context = Context(ucx, pool, Reach.of(resolved))
        self.region = self._context.region()
        self._worker = UcxWorker(self._context)
        self._writers: dict[int, Writer] = {}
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
        writer = self._writers.get(epoch)
        return writer is not None and not writer.fenced

    async def fence(self, epoch: int) -> None:
        if writer := self._writers.get(epoch):
            writer.fence()
            await asyncio.wrap_future(writer.gone)

    def _listen(self) -> None:
        self._context.pool.bind_thread()
        while True:
            self._worker.turn(None)

    def _accept(self, connection: int, _argument: int) -> None:
        attributes = abi.connection_attributes(client_id=0)
        self._context.ucx.call.ucp_conn_request_query(connection, byref(attributes))
        epoch = attributes.client_id
        try:
            writer = self._writers[epoch] = Writer(self._context, connection)
        except TransferError as error:
            log.warning("a data connection was turned away: %s", error)
            return
        forget = partial(self._writers.pop, epoch, None)
        threading.Thread(target=writer.serve, args=[forget], name="ucx", daemon=True).start()
