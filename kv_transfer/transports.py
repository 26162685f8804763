"""Sets up the transports that `--transport` asks for and this machine has, best first."""

import logging

from common.addresses import Address
from common.errors import StartupError
from common.security.access import Dialer
from common.settings import ServerSettings
from kv_transfer.grpc_transport import GrpcReceiver, GrpcSender, MayWrite
from kv_transfer.interface import Pool, Receiver, Sender, TransferError
from kv_transfer.lanes import has_lane
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.receiver import UcxReceiver
from kv_transfer.ucx.sender import UcxSender

log = logging.getLogger(__name__)


def load_ucx(settings: ServerSettings) -> Ucx | None:
    if settings.transport == "grpc":
        if settings.require_lane:
            raise StartupError("--require-lane names a lane of UCX, but --transport is grpc")
        log.info("KV moves over gRPC")
        return None
    try:
        ucx = Ucx(settings.ucx_library)
        if (wanted := settings.require_lane) and not has_lane(lanes := ucx.lanes(), wanted):
            raise TransferError(
                f"--require-lane {wanted}: {ucx.path} has only {', '.join(lanes)}. "
                "`kvrelay doctor` says what to change"
            )
    except TransferError as error:
        if settings.transport == "ucx" or settings.ucx_library or settings.require_lane:
            raise StartupError(str(error)) from None
        log.warning("KV moves over gRPC, which is slower, because %s", error)
        return None
    log.info("loaded UCX %s from %s", ucx.version, ucx.path)
    return ucx


def open_senders(
    settings: ServerSettings, ucx: Ucx | None, pool: Pool, dialer: Dialer | None = None
) -> dict[str, Sender]:
    senders: dict[str, Sender] = {"ucx": UcxSender(ucx, pool)} if ucx else {}
    if settings.transport != "ucx" and not settings.require_lane:
        senders["grpc"] = GrpcSender(pool, dialer or Dialer(settings))
    return senders


def open_receivers(
    settings: ServerSettings, ucx: Ucx | None, pool: Pool, *, data_port: int, may_write: MayWrite
) -> dict[str, Receiver]:
    """Without UCX, the caller's gRPC server must also listen on `data_port`, unless that is 0.

    Only the gRPC receiver can ask `may_write`: UCX's puts are one-sided.
    """
    receivers: dict[str, Receiver] = {}
    if ucx:
        try:
            receivers["ucx"] = UcxReceiver(ucx, pool, Address(settings.host, data_port))
        except TransferError as error:
            raise StartupError(str(error)) from None
    if settings.transport != "ucx":
        receivers["grpc"] = GrpcReceiver(pool, port=0 if ucx else data_port, may_write=may_write)
    return receivers
