"""Sets up the transports that `--transport` asks for and this machine has, best first."""

import asyncio
import logging
from collections.abc import Mapping

from common.addresses import Address
from common.errors import StartupError
from common.security.access import Dialer
from common.settings import ServerSettings
from kv_transfer.grpc_transport import GrpcReceiver, GrpcSender, MayWrite
from kv_transfer.interface import (
    MapsPool,
    Pool,
    Receiver,
    Region,
    Sender,
    TransferError,
    TransportUnavailable,
)
from kv_transfer.lanes import has_lane
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.receiver import UcxReceiver
from kv_transfer.ucx.selector import select_ucx
from kv_transfer.ucx.sender import UcxSender

log = logging.getLogger(__name__)


def load_ucx(settings: ServerSettings, *, on_gpu: bool = False) -> Ucx | None:
    if settings.transport == "grpc":
        if settings.require_lane:
            raise StartupError("--require-lane names a lane of UCX, but --transport is grpc")
        log.info("KV moves over gRPC")
        return None
    try:
        ucx = select_ucx(settings.ucx_library, on_gpu=on_gpu)
        if (wanted := settings.require_lane) and not has_lane(lanes := ucx.lanes(), wanted):
            raise TransferError(
                f"--require-lane {wanted}: {ucx.path} has only {', '.join(lanes)}. "
                "`kvrelay doctor` says what to change"
            )
    except TransferError as error:
        if _needs_ucx(settings) or settings.ucx_library:
            raise StartupError(str(error)) from None
        log.warning("KV moves over gRPC, which is slower, because %s", error)
        return None
    log.info("loaded UCX %s from %s", ucx.version, ucx.path)
    return ucx


def open_senders(
    settings: ServerSettings, ucx: Ucx | None, pool: Pool, dialer: Dialer | None = None
) -> dict[str, Sender]:
    senders: dict[str, Sender] = {}
    if ucx:
        try:
            senders["ucx"] = UcxSender(ucx, pool, required_lane=settings.require_lane)
        except TransportUnavailable as error:
            raise StartupError(str(error)) from None
    if not _needs_ucx(settings):
        senders["grpc"] = GrpcSender(pool, dialer or Dialer(settings))
    return senders


def open_receivers(
    settings: ServerSettings, ucx: Ucx | None, pool: Pool, *, data_port: int, may_write: MayWrite
) -> dict[str, Receiver]:
    """The caller's gRPC server must also listen on the gRPC receiver's `port`, unless that is 0.

    Only the gRPC receiver can ask `may_write`: UCX's puts are one-sided.
    """
    receivers: dict[str, Receiver] = {}
    if ucx:
        try:
            receivers["ucx"] = UcxReceiver(
                ucx,
                pool,
                address=Address(settings.host, data_port),
                required_lane=settings.require_lane,
            )
        except TransferError as error:
            if _needs_ucx(settings) or not isinstance(error, TransportUnavailable):
                raise StartupError(str(error)) from None
            log.warning("KV moves over gRPC, which is slower, because %s", error)
    if settings.transport != "ucx":
        port = 0 if "ucx" in receivers else data_port
        receivers["grpc"] = GrpcReceiver(pool, port=port, may_write=may_write)
    return receivers


def _needs_ucx(settings: ServerSettings) -> bool:
    return settings.transport == "ucx" or bool(settings.require_lane)


class PoolMappings:
    """One rank's transports that register its pool. They let go of it while the server sleeps."""

    def __init__(self, senders: Mapping[str, Sender], receivers: Mapping[str, Receiver]) -> None:
        self._receivers = receivers
        ends = [*senders.values(), *receivers.values()]
        self._ends = [end for end in ends if isinstance(end, MapsPool)]

    async def unmap_pool(self) -> None:
        for end in self._ends:
            await end.unmap_pool()

    async def map_pool(self) -> dict[str, Region]:
        """Returns each receiver's new region."""
        for end in self._ends:
            await asyncio.to_thread(end.map_pool)
        return {name: receiver.region for name, receiver in self._receivers.items()}
