"""Builds a server's role over its engine, wherever that runs. Importing this imports torch."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cli.launch.settings import LaunchSettings
from common.errors import RequestFailure, StartupError
from common.latency.costs import StepCosts
from common.security.access import Dialer
from common.server.host import Host, Services
from common.settings import DecodeSettings
from decode_server.leases import LeaseTable
from decode_server.server import DecodeServer
from decode_server.wait_queue import WaitQueue
from engine.client import EngineClient, StartEngine, Watchdog
from engine.config import ModelInfo
from engine.models.lora import AdapterFiles
from engine.output import CacheEvent
from load_balancer.discovery import Source
from prefill_server.adapter_sync import AdapterSync
from prefill_server.server import Frontend, Peers, PrefillServer
from prefill_server.shared_state import SharedState
from serving.adapters import AdapterRegistry, read_adapter
from serving.core import ServerCore
from serving.ranks import RankCallbacks, Ranks
from serving.tiers.rank import block_keys
from serving.tiers.tiers import TierEvents, Tiers
from serving.weights.served import ServedWeights

StartupAdapters = list[tuple[str, AdapterFiles]]  # of --lora, until they are installed


class Backend(Protocol):
    """A loaded model, in this process or in the engine's own."""

    @property
    def model(self) -> ModelInfo: ...
    @property
    def costs(self) -> StepCosts: ...
    @property
    def frontend(self) -> Frontend: ...
    @property
    def watchdog(self) -> Watchdog: ...
    @property
    def start_engine(self) -> StartEngine: ...
    @property
    def transfer_service(self) -> Services | None:
        """For KV over gRPC, once the ranks are open."""

    def open_ranks(self, callbacks: RankCallbacks) -> Ranks: ...


@dataclass(frozen=True, kw_only=True)
class Wiring:
    settings: LaunchSettings
    backend: Backend
    host: Host
    worker_index: int = 0  # among the API workers

    def build_prefill(
        self, source: Source, shared: SharedState | None = None
    ) -> tuple[ServerCore, PrefillServer]:
        core, server, prefill = (
            self._core(self._engine()),
            self.settings.server,
            self.settings.prefill,
        )
        assert prefill
        peers = Peers(source=source, dialer=Dialer(server), required_lane=server.require_lane)
        frontend = self.backend.frontend
        return core, PrefillServer(prefill, core, frontend=frontend, peers=peers, shared=shared)

    def build_decode(self, settings: DecodeSettings) -> tuple[ServerCore, DecodeServer]:
        engine = self._engine()
        leases = LeaseTable(engine.release, settings.lease_timeout)
        wait_queue = WaitQueue(asyncio.get_running_loop().time)
        core = self._core(engine, leases=leases, wait_queue=wait_queue)
        if settings.data_port and "ucx" not in core.ranks.info.endpoints:
            self.host.grpc.add(settings.data_port, "--data-port")
        return core, DecodeServer(
            settings,
            core,
            leases=leases,
            wait_queue=wait_queue,
            why_weights_are_fixed=self.host.why_weights_are_fixed,
        )

    def _engine(self) -> EngineClient:
        return EngineClient(
            self.backend.model.scheduler,
            self.backend.start_engine,
            watchdog=self.backend.watchdog,
            step_timeout_s=self.settings.server.step_timeout,
            report_crash=self.host.report,
            costs=self.backend.costs,
            ids=itertools.count(self.worker_index, self.settings.api_workers),
        )

    def _core(
        self,
        engine: EngineClient,
        *,
        leases: LeaseTable | None = None,
        wait_queue: WaitQueue | None = None,
    ) -> ServerCore:
        model, telemetry, events = self.backend.model, self.host.telemetry, TierEvents()

        weights = ServedWeights(model)

        async def may_write(epoch: int, blocks: list[int]) -> bool:
            return leases is not None and leases.may_write(epoch, blocks)

        def on_evicted(tier: str, keys: Sequence[str]) -> None:
            if evicted := list(weights.from_tier_keys(block_keys(keys))):
                events.publish((tier, CacheEvent("removed", evicted)))

        ranks = self.backend.open_ranks(
            RankCallbacks(
                may_write=may_write,
                on_loss=engine.fail,
                on_tier_error=lambda tier: telemetry.tier_errors.labels(tier).inc(),
                on_evicted=on_evicted,
            )
        )
        tiers = Tiers(
            engine=engine,
            ranks=ranks,
            weights=weights,
            block_bytes=model.kv_layout.block_bytes,
            events=events,
            telemetry=telemetry,
            on_room=(lambda: None) if wait_queue is None else wait_queue.note_room,
        )
        max_loras = self.settings.engine.max_loras
        return ServerCore(
            model=model,
            weights=weights,
            engine=engine,
            ranks=ranks,
            tiers=tiers,
            adapters=AdapterRegistry(engine, model_name=model.name, max_loras=max_loras),
            telemetry=telemetry,
        )


def read_adapters(flags: Sequence[str]) -> StartupAdapters:
    adapters = []
    for name, _, path in (flag.partition("=") for flag in flags):
        try:
            adapters.append((name, read_adapter(path)))
        except ValueError as error:
            raise StartupError(f"--lora {name}: {error}") from None
    return adapters


async def install_adapters(
    adapters: StartupAdapters, registry: AdapterRegistry, sync: AdapterSync | None
) -> None:
    """Empties `adapters`. With `sync`, decode nodes get them on demand."""
    while adapters:
        name, files = adapters.pop(0)
        try:
            adapter = await registry.install(name, files, beside_other_versions=False)
        except RequestFailure as failure:
            raise StartupError(f"--lora: {failure}") from None
        registry.select(adapter)
        if sync:
            is_in_use = partial(registry.is_in_use, adapter.digest)
            sync.send_on_demand(name, adapter.digest, files=files, is_in_use=is_in_use)
