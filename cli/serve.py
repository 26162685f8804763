"""Wires one server together, and runs it from its first port to its exit status."""

import asyncio
import faulthandler
import gc
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

from cli.lifetime import StopSignals, exit_with_parent, first_of, in_thread, on_sigquit
from common.access import Dialer
from common.hosting import Host, Role
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings
from engine.loop import Engine
from kv_transfer import transports
from load_balancer.discovery import Source
from serving.admin import Admin

if TYPE_CHECKING:
    from engine.loading import LoadedModel

log = logging.getLogger(__name__)

# Does the slow part on a thread, torch's import included, while probes are answered. What it
# returns finishes the job on the event loop.
Load = Callable[[], tuple["LoadedModel", Callable[[Host, Engine], Role]]]


def prefill(
    engine_settings: EngineSettings,
    server: ServerSettings,
    settings: PrefillSettings,
    source: Source,
    supervised: bool,
) -> int:
    def load() -> tuple["LoadedModel", Callable[[Host, Engine], Role]]:
        from engine.grammar import Grammars
        from engine.loading import load_model
        from engine.tokenizer import Tokenizer
        from prefill_server.server import Peers, PrefillServer

        ucx, dialer = None if settings.local_only else transports.load_ucx(server), Dialer(server)
        model = load_model(engine_settings)
        tokenizer = Tokenizer(model.folder, settings.chat_template)
        grammars = Grammars(tokenizer.to_json(), model.vocab_size, model.eos_token_ids)
        senders = transports.open_senders(server, ucx, model.worker.pool, dialer)
        peers = Peers(source, dialer, senders, server.require_lane)
        return model, lambda host, engine: PrefillServer(
            settings, model, engine, tokenizer, grammars, peers, host.telemetry
        )

    return asyncio.run(_run("prefill", engine_settings, server, load, supervised))


def decode(
    engine_settings: EngineSettings,
    server: ServerSettings,
    settings: DecodeSettings,
    supervised: bool,
) -> int:
    def load() -> tuple["LoadedModel", Callable[[Host, Engine], Role]]:
        from decode_server.server import DecodeServer
        from engine.grammar import Grammars
        from engine.loading import load_model
        from engine.tokenizer import Tokenizer

        ucx = transports.load_ucx(server)
        model = load_model(engine_settings)
        tokenizer = Tokenizer(model.folder)
        grammars = Grammars(tokenizer.to_json(), model.vocab_size, model.eos_token_ids)
        receivers = transports.open_receivers(server, ucx, model.worker.pool, settings.data_port)

        def finish(host: Host, engine: Engine) -> Role:
            if settings.data_port and not ucx:
                host.add_grpc_port(settings.data_port, "--data-port")
            return DecodeServer(settings, model, engine, grammars, receivers, host.telemetry)

        return model, finish

    return asyncio.run(_run("decode", engine_settings, server, load, supervised))


async def _run(
    name: str, engine_settings: EngineSettings, server: ServerSettings, load: Load, supervised: bool
) -> int:
    stop = StopSignals()
    if supervised:
        exit_with_parent()
    model_name = engine_settings.served_model_name or engine_settings.model
    host = Host(server, {"role": name, "model": model_name, "version": version("kvrelay")})
    on_sigquit(lambda: host.report("SIGQUIT asked for it; the server goes on"))
    faulthandler.enable()  # A crash in C still leaves the stacks.
    grpc_address, http_address = await host.listen()
    print(f"{name} listening: grpc={grpc_address} http={http_address}", flush=True)

    log.info("loading %s", engine_settings.model)
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)  # Collecting as torch is imported would add seconds to the start.
    loading = in_thread(load)
    await first_of(loading, stop.drain)
    if stop.drain.done():
        return 0
    model, finish = loading.result()
    engine = Engine(model.scheduler, model.worker.launch, server.step_timeout, host.report)
    engine.start()
    role = finish(host, engine)
    gc.freeze()  # Or each full collection walks all of torch, and every stream stutters.
    gc.set_threshold(*thresholds)

    admin = [Admin(engine, stop.ask_to_drain)] if host.offers_admin else []
    serving = asyncio.create_task(host.serve(role, *admin))
    await first_of(serving, stop.drain, engine.died)
    if serving.done():
        serving.result()
    if not engine.died.done():
        engine.resume_for_good()
        await first_of(asyncio.create_task(role.drain(server.grace_period)), stop.now, engine.died)
    await role.drain(0)
    await host.stop()
    await asyncio.wait([in_thread(host.telemetry.tracer.flush)], timeout=2)
    return 1 if engine.died.done() else 0
