"""Wires one server together, and runs it from its first port to its exit status."""

import asyncio
import contextlib
import faulthandler
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

from cli.flags import to_arguments
from cli.launch import ranks
from cli.launch.follower import follow
from cli.launch.signals import StopSignals, exit_with_parent, first_of, in_thread, on_sigquit
from common.errors import RequestFailure, StartupError
from common.security.access import Dialer
from common.server.host import Host, Role
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings
from engine.distributed.sharding import RankInfo
from engine.engine import Engine
from kv_transfer import transports
from load_balancer.discovery import Source

if TYPE_CHECKING:
    from engine.models.lora import AdapterFiles
    from engine.startup import LoadedModel
    from engine.structured_output.matcher import Grammars
    from kv_transfer.ucx.library import Ucx
    from serving.admin import FleetAdapters
    from serving.core import ServerCore
    from serving.tensor_parallel.channel import FollowerHandle
    from serving.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resources:
    ucx: "Ucx | None"
    model: "LoadedModel"
    tokenizer: "Tokenizer"
    grammars: "Grammars"
    others: "list[FollowerHandle]"
    adapters: "list[tuple[str, AdapterFiles]]"


Build = Callable[[Host, Resources, "ServerCore"], "tuple[Role, FleetAdapters | None]"]


def run_prefill(
    engine: EngineSettings,
    server: ServerSettings,
    settings: PrefillSettings,
    source: Source,
    supervised: bool,
) -> int:
    def build(host: Host, loaded: Resources, core: "ServerCore") -> "tuple[Role, FleetAdapters]":
        from prefill_server.server import Peers, PrefillServer

        dialer = Dialer(server)
        senders = transports.open_senders(server, loaded.ucx, core.model.worker.storage, dialer)
        peers = Peers(source, dialer, senders, server.require_lane)
        return (role := PrefillServer(settings, core, loaded.tokenizer, peers)), role.adapter_sync

    return asyncio.run(_run("prefill", engine, server, settings, build, supervised))


def run_decode(
    engine: EngineSettings, server: ServerSettings, settings: DecodeSettings, supervised: bool
) -> int:
    def build(host: Host, loaded: Resources, core: "ServerCore") -> tuple[Role, None]:
        from decode_server.server import DecodeServer

        pool, data_port = core.model.worker.storage, settings.data_port
        receivers = transports.open_receivers(server, loaded.ucx, pool, data_port)
        if data_port and not loaded.ucx:
            host.grpc.add(data_port, "--data-port")
        return DecodeServer(settings, core, receivers), None

    return asyncio.run(_run("decode", engine, server, settings, build, supervised))


async def _run(
    name: str,
    settings: EngineSettings,
    server: ServerSettings,
    own: PrefillSettings | DecodeSettings,
    build: Build,
    supervised: bool,
) -> int:
    if supervised:
        exit_with_parent()
    faulthandler.enable()  # A crash in C still leaves the stacks.
    if (rank_info := ranks.launched_rank(settings.tensor_parallel)) and rank_info.shard.rank:
        node = own if isinstance(own, DecodeSettings) else None
        return await follow(rank_info, settings, server, node)
    stop, model_name = StopSignals(), settings.served_model_name or settings.model
    host = Host(server, {"role": name, "model": model_name, "version": version("kvrelay")})
    on_sigquit(lambda: host.report("SIGQUIT asked for it; the server goes on"))
    grpc_address, http_address = await host.listen()
    print(f"{name} listening: grpc={grpc_address} http={http_address}", flush=True)

    log.info("loading %s", settings.model)
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)  # Collecting as torch is imported would add seconds to the start.
    children = ranks.Children(1 if rank_info else settings.tensor_parallel)
    with contextlib.nullcontext(rank_info) if rank_info else children.meeting() as place:
        await children.start(place, [name, *to_arguments(settings, server, own)])
        loading = in_thread(lambda: _load(settings, server, own, place))
        await children.watch(loading, until=stop.drain)
    if stop.drain.done():
        return 0
    core = await _start(loaded := loading.result(), settings, server, host)
    role, fleet_adapters = build(host, loaded, core)
    loaded.adapters.clear()
    gc.freeze()  # Or each full collection walks all of torch, and every stream stutters.
    gc.set_threshold(*thresholds)
    return await _serve(host, core, role, fleet_adapters, stop, server.grace_period)


def _load(
    settings: EngineSettings,
    server: ServerSettings,
    own: PrefillSettings | DecodeSettings,
    rank_info: RankInfo,
) -> Resources:
    """The slow part, torch's import included, which runs on a thread while probes are answered."""
    from engine.startup import load_model
    from engine.structured_output.matcher import Grammars
    from serving.adapters import read_adapter
    from serving.tensor_parallel import channel
    from serving.tokenizer import Tokenizer

    adapters = []
    for name, _, path in (given.partition("=") for given in settings.lora):
        try:
            adapters.append((name, read_adapter(path)))
        except ValueError as error:
            raise StartupError(f"--lora {name}: {error}") from None
    front = own if isinstance(own, PrefillSettings) else None
    ucx = None if front and front.local_only else transports.load_ucx(server)
    model = load_model(settings, rank_info, images=bool(front))
    usual = model.vision.chat_template if model.vision else None
    tokenizer = Tokenizer(
        model.folder, (front.chat_template if front else None) or usual, bool(model.vision)
    )
    grammars = Grammars(tokenizer.to_json(), model.vocab_size, model.eos_token_ids)
    return Resources(
        ucx, model, tokenizer, grammars, channel.gather(model.tp_group, rank_info), adapters
    )


async def _start(
    loaded: Resources, settings: EngineSettings, server: ServerSettings, host: Host
) -> "ServerCore":
    from serving.adapters import AdapterRegistry
    from serving.core import ServerCore
    from serving.tensor_parallel.leader import TPLeader

    model = loaded.model
    engine = Engine(model.scheduler, model.worker.launch, server.step_timeout, host.report)
    tp_group = TPLeader(model, loaded.others, on_loss=engine.fail)
    adapters = AdapterRegistry(model, engine, tp_group, settings.max_loras)
    engine.start()
    for name, files in loaded.adapters:
        try:
            await adapters.load(name, files)
        except RequestFailure as failure:
            raise StartupError(f"--lora: {failure}") from None
    return ServerCore(model, engine, tp_group, adapters, loaded.grammars, host.telemetry)


async def _serve(
    host: Host,
    core: "ServerCore",
    role: Role,
    fleet_adapters: "FleetAdapters | None",
    stop: StopSignals,
    grace_s: float,
) -> int:
    from serving.admin import AdminService

    engine = core.engine
    admin = (
        [AdminService(engine, core.adapters, fleet_adapters, stop.ask_to_drain)]
        if host.offers_admin
        else []
    )
    serving = asyncio.create_task(host.serve(role, *admin))
    await first_of(serving, stop.drain, engine.died)
    if serving.done():
        serving.result()
    if not engine.died.done():
        engine.resume_for_good()
        await first_of(asyncio.create_task(role.drain(grace_s)), stop.now, engine.died)
    await role.drain(0)
    await host.stop()
    if engine.live:
        await core.ranks.dismiss()
    await asyncio.wait([in_thread(host.telemetry.tracer.flush)], timeout=2)
    return 0 if engine.live else 1
