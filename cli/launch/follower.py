"""Wires together a rank after the first, and runs it."""

import contextlib
import logging
import os
import signal
from typing import TYPE_CHECKING

from cli.launch.ranks import RENDEZVOUS
from cli.launch.signals import first_of, in_thread
from common.errors import RankLost, StartupError
from common.observability.telemetry import Telemetry
from common.security.access import Dialer
from common.server.grpc_port import GrpcPort
from common.settings import DecodeSettings, EngineSettings, ServerSettings
from engine.distributed.sharding import RankInfo
from kv_transfer import transports
from kvrelay.v1.transfer_pb2_grpc import add_TransferServiceServicer_to_server

if TYPE_CHECKING:
    from kv_transfer.interface import Receiver


async def follow(
    rank_info: RankInfo, engine: EngineSettings, server: ServerSettings, node: DecodeSettings | None
) -> int:
    """Runs a rank after the first, until rank 0 exits. That drains for all of them."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    if server.log_level != "debug":
        logging.disable(logging.INFO)
    try:
        return await _follow(rank_info, engine, server, node)
    except StartupError as error:
        if RENDEZVOUS not in os.environ:
            raise
        with contextlib.suppress(OSError):
            print(error, flush=True)  # for rank 0 to report, so that there is one message
        return 1


async def _follow(
    rank_info: RankInfo, engine: EngineSettings, server: ServerSettings, node: DecodeSettings | None
) -> int:
    from engine.startup import load_model
    from serving.tensor_parallel import channel
    from serving.tensor_parallel.follower import Follower

    ucx, model = transports.load_ucx(server), load_model(engine, rank_info)
    pool, endpoints = model.worker.storage, {}
    senders = {} if node else transports.open_senders(server, ucx, pool, Dialer(server))
    receivers: dict[str, Receiver] = {}
    if node:
        data_port = node.data_port and node.data_port + rank_info.local.rank
        receivers = transports.open_receivers(server, ucx, pool, data_port)
        if receiver := receivers.get("grpc"):
            port = GrpcPort(server, "decode", Telemetry(server, "decode"))
            receiver.port = port.add(receiver.port, "--data-port")
            add_TransferServiceServicer_to_server(receiver, port.server)
            await port.server.start()
        for name, it in receivers.items():
            endpoints[name] = {"host": node.advertise_host, "port": it.port}
            endpoints[name] |= {"address": it.region.address, "key": it.region.key.hex()}
    steps, calls = channel.join(model.tp_group, rank_info, endpoints)
    follower = Follower(model, calls, senders, receivers)
    await first_of(stepping := in_thread(lambda: follower.follow(steps)), follower.calls.closed)
    if stepping.done() and not isinstance(stepping.exception(), RankLost):
        stepping.result()
    return 0 if follower.dismissed else 1
