"""Puts a server's own process together: its engine, its role, and its API workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from cli.launch.helpers import Helpers
from cli.launch.remote_backend import connect_backend
from cli.launch.settings import LaunchSettings
from cli.launch.wiring import Backend, Wiring, install_adapters, read_adapters
from common.errors import RequestFailure, StartupError
from common.ipc.channel import Channel
from common.server.grpc_forwarding import PrivateServer
from common.server.host import Host, Role, Services
from common.tasks import in_thread
from engine.distributed.sharding import RankInfo
from kv_transfer.interface import TransferError
from load_balancer.discovery import Source
from prefill_server.server import PrefillServer
from prefill_server.weights.api_workers import RemoteWorkerWeights, WorkerWeights
from prefill_server.weights.coordinator import WeightsCoordinator
from prefill_server.workers.main_worker import MainWorker
from prefill_server.workers.wire import Invitation, open_worker_channel
from serving.admin import AdminService
from serving.core import ServerCore
from serving.engine_process.wire import open_engine_channel
from serving.weights.switcher import WeightsAdmin

EXIT_TIMEOUT_S = 3.0


class Assembly:
    """The parts of a server, from loading the model to dismissing its helper processes."""

    core: ServerCore
    role: Role
    services: list[Services]  # besides the role's own

    def __init__(self, settings: LaunchSettings, *, host: Host, helpers: Helpers) -> None:
        self._settings, self._host, self._helpers = settings, host, helpers
        self._engine = helpers.to_engine and open_engine_channel(
            helpers.to_engine, peer="the engine's process"
        )
        self._workers = [open_worker_channel(it, peer="an API worker") for it in helpers.to_workers]
        self._private = PrivateServer() if self._workers else None

    async def build(
        self, rank_info: RankInfo, *, source: Source, drain: Callable[[], None]
    ) -> None:
        settings, host = self._settings, self._host
        adapters = await in_thread(partial(read_adapters, settings.engine.lora))
        backend = await self._load(rank_info)
        wiring, prefill = Wiring(settings=settings, backend=backend, host=host), None
        weights: WeightsAdmin
        if settings.decode:
            self.core, decode = wiring.build_decode(settings.decode)
            self.role, weights = decode, decode.weights_admin
        else:
            self.core, prefill = wiring.build_prefill(source)
            workers: list[WorkerWeights] = [
                prefill.weights,
                *map(RemoteWorkerWeights, self._workers),
            ]
            self.role, weights = prefill, WeightsCoordinator(self.core, prefill.fleet, workers)
        core, sync = self.core, prefill.adapter_sync if prefill else None
        is_local = bool(settings.prefill and settings.prefill.local_only)
        await install_adapters(adapters, core.adapters, None if is_local else sync)
        admin = AdminService(core, fleet=sync, weights=weights, drain=drain, helpers=self._channels)
        self.services = [
            *([backend.transfer_service] if backend.transfer_service else []),
            *([admin] if host.offers_admin else []),
        ]
        if prefill and self._private:
            await self._lead_workers(prefill, admin, self._private)
        for exited in self._helpers.exits:
            exited.add_done_callback(self._note_exit)
        self._helpers.note_serving()

    async def dismiss_helpers(self) -> None:
        """The workers go first, so that none takes the engine's exit for a crash."""
        self.core.engine.close()
        for exited in self._helpers.exits:
            exited.remove_done_callback(self._note_exit)
        for channels in (self._workers, [self._engine] if self._engine else []):
            for channel in channels:
                channel.notify("exit")
            if channels:
                await asyncio.wait([it.closed for it in channels], timeout=EXIT_TIMEOUT_S)

    @property
    def _channels(self) -> Sequence[Channel]:
        return [*([self._engine] if self._engine else []), *self._workers]

    async def _load(self, rank_info: RankInfo) -> Backend:
        if not self._engine:
            return await in_thread(partial(_load_here, self._settings, rank_info))
        async with self._blaming_exits():
            await self._engine.call("load", rank_info)
            return await connect_backend(self._engine, self._settings)

    @contextlib.asynccontextmanager
    async def _blaming_exits(self) -> AsyncIterator[None]:
        """Turns a failed call of a helper into a `StartupError`."""
        try:
            yield
        except (TransferError, RequestFailure) as error:
            exits = self._helpers.exits
            ended, _ = await asyncio.wait(exits, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            raise StartupError(ended.pop().result() if ended else str(error)) from None

    async def _lead_workers(
        self, prefill: PrefillServer, admin: AdminService, private: PrivateServer
    ) -> None:
        self.role = MainWorker(
            prefill,
            workers=self._workers,
            adapters=self.core.adapters,
            registry=self._host.telemetry.registry,
        )
        for service in (admin, prefill.phases):
            service.register(private.server)
        await private.server.start()
        grpc_address, http_address = self._host.addresses
        invitation = Invitation(
            server_name=prefill.shared.server_name,
            grpc_port=grpc_address.port,
            http_port=http_address.port,
            main=private.target,
        )
        async with self._blaming_exits():
            await asyncio.gather(*(worker.call("start", invitation) for worker in self._workers))

    def _note_exit(self, exited: asyncio.Task[str]) -> None:
        if not exited.cancelled():
            self.core.engine.fail(exited.result())


def _load_here(settings: LaunchSettings, rank_info: RankInfo) -> Backend:
    from cli.launch.local_backend import LocalBackend  # A front end has no use for its imports.

    return LocalBackend(settings, rank_info)
