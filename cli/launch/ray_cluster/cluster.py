"""`kvrelay up --launcher ray`: keeps the wanted number of servers of each role."""

import asyncio
import os
import secrets
import signal
from dataclasses import replace

from cli.launch.local_cluster import node_settings
from cli.launch.ray_cluster.actors import NODES_FILE, SizeActor
from cli.launch.ray_cluster.connection import connect
from cli.launch.ray_cluster.server import POLL_S, RayServer
from cli.launch.settings import LaunchSettings
from cli.launch.signals import StopSignals, first_of
from common.errors import StartupError
from common.security.keys import VARIABLES
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings
from common.tasks import Tasks

ROLES = ("prefill", "decode")


class RayCluster:
    """The actors belong to this process, so Ray ends them if it dies."""

    def __init__(
        self,
        engine: EngineSettings,
        server: ServerSettings,
        prefill: PrefillSettings,
        decode: DecodeSettings,
        *,
        address: str,
        name: str,
    ) -> None:
        if engine.device not in ("auto", "cpu", "cuda"):
            raise StartupError("--device must be auto, cpu or cuda here, since Ray picks the GPUs")
        self._ray, self._name = connect(address), name
        has_gpus = engine.device == "auto" and self._ray.cluster_resources().get("GPU")
        device = "cuda" if has_gpus or engine.device == "cuda" else "cpu"
        engine = replace(engine, threads=(threads := engine.threads or 1), device=device)
        self._bundle: dict[str, float] = {
            "CPU": threads,
            **({"GPU": 1} if device == "cuda" else {}),
        }
        prefill = replace(prefill, decode=f"file:{NODES_FILE}")
        self._settings = {
            "prefill": LaunchSettings(engine=engine, server=server, role=prefill),
            "decode": LaunchSettings(engine=engine, server=node_settings(server), role=decode),
        }
        names = (*VARIABLES.values(), "HF_TOKEN")
        self._variables = {name: os.environ[name] for name in names if name in os.environ}
        self._variables.setdefault(VARIABLES["node-secret"], secrets.token_hex(16))
        self._servers: dict[str, list[RayServer]] = {role: [] for role in ROLES}
        self._draining: set[RayServer] = set()
        self._tasks = Tasks()

    def run(self, prefill_nodes: int, decode_nodes: int) -> int:
        try:
            return asyncio.run(self._run({"prefill": prefill_nodes, "decode": decode_nodes}))
        finally:
            self._ray.shutdown()

    async def _run(self, wanted: dict[str, int]) -> int:
        stop, serving = StopSignals(), asyncio.create_task(self._serve(wanted))
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # It asks a server for a report, not to stop.
        await first_of(serving, stop.drain)
        serving.cancel()
        if stop.drain.done():
            await first_of(asyncio.create_task(self._drain_all()), stop.now)
        for server in (*self._servers["prefill"], *self._servers["decode"], *self._draining):
            server.remove()
        if not stop.drain.done():
            serving.result()
        return 0

    async def _serve(self, wanted: dict[str, int]) -> None:
        ray, has_started = self._ray, False
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        try:
            actor = ray.remote(num_cpus=0, scheduling_strategy=here)(SizeActor)
            size = actor.options(name=self._name).remote(wanted)
        except ValueError:
            raise StartupError(
                f"a fleet named {self._name!r} runs already: set --ray-name"
            ) from None
        while True:
            for role, count in wanted.items():
                self._resize(role, count, has_started=has_started)
            servers = [server for role in ROLES for server in self._servers[role]]
            is_settled = all(server.ready for server in servers) and not self._draining
            if is_settled and not has_started:
                has_started = True
                print("all ready", flush=True)
            wanted = await size.report.remote(wanted if is_settled else None)
            await asyncio.sleep(POLL_S)

    def _resize(self, role: str, count: int, *, has_started: bool) -> None:
        servers = self._servers[role]
        for server in servers:
            if server.running.done():
                server.running.result()
        while len(servers) < count:
            settings = self._settings[role]
            if servers:  # The ports that were given go to the first server.
                settings = replace(settings, server=replace(settings.server, port=0, http_port=0))
            if servers and settings.decode:
                settings = replace(settings, role=replace(settings.decode, data_port=0))
            servers.append(
                RayServer(
                    self._ray,
                    settings,
                    bundle=self._bundle,
                    variables=self._variables,
                    nodes=self._decode_nodes,
                    must_start=not has_started,
                )
            )
        while len(servers) > count:
            servers.remove(server := min(reversed(servers[1:]), key=lambda it: it.ready))
            self._draining.add(server)
            self._tasks.spawn(self._drain(server))

    async def _drain_all(self) -> None:
        for role in ROLES:  # The prefill servers' last requests still need the decode nodes.
            servers = [*self._servers[role], *(it for it in self._draining if it.role == role)]
            await asyncio.gather(*(server.drain() for server in servers))

    async def _drain(self, server: RayServer) -> None:
        await server.drain()
        self._draining.discard(server)

    def _decode_nodes(self) -> list[str]:
        return [str(it.addresses[0]) for it in self._servers["decode"] if it.ready]
