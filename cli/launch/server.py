"""Runs a server's own process, from opening its ports to its exit status.

The ports open first. Whatever imports torch is imported later, on a thread, so that health checks
are answered meanwhile.
"""

import asyncio
import contextlib
import faulthandler
import importlib
import logging
from typing import TYPE_CHECKING

from cli.launch import ranks
from cli.launch.follower import run_follower
from cli.launch.gpus import count_gpus
from cli.launch.helpers import HelperRole, Helpers
from cli.launch.launchers import launched_rank
from cli.launch.settings import LaunchSettings
from cli.launch.signals import (
    StopSignals,
    collect_rarely,
    exit_with_parent,
    first_of,
    ignore_stop_signals,
    on_sigquit,
)
from common.server.host import Host
from common.tasks import in_thread
from engine.distributed.sharding import RankInfo
from load_balancer.discovery import Source

if TYPE_CHECKING:
    from cli.launch.assembly import Assembly

log = logging.getLogger(__name__)


def run_server(settings: LaunchSettings, *, source: Source, supervised: bool) -> int:
    """Every process of a server starts here. A decode node has no use for `source`."""
    helper = HelperRole.of_this_process()
    if supervised:  # A helper first reports that its server is gone.
        exit_with_parent(after_s=2 if helper else 0)
    faulthandler.enable()  # so that a crash in C still prints the Python stacks
    if helper:
        return _run_helper(settings, source, helper)
    launched = launched_rank(settings.engine.tensor_parallel)
    if launched and launched.shard.rank:
        engine, server, decode = settings.engine, settings.server, settings.decode
        return asyncio.run(run_follower(launched, engine=engine, server=server, decode=decode))
    return asyncio.run(_run(settings, source=source, launched=launched))


def _run_helper(settings: LaunchSettings, source: Source, helper: HelperRole) -> int:
    ignore_stop_signals()
    with collect_rarely():
        if helper.worker_index:
            from cli.launch.api_worker import run_api_worker

            work = run_api_worker(settings, source, helper)
        else:
            from cli.launch.engine_process import run_engine_process

            work = run_engine_process(settings, helper.sockets)
    # `asyncio.run` would wait for the threads of calls that are still running.
    return asyncio.new_event_loop().run_until_complete(work)


async def _run(settings: LaunchSettings, *, source: Source, launched: RankInfo | None) -> int:
    stop, helpers = StopSignals(), Helpers()
    host = Host(
        settings.server,
        settings.info,
        port_sharing="lead" if settings.api_workers > 1 else None,
        on_report=helpers.ask_for_reports,
    )
    on_sigquit(lambda: host.report("SIGQUIT asked for it; the server goes on"))
    grpc_address, http_address = await host.listen()
    print(f"{settings.name} listening: grpc={grpc_address} http={http_address}", flush=True)

    async def assemble(rank_info: RankInfo) -> "Assembly":
        if await in_thread(lambda: _wants_engine_process(settings)):
            await helpers.start(settings)
        await in_thread(lambda: importlib.import_module("cli.launch.assembly"))
        from cli.launch.assembly import Assembly

        assembly = Assembly(settings, host=host, helpers=helpers)
        await assembly.build(rank_info, source=source, drain=stop.ask_to_drain)
        return assembly

    log.info("loading %s", settings.engine.model)
    children = ranks.Children(1 if launched else settings.engine.tensor_parallel)
    rendezvous = contextlib.nullcontext(launched) if launched else children.rendezvous()
    try:
        with collect_rarely(), rendezvous as rank_info:
            await children.start(rank_info, settings.arguments())
            assembling = asyncio.create_task(assemble(rank_info))
            await children.watch(assembling, until=stop.drain)
        if stop.drain.done():
            return 0
        return await _serve(
            host, assembling.result(), stop=stop, grace_s=settings.server.grace_period
        )
    finally:
        helpers.kill()


def _wants_engine_process(settings: LaunchSettings) -> bool:
    if settings.server.engine_process != "auto":
        return settings.server.engine_process == "on"
    return settings.api_workers > 1 or count_gpus(settings.engine.device) > 0


async def _serve(host: Host, assembly: "Assembly", *, stop: StopSignals, grace_s: float) -> int:
    core, role = assembly.core, assembly.role
    engine = core.engine
    serving = asyncio.create_task(host.serve(role, *assembly.services))
    await first_of(serving, stop.drain, engine.died)
    if serving.done():
        serving.result()
    if not engine.died.done():
        engine.resume_for_drain()
        await first_of(asyncio.create_task(role.drain(grace_s)), stop.now, engine.died)
        await first_of(asyncio.create_task(core.tiers.finish_saving()), stop.now, engine.died)
    await role.drain(0)
    await host.stop()
    if is_clean := engine.live:
        await core.ranks.dismiss()
    await assembly.dismiss_helpers()
    await asyncio.wait([in_thread(host.telemetry.tracer.flush)], timeout=2)
    return 0 if is_clean else 1
