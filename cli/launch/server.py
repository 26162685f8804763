"""Runs one server process, from opening its ports to its exit status.

The ports open first. Whatever imports torch is imported later, on the thread that loads the model,
so that health checks are answered meanwhile.
"""

import asyncio
import contextlib
import faulthandler
import gc
import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

from cli.flags import to_arguments
from cli.launch import ranks
from cli.launch.follower import run_follower
from cli.launch.signals import StopSignals, exit_with_parent, first_of, in_thread, on_sigquit
from common.server.host import Host, Role
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings
from load_balancer.discovery import Source

if TYPE_CHECKING:
    from cli.launch.wiring import Resources
    from serving.adapter_admin import FleetAdapters
    from serving.core import ServerCore

log = logging.getLogger(__name__)

Built = tuple["ServerCore", Role, "FleetAdapters | None"]


def run_prefill(
    engine: EngineSettings,
    server: ServerSettings,
    settings: PrefillSettings,
    source: Source,
    supervised: bool,
) -> int:
    async def build(resources: "Resources", host: Host) -> Built:
        from cli.launch.wiring import build_prefill

        core, role = await build_prefill(resources, host, settings=settings, source=source)
        return core, role, role.adapter_sync

    return asyncio.run(_run(engine, server, settings, build=build, supervised=supervised))


def run_decode(
    engine: EngineSettings, server: ServerSettings, settings: DecodeSettings, supervised: bool
) -> int:
    async def build(resources: "Resources", host: Host) -> Built:
        from cli.launch.wiring import build_decode

        core, role = await build_decode(resources, host, settings=settings)
        return core, role, None

    return asyncio.run(_run(engine, server, settings, build=build, supervised=supervised))


async def _run(
    engine: EngineSettings,
    server: ServerSettings,
    settings: PrefillSettings | DecodeSettings,
    *,
    build: Callable[["Resources", Host], Awaitable[Built]],
    supervised: bool,
) -> int:
    if supervised:
        exit_with_parent()
    faulthandler.enable()  # so that a crash in C still prints the Python stacks
    prefill = settings if isinstance(settings, PrefillSettings) else None
    if (launched := ranks.launched_rank(engine.tensor_parallel)) and launched.shard.rank:
        decode = settings if isinstance(settings, DecodeSettings) else None
        return await run_follower(launched, engine=engine, server=server, decode=decode)
    name, model_name = "prefill" if prefill else "decode", engine.served_model_name or engine.model
    stop = StopSignals()
    host = Host(server, {"role": name, "model": model_name, "version": version("kvrelay")})
    on_sigquit(lambda: host.report("SIGQUIT asked for it; the server goes on"))
    grpc_address, http_address = await host.listen()
    print(f"{name} listening: grpc={grpc_address} http={http_address}", flush=True)

    def load() -> "Resources":
        from cli.launch.wiring import load_resources

        return load_resources(engine, server, prefill=prefill, rank_info=rank_info)

    log.info("loading %s", engine.model)
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)  # Garbage collection during torch's import would cost seconds.
    children = ranks.Children(1 if launched else engine.tensor_parallel)
    with contextlib.nullcontext(launched) if launched else children.rendezvous() as rank_info:
        await children.start(rank_info, [name, *to_arguments(engine, server, settings)])
        await children.watch(loading := in_thread(load), until=stop.drain)
    if stop.drain.done():
        return 0
    built = await build(loading.result(), host)
    gc.freeze()  # Otherwise each full collection walks all of torch, and every stream stutters.
    gc.set_threshold(*thresholds)
    return await _serve(host, built, stop=stop, grace_s=server.grace_period)


async def _serve(host: Host, built: Built, *, stop: StopSignals, grace_s: float) -> int:
    from serving.admin import AdminService

    core, role, fleet_adapters = built
    engine = core.engine
    admin = AdminService(core, fleet=fleet_adapters, drain=stop.ask_to_drain)
    serving = asyncio.create_task(host.serve(role, *([admin] if host.offers_admin else [])))
    await first_of(serving, stop.drain, engine.died)
    if serving.done():
        serving.result()
    if not engine.died.done():
        engine.resume_for_drain()
        await first_of(asyncio.create_task(role.drain(grace_s)), stop.now, engine.died)
        await first_of(asyncio.create_task(core.tiers.finish_saving()), stop.now, engine.died)
    await role.drain(0)
    await host.stop()
    if engine.live:
        await core.ranks.dismiss()
    await asyncio.wait([in_thread(host.telemetry.tracer.flush)], timeout=2)
    return 0 if engine.live else 1
