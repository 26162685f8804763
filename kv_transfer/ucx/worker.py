"""A UCX worker and its endpoints. Each belongs to one thread; only `wake` is thread-safe."""

import contextlib
import ctypes
import ipaddress
import os
import select
import socket
import struct
import threading
import time
from array import array
from ctypes import byref, c_int, c_void_p
from typing import Any

from common.addresses import Address
from kv_transfer.interface import RangeArray, Region, TransferError, TransportUnavailable
from kv_transfer.ucx import abi
from kv_transfer.ucx.context import Context

THREAD_MODE_SERIALIZED = 1  # made on one thread, then used on another
IGNORE_REQUEST_LEAK = 1
MAX_LANES = 64
MAX_BURST_NS = 1_000_000  # how long a busy worker progresses in C before returning to Python


def resolve(address: Address) -> Address:
    """Resolves a host name, preferring IPv4, on which nodes listen by default. May block."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise TransferError(f"cannot resolve {address.host}: {error.strerror}") from None
    return Address(
        str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), address.port
    )


def socket_address(resolved: Address) -> Any:
    host, port = ipaddress.ip_address(resolved.host), resolved.port.to_bytes(2)
    if host.version == 4:
        packed = struct.pack("=H2s4s8x", socket.AF_INET, port, host.packed)
    else:
        packed = struct.pack("=H2s4x16s4x", socket.AF_INET6, port, host.packed)
    return abi.SockAddr(packed, len(packed))


class UcxWorker:
    def __init__(self, context: Context, client_id: int = 0) -> None:
        self.context, self.ucx, self.handle = context, context.ucx, c_void_p()
        params = abi.worker_params(
            thread_mode=THREAD_MODE_SERIALIZED, flags=IGNORE_REQUEST_LEAK, client_id=client_id
        )
        status = self.ucx.call.ucp_worker_create(context.handle, byref(params), byref(self.handle))
        events = c_int()
        if not status and (status := self.ucx.call.ucp_worker_get_efd(self.handle, byref(events))):
            self.ucx.call.ucp_worker_destroy(self.handle)
        if status:
            cause = self.ucx.describe(status)
            raise TransportUnavailable(f"UCX could not create a worker: {cause}")
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wakeup_lock = threading.Lock()
        self._poll = select.poll()
        self._poll.register(events.value, select.POLLIN)
        self._poll.register(self._wakeup, select.POLLIN)

    def progress(self, timeout_s: float | None) -> None:
        """Progresses the worker. If it is idle, sleeps until an event, `wake` or the timeout."""
        call, native = self.ucx.call, self.ucx.native
        if native:
            busy = native.call.kv_progress(native.ucp, self.handle, MAX_BURST_NS)
        else:
            busy = call.ucp_worker_progress(self.handle)
        if busy or call.ucp_worker_arm(self.handle) == abi.BUSY:
            return
        ready = self._poll.poll(None if timeout_s is None else 1000 * timeout_s)
        if any(descriptor == self._wakeup for descriptor, _ in ready):
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._wakeup)

    def wake(self) -> None:
        with self._wakeup_lock:
            if self._wakeup >= 0:
                os.eventfd_write(self._wakeup, 1)

    def finished(self, request: int, doing: str) -> bool:
        """Polls a non-blocking call's request, and frees it once it has finished or failed."""
        status = request
        if request > 0:
            if (status := self.ucx.call.ucp_request_check_status(request)) == abi.IN_PROGRESS:
                return False
            self.ucx.call.ucp_request_free(request)
        self.ucx.check(status, doing)
        return True

    def reap(self, requests: "array[int]", doing: str) -> None:
        """Removes the leading requests that have finished. Raises if one has failed."""
        if native := self.ucx.native:
            count = native.call.kv_reap(native.ucp, *requests.buffer_info())
            self.ucx.check(count, doing)
        else:
            count = 0
            while count < len(requests) and self.finished(requests[count], doing):
                count += 1
        del requests[:count]

    def destroy(self) -> None:
        self.ucx.call.ucp_worker_destroy(self.handle)
        with self._wakeup_lock:
            os.close(self._wakeup)
            self._wakeup = -1


class Endpoint:
    """Connects by socket address, so that each end learns when the other closes or dies."""

    def __init__(self, worker: UcxWorker, **params: Any) -> None:
        self.failure: str | None = None
        self._worker, self._ucx, self.handle = worker, worker.ucx, c_void_p()
        self._keys: dict[bytes, c_void_p] = {}
        self._put_params = byref(abi.request_params(memory=worker.context.memory))
        self._read_byte = ctypes.create_string_buffer(1)
        self._handler = abi.ErrorHandler(abi.ErrorCallback(self._on_failure))
        params = abi.endpoint_params(
            error_mode=abi.ERR_HANDLING_PEER, handler=self._handler, **params
        )
        status = self._ucx.call.ucp_ep_create(worker.handle, byref(params), byref(self.handle))
        self._ucx.check(status, "connect")

    def lanes(self) -> list[tuple[str, str]]:
        """The (transport, device) pairs that UCX chose for this connection."""
        entries = (abi.Lane * MAX_LANES)()
        attributes = abi.endpoint_attributes(
            lanes=abi.Lanes(entries, MAX_LANES, ctypes.sizeof(abi.Lane))
        )
        self._ucx.check(self._ucx.call.ucp_ep_query(self.handle, byref(attributes)), "list lanes")
        lanes = entries[: attributes.lanes.count]
        # The connection manager's own lane has no device, and carries no data.
        return sorted({(it.transport.decode(), it.device.decode()) for it in lanes if it.device})

    def put(self, region: Region, ranges: RangeArray) -> "array[int]":
        """Starts the puts, and returns their requests. Only a later flush confirms delivery."""
        source, key = self._worker.context.pool.address, self._key(region.key)
        if native := self._ucx.native:
            requests = array("q", [0]) * len(ranges)
            started = native.call.kv_put(
                native.ucp,
                self.handle,
                key,
                self._put_params,
                source,
                region.address,
                ranges.ctypes.data,
                len(ranges),
                requests.buffer_info()[0],
            )
            self._check_put(started)
            return requests[:started]
        requests = array("q")
        for offset, target, size in ranges.tolist():
            request = self._ucx.call.ucp_put_nbx(
                self.handle, source + offset, size, region.address + target, key, self._put_params
            )
            self._check_put(request)
            requests.append(request)
        return requests

    def read_byte(self, region: Region, offset: int) -> int:
        """Starts a read of the remote pool, and returns its request."""
        address, key = region.address + offset, self._key(region.key)
        params = byref(abi.request_params())
        return int(
            self._ucx.call.ucp_get_nbx(self.handle, self._read_byte, 1, address, key, params)
        )

    def flush(self) -> int:
        return int(self._ucx.call.ucp_ep_flush_nbx(self.handle, byref(abi.request_params())))

    def close(self) -> None:
        """Force-closes the endpoint, dropping the puts that have not been sent."""
        params = abi.request_params(flags=abi.CLOSE_FORCE)
        request = self._ucx.call.ucp_ep_close_nbx(self.handle, byref(params))
        with contextlib.suppress(TransferError):
            while not self._worker.finished(request, "close"):
                self._ucx.call.ucp_worker_progress(self._worker.handle)
                time.sleep(0)
        for key in self._keys.values():
            self._ucx.call.ucp_rkey_destroy(key)

    def _check_put(self, status: int) -> None:
        if status == abi.CANCELED and not self.failure:
            raise TransferError(
                "UCX could only emulate a put to that pool, which --require-lane or "
                "UCX_PROTO_EMULATION_ENABLE forbids"
            )
        self._ucx.check(status, "put")

    def _key(self, packed: bytes) -> c_void_p:
        if packed not in self._keys:
            key = c_void_p()
            status = self._ucx.call.ucp_ep_rkey_unpack(self.handle, packed, byref(key))
            self._ucx.check(status, "use the remote pool's key")
            self._keys[packed] = key
        return self._keys[packed]

    def _on_failure(self, _argument: int, _endpoint: int, status: int) -> None:
        self.failure = self._ucx.describe(status)
