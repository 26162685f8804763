"""Runs an API worker other than the main one."""

import asyncio
import logging
from dataclasses import replace

from cli.launch.helpers import HelperRole
from cli.launch.remote_backend import connect_backend
from cli.launch.settings import LaunchSettings
from cli.launch.signals import collect_rarely, first_of, on_sigquit
from cli.launch.wiring import Wiring
from common.server.grpc_forwarding import Forwarder
from common.server.host import Host
from common.tasks import in_thread
from kvrelay.v1 import admin_pb2
from load_balancer.discovery import Source
from prefill_server.workers.remote_state import MainConnection
from prefill_server.workers.wire import Invitation, open_worker_channel
from prefill_server.workers.worker import ApiWorker
from serving import profile
from serving.engine_process.wire import open_engine_channel

# The main worker logs the same lines.
REPEATED_LOGS = (
    "common.server.host",
    "load_balancer",
    "prefill_server.routing.connections",
    "prefill_server.server",
)


class WorkerProcess:
    def __init__(self, settings: LaunchSettings, source: Source, role: HelperRole) -> None:
        self._settings, self._source, self._index = settings, source, role.worker_index
        self._engine = open_engine_channel(role.sockets[0], peer="the engine's process")
        self._main = MainConnection(open_worker_channel(role.sockets[1], peer="the main worker"))
        self._host: Host | None = None
        self._serving: asyncio.Future[None] | None = None
        self._ending = asyncio.Event()

    async def run(self) -> int:
        """Runs until the main worker dismisses it, or is gone."""
        for name in REPEATED_LOGS:
            logging.getLogger(name).setLevel(logging.ERROR)
        channel = self._main.channel
        channel.serve(
            {"start": self._start, "exit": self._ending.set, "profile": profile.in_thread}
        )
        await first_of(channel.closed, asyncio.create_task(self._ending.wait()))
        if self._serving and self._serving.done():
            self._serving.result()
        if host := self._host:
            await host.stop()
            await asyncio.wait([in_thread(host.telemetry.tracer.flush)], timeout=2)
        return 0 if self._ending.is_set() else 1

    async def _start(self, invitation: Invitation) -> None:
        settings = self._settings
        with collect_rarely():
            backend = await connect_backend(self._engine, settings)
        ports = replace(settings.server, port=invitation.grpc_port, http_port=invitation.http_port)
        host = self._host = Host(ports, settings.info, port_sharing="join")
        on_sigquit(lambda: host.report(f"the requests and threads of API worker {self._index}"))
        wiring = Wiring(settings=settings, backend=backend, host=host, worker_index=self._index)
        _, own = wiring.build_prefill(self._source, self._main.shared_state(invitation.server_name))
        worker = ApiWorker(
            own,
            main=self._main,
            forwarding_target=invitation.main,
            registry=host.telemetry.registry,
        )
        admin = Forwarder(invitation.main, [*admin_pb2.DESCRIPTOR.services_by_name.values()])
        await host.listen()
        self._serving = asyncio.create_task(host.serve(worker, *[admin] * host.offers_admin))
        self._serving.add_done_callback(lambda _: self._ending.set())


async def run_api_worker(settings: LaunchSettings, source: Source, role: HelperRole) -> int:
    return await WorkerProcess(settings, source, role).run()
