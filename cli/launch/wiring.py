"""Loads a server's model, and builds its engine and its role. Importing this imports torch."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from common.errors import RequestFailure, StartupError
from common.security.access import Dialer
from common.server.host import Host
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings
from decode_server.leases import LeaseTable
from decode_server.server import DecodeServer
from decode_server.wait_queue import WaitQueue
from engine.client import EngineClient
from engine.distributed.sharding import RankInfo
from engine.engine import Engine
from engine.executor import Executor
from engine.kernels.selector import select_device
from engine.models.lora import AdapterFiles
from engine.output import CacheEvent
from engine.startup import LoadedModel, load_model
from engine.step_timing.learner import CostLearner
from engine.structured_output.pool import GrammarPool
from engine.structured_output.sandbox import GrammarSandbox
from kv_transfer import transports
from kv_transfer.ucx.library import Ucx
from load_balancer.discovery import Source
from prefill_server.server import Frontend, Peers, PrefillServer
from serving.adapters import AdapterRegistry, read_adapter
from serving.core import ServerCore
from serving.tensor_parallel.handshake import FollowerHandle, accept_followers
from serving.tensor_parallel.leader import TPLeader
from serving.tiers.opening import check_ranks_agree, open_tiers
from serving.tiers.rank import block_keys
from serving.tiers.tiers import TierEvents, Tiers
from serving.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What takes long to load."""

    settings: EngineSettings
    server: ServerSettings
    rank_info: RankInfo
    ucx: Ucx | None
    model: LoadedModel
    tokenizer: Tokenizer
    grammar_sandbox: GrammarSandbox
    followers: list[FollowerHandle]
    adapters: list[tuple[str, AdapterFiles]]  # of --lora, until they are installed


def load_resources(
    settings: EngineSettings,
    server: ServerSettings,
    *,
    prefill: PrefillSettings | None,
    rank_info: RankInfo,
) -> Resources:
    adapters = []
    for name, _, path in (flag.partition("=") for flag in settings.lora):
        try:
            adapters.append((name, read_adapter(path)))
        except ValueError as error:
            raise StartupError(f"--lora {name}: {error}") from None
    on_gpu = select_device(settings.device).type == "cuda"
    ucx = None if prefill and prefill.local_only else transports.load_ucx(server, on_gpu=on_gpu)
    model = load_model(settings, rank_info, images=bool(prefill))
    check_ranks_agree(server, model.tp_group)
    info, vision = model.info, model.vision
    template = (prefill and prefill.chat_template) or (vision and vision.chat_template)
    tokenizer = Tokenizer(info.folder, template or None, content_as_parts=bool(vision))
    # Fine-tunes often name their end of turn only in the tokenizer.
    if (eos := tokenizer.eos_token_id) is not None and eos < info.vocab_size:
        info = replace(info, eos_token_ids=info.eos_token_ids | {eos})
    info = replace(info, scheduler=replace(info.scheduler, saves_blocks=server.has_tiers))
    return Resources(
        settings=settings,
        server=server,
        rank_info=rank_info,
        ucx=ucx,
        model=replace(model, info=info),
        tokenizer=tokenizer,
        grammar_sandbox=GrammarSandbox(tokenizer.to_json(), info.vocab_size, info.eos_token_ids),
        followers=accept_followers(model.tp_group, rank_info),
        adapters=adapters,
    )


async def build_prefill(
    resources: Resources, host: Host, *, settings: PrefillSettings, source: Source
) -> tuple[ServerCore, PrefillServer]:
    core = await _build_core(resources, host, _start_engine(resources, host))
    adapters = await _install_adapters(resources, core.adapters)
    model, server, tokenizer = resources.model, resources.server, resources.tokenizer
    frontend = Frontend(
        tokenizer=tokenizer,
        vision=model.vision,
        grammar_sandbox=resources.grammar_sandbox,
    )
    dialer = Dialer(server)
    peers = Peers(
        source=source,
        dialer=dialer,
        senders=transports.open_senders(server, resources.ucx, model.worker.storage, dialer),
        required_lane=server.require_lane,
    )
    role = PrefillServer(settings, core, frontend=frontend, peers=peers)
    for name, digest, files in adapters if not settings.local_only else ():
        is_in_use = partial(core.adapters.is_in_use, digest)
        role.adapter_sync.send_on_demand(name, digest, files=files, is_in_use=is_in_use)
    return core, role


async def build_decode(
    resources: Resources, host: Host, *, settings: DecodeSettings
) -> tuple[ServerCore, DecodeServer]:
    engine, storage = _start_engine(resources, host), resources.model.worker.storage
    leases = LeaseTable(engine.release, settings.lease_timeout)
    wait_queue = WaitQueue(asyncio.get_running_loop().time)
    core = await _build_core(
        resources, host, engine, may_write=leases.may_write, on_room=wait_queue.note_room
    )
    await _install_adapters(resources, core.adapters)

    async def may_write(epoch: int, ranges: list[tuple[int, int]]) -> bool:
        return leases.may_write(epoch, storage.layout.blocks_at(ranges))

    receivers = transports.open_receivers(
        resources.server, resources.ucx, storage, data_port=settings.data_port, may_write=may_write
    )
    if settings.data_port and "ucx" not in receivers:
        host.grpc.add(settings.data_port, "--data-port")
    return core, DecodeServer(
        settings, core, leases=leases, wait_queue=wait_queue, receivers=receivers
    )


def _start_engine(resources: Resources, host: Host) -> EngineClient:
    """Starts the engine's thread. The transports and `TPLeader` share its pool and pushes."""
    config = resources.model.info.scheduler
    executor = Executor(resources.model, [follower.steps for follower in resources.followers])
    return EngineClient(
        config,
        lambda emit, watchdog: Engine(
            config,
            executor,
            compile_grammar=GrammarPool(resources.grammar_sandbox).compile,
            emit=emit,
            watchdog=watchdog,
            calibration=resources.model.calibration,
            new_proposer=resources.model.new_proposer,
        ).start(),
        step_timeout_s=resources.server.step_timeout,
        report_crash=host.report,
        costs=CostLearner(resources.model.calibration).costs,
    )


async def _build_core(
    resources: Resources,
    host: Host,
    engine: EngineClient,
    *,
    may_write: Callable[[int, list[int]], bool] = lambda epoch, blocks: False,
    on_room: Callable[[], None] = lambda: None,
) -> ServerCore:
    model = resources.model
    ranks = TPLeader(
        model.worker.storage,
        model.worker.pushes,
        kv_heads=model.info.kv_heads,
        followers=resources.followers,
        on_loss=engine.fail,
        may_write=may_write,
    )
    adapters = AdapterRegistry(
        engine, model_name=model.info.name, max_loras=resources.settings.max_loras
    )
    return ServerCore(
        model=model.info,
        engine=engine,
        ranks=ranks,
        tiers=_open_tiers(resources, host, engine=engine, ranks=ranks, on_room=on_room),
        adapters=adapters,
        telemetry=host.telemetry,
    )


def _open_tiers(
    resources: Resources,
    host: Host,
    *,
    engine: EngineClient,
    ranks: TPLeader,
    on_room: Callable[[], None],
) -> Tiers:
    storage, events = resources.model.worker.storage, TierEvents()

    def on_evicted(tier: str, keys: Sequence[str]) -> None:
        if evicted := list(block_keys(keys)):
            events.publish((tier, CacheEvent("removed", evicted)))

    own = open_tiers(
        resources.server,
        model=resources.model.info,
        storage=storage,
        rank_info=resources.rank_info,
        on_error=lambda tier: host.telemetry.tier_errors.labels(tier).inc(),
        on_evicted=on_evicted,
    )
    return Tiers(
        own,
        engine=engine,
        ranks=ranks,
        block_bytes=storage.shape.block_bytes,
        events=events,
        telemetry=host.telemetry,
        on_room=on_room,
    )


async def _install_adapters(
    resources: Resources, registry: AdapterRegistry
) -> list[tuple[str, str, AdapterFiles]]:
    """Installs those of --lora. Returns the name, digest and files of each."""
    installed = []
    while resources.adapters:
        name, files = resources.adapters.pop(0)
        try:
            adapter = await registry.install(name, files, beside_other_versions=False)
        except RequestFailure as failure:
            raise StartupError(f"--lora: {failure}") from None
        registry.select(adapter)
        installed.append((name, adapter.digest, files))
    return installed
