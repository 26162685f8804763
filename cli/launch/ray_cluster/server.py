"""One server on Ray: a placement group, with an actor for each TP rank."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import aiohttp

from cli.flags import to_arguments
from cli.launch.local_cluster import EXIT_MARGIN_S, is_ready
from cli.launch.ray_cluster.actors import RankActor
from cli.launch.settings import LaunchSettings
from common.addresses import Address
from common.errors import StartupError

log = logging.getLogger(__name__)

POLL_S = 0.25
MIN_BACKOFF_S, MAX_BACKOFF_S = 1.0, 15.0  # before a restart
PLACEMENT_WARNING_S = 10


class RayServer:
    def __init__(
        self,
        ray: Any,
        settings: LaunchSettings,
        *,
        bundle: dict[str, float],
        variables: dict[str, str],
        nodes: Callable[[], list[str]],
        must_start: bool,
    ) -> None:
        """With `must_start`, `running` raises if its first start fails. Otherwise it never ends."""
        self.role, self.ready = settings.name, False
        self.addresses: list[Address] = []  # for gRPC and HTTP, while it runs
        self._ray, self._settings, self._variables, self._nodes = ray, settings, variables, nodes
        self._bundles = [bundle] * settings.engine.tensor_parallel
        self._group = ray.util.placement_group(self._bundles, strategy="PACK")
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        actor = ray.remote(max_restarts=-1, num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))
        self._ranks = [
            actor(RankActor).options(scheduling_strategy=strategy(self._group, rank)).remote()
            for rank in range(len(self._bundles))
        ]
        self._must_start = must_start
        self.running = asyncio.create_task(self._run())

    async def drain(self) -> None:
        self.running.cancel()
        if self.addresses:
            timeout_s = self._settings.server.grace_period + EXIT_MARGIN_S
            with contextlib.suppress(self._ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(self._ranks[0].drain.remote(timeout_s), timeout_s + 1)
        self.remove()

    def remove(self) -> None:
        self.running.cancel()
        self._note_gone()
        for rank in self._ranks:
            self._ray.kill(rank)
        self._ray.util.remove_placement_group(self._group)

    async def _run(self) -> None:
        last: list[Address] = []
        pause_s = MIN_BACKOFF_S
        while True:
            try:
                await self._watch(await self._start(last))
                cause = "a rank has exited"
            except self._ray.exceptions.RayError as error:  # Ray moves a lost machine's actors.
                cause = str(error)
            if self._must_start:
                raise StartupError(f"the {self.role} server did not start: {cause}")
            log.error("a %s server is down, and will be started again: %s", self.role, cause)
            last = self.addresses if self.ready else []
            pause_s = MIN_BACKOFF_S if self.ready else min(2 * pause_s, MAX_BACKOFF_S)
            self._note_gone()
            await asyncio.sleep(pause_s)

    async def _start(self, last: list[Address]) -> str:
        """Returns rank 0's host. A prefill server keeps its `last` ports, for its clients' sake."""
        placing = asyncio.gather(*(rank.reset.remote() for rank in self._ranks))
        if not (await asyncio.wait([placing], timeout=PLACEMENT_WARNING_S))[0]:
            log.warning("a %s server waits for Ray to find %s", self.role, self._bundles)
        hosts, ports = zip(*await placing, strict=True)
        for rank, (actor, host) in enumerate(zip(self._ranks, hosts, strict=True)):
            settings, server = self._settings, self._settings.server
            server = replace(server, host=host) if server.on_loopback else server
            if last and self.role == "prefill":
                server = replace(server, port=last[0].port, http_port=last[1].port)
            as_torchrun = {
                "RANK": rank,
                "WORLD_SIZE": len(hosts),
                "LOCAL_RANK": hosts[:rank].count(host),
                "LOCAL_WORLD_SIZE": hosts.count(host),
                "MASTER_ADDR": hosts[0],
                "MASTER_PORT": ports[0],
            }
            await actor.start.remote(
                [self.role, *to_arguments(settings.engine, server, settings.role)],
                self._variables | {name: str(value) for name, value in as_torchrun.items()},
            )
        return str(hosts[0])

    async def _watch(self, host: str) -> None:
        """Returns when a rank has exited."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
            while True:
                polls = await asyncio.gather(*(it.poll.remote(self._nodes()) for it in self._ranks))
                if None in polls:
                    return
                self.addresses = [Address(host, port) for port in polls[0]]
                if self.addresses and not self.ready and await is_ready(session, self.addresses[1]):
                    self.ready, self._must_start = True, False
                    self._announce("ready")
                await asyncio.sleep(POLL_S)

    def _note_gone(self) -> None:
        if self.ready:
            self._announce("gone")
        self.ready, self.addresses = False, []

    def _announce(self, state: str) -> None:
        grpc, http = self.addresses
        print(f"{self.role} {state}: grpc={grpc} http={http}", flush=True)
