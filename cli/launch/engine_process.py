"""Runs the process that holds a server's engine, its model and rank 0's KV pool."""

import asyncio
import socket
from collections.abc import Sequence
from functools import partial

from cli.launch.local_backend import LocalBackend
from cli.launch.settings import LaunchSettings
from cli.launch.signals import collect_rarely, first_of, on_sigquit
from common.observability.crash_report import log_report
from common.server.grpc_forwarding import PrivateServer
from common.tasks import in_thread
from engine.distributed.sharding import RankInfo
from serving import profile
from serving.engine_process.remote_engine import serve_vision
from serving.engine_process.service import EngineService, RanksService, callbacks_to
from serving.engine_process.wire import EngineInfo, open_engine_channel


class EngineProcess:
    def __init__(self, settings: LaunchSettings, sockets: Sequence[socket.socket]) -> None:
        self._settings, self._dismissed = settings, asyncio.Event()
        self._clients = [open_engine_channel(it, peer="the server's process") for it in sockets]
        self._started: asyncio.Future[EngineInfo] = asyncio.Future()
        self._transfer_server: PrivateServer | None = None

    async def run(self) -> int:
        """Runs until the server's own process dismisses it, or is gone."""
        on_sigquit(lambda: log_report("the threads of the engine's process", []))
        main = self._clients[0]
        main.serve({"load": self._load, "exit": self._dismissed.set, "profile": profile.in_thread})
        for client in self._clients:
            client.serve({"describe": lambda: asyncio.shield(self._started)})
        await first_of(main.closed, asyncio.create_task(self._dismissed.wait()))
        if self._dismissed.is_set():
            return 0
        if self._started.done():
            log_report("the server's process is gone, so its engine exits", [])
        return 1

    async def _load(self, rank_info: RankInfo) -> None:
        with collect_rarely():
            backend = await in_thread(partial(LocalBackend, self._settings, rank_info))
        service = EngineService(self._clients, backend.start_engine, backend.watchdog)
        ranks = backend.open_ranks(callbacks_to(self._clients[0], on_loss=service.fail))
        for client in self._clients:
            RanksService(client, ranks)
        if backend.transfer_service:
            self._transfer_server = PrivateServer()
            backend.transfer_service.register(self._transfer_server.server)
            await self._transfer_server.server.start()
        vision = backend.frontend.vision
        info = EngineInfo(
            model=backend.model,
            costs=backend.costs,
            ranks=ranks.info,
            vision=serve_vision(self._clients, vision) if vision else None,
            transfer_service=self._transfer_server.target if self._transfer_server else None,
        )
        self._started.set_result(info)


async def run_engine_process(settings: LaunchSettings, sockets: Sequence[socket.socket]) -> int:
    return await EngineProcess(settings, sockets).run()
