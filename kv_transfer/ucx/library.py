"""Finds and loads UCX, and registers a pool with it."""

import ctypes
import importlib.util
import ipaddress
import os
import re
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from common.addresses import Address
from kv_transfer.interface import Pool, Region, TransferError
from kv_transfer.ucx import abi

SONAME = "libucp.so.0"

# Read by UCX as it loads. An operator's own values win.
ENVIRONMENT = {
    "UCX_TCP_TX_SEG_SIZE": "128K",  # puts over TCP travel in segments, of 8K by default
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_TCP_CM_REUSEADDR": "y",  # a restarted node can listen on its old port at once
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_HANDLE_ERRORS": "none",  # signals are the server's to handle
    "UCX_DEBUG_SIGNO": "0",
    "UCX_LOG_FILE": "stderr",
}


def rdma_cards() -> list[str]:
    return sorted(card.name for card in Path("/sys/class/infiniband").glob("*"))


class Ucx:
    """A loaded library. Its functions are attributes of `call`."""

    def __init__(self, path: str | None = None) -> None:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        failures = []
        for self.path in [path] if path else _candidates():
            try:
                self.call = ctypes.CDLL(self.path)
                for name, (result, *arguments) in abi.SIGNATURES.items():
                    function = getattr(self.call, name)
                    function.restype, function.argtypes = result, arguments
            except (OSError, AttributeError) as error:
                failures.append(str(error))
            else:
                self.version: str = self.call.ucp_get_version_string().decode()
                return
        raise TransferError(f"UCX does not load: {'; '.join(failures)}")

    def lanes(self) -> list[str]:
        """The lanes usable on this machine, parsed from printed info: UCX has no query for them."""
        libc, handle = ctypes.CDLL(None), c_void_p()
        params = abi.context_params(features=abi.FEATURE_RMA)
        status = self.call.ucp_init_version(*abi.API_VERSION, byref(params), None, byref(handle))
        self.check(status, "start")
        text = ctypes.create_string_buffer(1 << 20)
        libc.fmemopen.restype = c_void_p
        stream = c_void_p(libc.fmemopen(text, c_size_t(len(text) - 1), b"w"))
        self.call.ucp_context_print_info(handle, stream)
        libc.fclose(stream)
        self.call.ucp_cleanup(handle)
        return re.findall(r"resource +\d+ *:.* (\S+/\S+)$", text.value.decode(), re.MULTILINE)

    def describe(self, status: int) -> str:
        return str(self.call.ucs_status_string(status).decode().lower())

    def check(self, status: int, doing: str) -> None:
        if status < 0:
            raise TransferError(f"UCX could not {doing}: {self.describe(status)}")


class AddressKind(NamedTuple):
    """The kind of address that a context's connections use: loopback or not, IPv4 or IPv6."""

    loopback: bool
    ipv6: bool

    @classmethod
    def of(cls, resolved: Address) -> "AddressKind":
        host = ipaddress.ip_address(resolved.host)
        return cls(loopback=host.is_loopback, ipv6=host.version == 6)


class Context:
    """A UCP context with the pool registered once, shared by all workers that use the pool."""

    def __init__(self, ucx: Ucx, pool: Pool, address_kind: AddressKind) -> None:
        self.ucx, self.pool = ucx, pool
        self.handle, self.memory, config = c_void_p(), c_void_p(), c_void_p()
        call = ucx.call
        pool.bind_thread()
        ucx.check(call.ucp_config_read(None, None, byref(config)), "read its settings")
        if address_kind.loopback and "UCX_NET_DEVICES" not in os.environ:
            # Otherwise each worker listens on every interface, and takes puts from any of them.
            call.ucp_config_modify(config, b"NET_DEVICES", b"lo")
        if address_kind.ipv6:
            # Otherwise UCX pairs an IPv6 address with an IPv4 interface, and corrupts its heap.
            call.ucp_config_modify(config, b"TCP_AF_PRIO", b"inet6")
        params = abi.context_params(
            features=abi.FEATURE_RMA | abi.FEATURE_WAKEUP, shared_by_threads=1
        )
        status = call.ucp_init_version(*abi.API_VERSION, byref(params), config, byref(self.handle))
        call.ucp_config_release(config)
        ucx.check(status, "start")
        attributes = abi.context_attributes(memory_types=0)
        ucx.check(call.ucp_context_query(self.handle, byref(attributes)), "list its memory types")
        if pool.on_gpu and not attributes.memory_types >> abi.MEMORY_TYPE_CUDA & 1:
            # UCX would treat the pool as host memory, and crash at the first put.
            raise TransferError(f"{ucx.path} has no CUDA: set --ucx-library or --transport grpc")
        params = abi.map_params(address=pool.address, length=pool.size_bytes)
        status = call.ucp_mem_map(self.handle, byref(params), byref(self.memory))
        ucx.check(status, "register the KV pool")

    def region(self) -> Region:
        call, buffer, size = self.ucx.call, c_void_p(), c_size_t()
        status = call.ucp_rkey_pack(self.handle, self.memory, byref(buffer), byref(size))
        self.ucx.check(status, "make the pool's key")
        key = ctypes.string_at(buffer, size.value)
        call.ucp_rkey_buffer_release(buffer)
        return Region(self.pool.address, key)


def _candidates() -> list[str]:
    """Libraries to try. The wheel's lacks RDMA, so with an RDMA card the system's comes first."""
    wheel = importlib.util.find_spec("libucx")
    bundled = [str(Path(wheel.origin).parent / "lib" / SONAME)] if wheel and wheel.origin else []
    return [SONAME, *bundled] if rdma_cards() else [*bundled, SONAME]
