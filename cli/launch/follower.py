"""Wires together a TP rank other than rank 0, and runs it."""

import asyncio
import contextlib
import logging
import os
from typing import Any

from cli.launch.launchers import RENDEZVOUS
from cli.launch.signals import first_of, ignore_stop_signals
from common.errors import RankLost, StartupError
from common.observability.telemetry import Telemetry
from common.security.access import Dialer
from common.server.grpc_port import GrpcPort
from common.settings import DecodeSettings, EngineSettings, ServerSettings
from common.tasks import in_thread
from engine.distributed.sharding import RankInfo
from kv_transfer import transports
from kv_transfer.grpc_transport import GrpcReceiver
from kv_transfer.interface import Receiver


async def run_follower(
    rank_info: RankInfo,
    *,
    engine: EngineSettings,
    server: ServerSettings,
    decode: DecodeSettings | None,
) -> int:
    """Runs until rank 0 exits. It ignores signals, because rank 0 drains for all ranks."""
    ignore_stop_signals()
    if server.log_level != "debug":
        logging.disable(logging.INFO)
    try:
        return await _follow(rank_info, engine=engine, server=server, decode=decode)
    except StartupError as error:
        if RENDEZVOUS not in os.environ:
            raise
        with contextlib.suppress(OSError):
            print(error, flush=True)  # Rank 0 reports it, so that the user gets one message.
        return 1


async def _follow(
    rank_info: RankInfo,
    *,
    engine: EngineSettings,
    server: ServerSettings,
    decode: DecodeSettings | None,
) -> int:
    from engine.executor import follow_steps
    from engine.kernels.selector import select_device
    from engine.startup import load_model
    from serving.tensor_parallel.follower import TPFollower
    from serving.tensor_parallel.handshake import join_leader
    from serving.tiers.opening import check_ranks_agree, open_tiers

    # The receivers must listen before this rank can join, and they ask rank 0 about each write.
    joined: asyncio.Future[TPFollower] = asyncio.Future()

    async def may_write(epoch: int, ranges: list[tuple[int, int]]) -> bool:
        return await (await asyncio.shield(joined)).may_write(epoch, ranges)

    ucx = transports.load_ucx(server, on_gpu=select_device(engine.device).type == "cuda")
    model = load_model(engine, rank_info)
    check_ranks_agree(server, model.tp_group)
    storage = model.worker.storage
    tiers = open_tiers(server, model=model.info, storage=storage, rank_info=rank_info)
    senders = {} if decode else transports.open_senders(server, ucx, storage, Dialer(server))
    receivers: dict[str, Receiver] = {}
    endpoints: dict[str, Any] = {}
    if decode:
        data_port = decode.data_port and decode.data_port + rank_info.local.rank
        receivers = transports.open_receivers(
            server, ucx, storage, data_port=data_port, may_write=may_write
        )
        ports = {name: receiver.port for name, receiver in receivers.items()}
        if isinstance(by_grpc := receivers.get("grpc"), GrpcReceiver):
            grpc_port = GrpcPort(server, "decode", Telemetry(server, "decode"))
            ports["grpc"] = grpc_port.add(by_grpc.port, "--data-port")
            by_grpc.register(grpc_port.server)
            await grpc_port.server.start()
        for name, receiver in receivers.items():
            endpoints[name] = {
                "host": decode.advertise_host,
                "port": ports[name],
                "address": receiver.region.address,
                "key": receiver.region.key.hex(),
                "emulated": receiver.region.emulated,
            }
    steps, calls = join_leader(model.tp_group, rank_info, endpoints)
    follower = TPFollower(
        calls,
        storage=storage,
        pushes=model.worker.pushes,
        shard=rank_info.shard,
        kv_heads=model.info.kv_heads,
        senders=senders,
        receivers=receivers,
        more_handlers=tiers.handlers(),
    )
    joined.set_result(follower)
    stepping: asyncio.Future[None] = in_thread(
        lambda: follow_steps(model, steps, follower.note_pushed)
    )
    await first_of(stepping, follower.channel.closed)
    if stepping.done() and not isinstance(stepping.exception(), RankLost):
        stepping.result()
    return 0 if follower.dismissed else 1
