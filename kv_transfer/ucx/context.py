"""A KV pool, registered with UCX."""

import ctypes
import ipaddress
import logging
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

from common.addresses import Address
from kv_transfer.interface import Pool, Region, TransferError, TransportUnavailable
from kv_transfer.lanes import has_lane, is_rdma
from kv_transfer.ucx import abi
from kv_transfer.ucx.library import Ucx

log = logging.getLogger(__name__)

EMULATION_SETTING_SINCE = (1, 21)
NEEDS_GPUDIRECT = "a pool on a GPU needs GPUDirect RDMA (nvidia-peermem or dma-buf)"


class AddressKind(NamedTuple):
    """The kind of address that a context's connections use: loopback or not, IPv4 or IPv6."""

    loopback: bool = False
    ipv6: bool = False

    @classmethod
    def of(cls, resolved: Address) -> "AddressKind":
        host = ipaddress.ip_address(resolved.host)
        return cls(loopback=host.is_loopback, ipv6=host.version == 6)


class Context:
    """A UCP context with the pool registered once, shared by all workers that use the pool."""

    def __init__(
        self, ucx: Ucx, pool: Pool, *, address_kind: AddressKind, required_lane: str | None = None
    ) -> None:
        """Raises `TransportUnavailable`, and then holds nothing."""
        self.ucx, self.pool = ucx, pool
        self.handle, self.memory = c_void_p(), c_void_p()
        # Packed messages are copied by the CPU, so they need the pool in host memory.
        self.can_pack = bool(ucx.native) and not pool.on_gpu and not is_rdma(required_lane)
        self._required_lane = required_lane
        pool.bind_thread()
        try:
            settings = _settings(ucx, address_kind, required_lane)
            self.handle = ucx.start(settings, messages=self.can_pack)
            self.map_pool()
        except TransferError as error:
            self.close()
            raise TransportUnavailable(str(error)) from None

    def map_pool(self) -> None:
        self.pool.bind_thread()
        key = self._register()
        domains = self.ucx.memory_domains(self.handle)
        # A packed key starts with a bitmap of the memory domains that registered the memory.
        registered = int.from_bytes(key[:8], sys.byteorder)
        # On an RDMA lane that is not among these, UCX emulates puts by copies through the host.
        self.registered_lanes = [lane for lane, index in domains.items() if registered >> index & 1]
        if self._required_lane and is_rdma(self._required_lane):
            self._require(self._required_lane, among=list(domains))
        emulated = has_lane(domains, "rdma") and not has_lane(self.registered_lanes, "rdma")
        self.region = Region(self.pool.address, key, emulated=emulated)
        if emulated:
            log.warning("UCX emulates RDMA puts by copies through the host: %s", NEEDS_GPUDIRECT)

    def unmap_pool(self) -> None:
        """Every endpoint must have been closed."""
        if self.memory:
            self.ucx.call.ucp_mem_unmap(self.handle, self.memory)
        self.memory = c_void_p()

    def close(self) -> None:
        """Every worker must have been destroyed."""
        self.unmap_pool()
        if self.handle:
            self.ucx.call.ucp_cleanup(self.handle)
        self.handle = c_void_p()

    def _register(self) -> bytes:
        """Returns the pool's packed remote key."""
        ucx, buffer, size = self.ucx, c_void_p(), c_size_t()
        if self.pool.on_gpu and not ucx.has_cuda(self.handle):
            # UCX would treat the pool as host memory, and crash at the first put.
            raise TransferError(f"{ucx.path} has no CUDA: set --ucx-library or --transport grpc")
        params = abi.map_params(address=self.pool.address, length=self.pool.size_bytes)
        if (status := ucx.call.ucp_mem_map(self.handle, byref(params), byref(self.memory))) < 0:
            raise TransferError(
                f"UCX could not register the KV pool: {ucx.describe(status)}. "
                "RDMA pins the whole pool, so check `ulimit -l`"
            )
        status = ucx.call.ucp_rkey_pack(self.handle, self.memory, byref(buffer), byref(size))
        ucx.check(status, "make the pool's key")
        key = ctypes.string_at(buffer, size.value)
        ucx.call.ucp_rkey_buffer_release(buffer)
        return key

    def _require(self, lane: str, among: list[str]) -> None:
        if not has_lane(among, lane):
            raise TransferError(
                f"--require-lane {lane}: on this address UCX has only {', '.join(among)}"
            )
        if not has_lane(self.registered_lanes, lane):
            raise TransferError(
                f"--require-lane {lane}: the card cannot reach the KV pool, so UCX would emulate "
                f"puts by copies through the host; {NEEDS_GPUDIRECT}"
            )


def _settings(ucx: Ucx, address_kind: AddressKind, required_lane: str | None) -> dict[str, str]:
    settings = {}
    if address_kind.loopback and "UCX_NET_DEVICES" not in os.environ:
        # Otherwise each worker listens on every interface, and takes puts from any of them.
        settings["NET_DEVICES"] = "lo"
    if address_kind.ipv6:
        # Otherwise UCX pairs an IPv6 address with an IPv4 interface, and corrupts its heap.
        settings["TCP_AF_PRIO"] = "inet6"
    if is_rdma(required_lane) and ucx.release >= EMULATION_SETTING_SINCE:
        settings["PROTO_EMULATION_ENABLE"] = "n"
    return settings
