"""`kvrelay up`: starts servers of both roles as children, and stops them together."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import signal
import sys
from asyncio.subprocess import PIPE, Process
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from cli.flags import to_arguments
from cli.launch.gpus import GpuShare, count_gpus, share_gpus
from cli.launch.signals import StopSignals, first_of
from common.addresses import Address
from common.errors import StartupError
from common.machine import usable_cores
from common.security.keys import VARIABLES
from common.settings import (
    PREFILL_ONLY,
    DecodeSettings,
    EngineSettings,
    PrefillSettings,
    ServerSettings,
)
from common.tasks import Tasks, in_thread
from engine.models import hub
from kvrelay._entry import kvrelay_command

log = logging.getLogger(__name__)

EXIT_MARGIN_S = 5.0  # how long a child may run past its grace period before it is killed
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass
class Child:
    role: str
    process: Process
    exited: asyncio.Future[int]
    grpc: Address | None = None
    http: Address | None = None

    def signal(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(signum)


class LocalCluster:
    def __init__(
        self,
        engine: EngineSettings,
        server: ServerSettings,
        prefill: PrefillSettings,
        decode: DecodeSettings,
    ) -> None:
        self._engine, self._server, self._prefill, self._decode = engine, server, prefill, decode
        self._children: list[Child] = []
        self._copying = Tasks()
        # Children get their settings as flags. Of the KVRELAY_ variables they inherit only secrets.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("KVRELAY_") or name in VARIABLES.values()
        }
        self._authenticates = (
            server.api_key_file or server.tls_client_ca or os.environ.get(VARIABLES["api-key"])
        )
        if self._authenticates and not os.environ.get(VARIABLES["node-secret"]):
            self._environment[VARIABLES["node-secret"]] = secrets.token_hex(16)

    def run(self, prefill_nodes: int, decode_nodes: int) -> int:
        return asyncio.run(self._run(prefill_nodes, decode_nodes))

    async def _run(self, prefill_nodes: int, decode_nodes: int) -> int:
        stop = StopSignals()
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, self._ask_for_reports)
        serving = asyncio.create_task(self._serve(prefill_nodes, decode_nodes))
        await first_of(serving, stop.drain)
        serving.cancel()
        if stop.drain.done():
            # Prefill servers go first, because their last requests still need the decode nodes.
            for role in ("prefill", "decode"):
                await first_of(asyncio.create_task(self._stop(signal.SIGTERM, role)), stop.now)
        await self._stop(signal.SIGINT, "prefill", "decode")
        if not stop.drain.done():
            serving.result()
        return 0

    def _ask_for_reports(self) -> None:
        for child in self._children:
            if child.grpc:  # SIGQUIT would kill a child that has not yet printed its ports.
                child.signal(signal.SIGQUIT)

    async def _serve(self, prefill_nodes: int, decode_nodes: int) -> None:
        """Starts the servers and watches them. Never returns; raises once they cannot serve."""
        await in_thread(lambda: hub.locate(self._engine.model, self._engine.revision))
        shares = share_gpus(
            self._engine.device,
            gpus=await in_thread(lambda: count_gpus(self._engine.device)),
            servers=prefill_nodes + decode_nodes,
            ranks=self._engine.tensor_parallel,
        )
        for index in range(decode_nodes):
            settings = replace(self._decode, data_port=0) if index else self._decode
            await self._start("decode", self._node_settings(), settings, shares=shares)
        await asyncio.gather(*map(self._read_ports, self._children))
        prefill = replace(self._prefill, decode=",".join(str(c.grpc) for c in self._children))
        for index in range(prefill_nodes):
            server = replace(self._server, port=0, http_port=0) if index else self._server
            child = await self._start("prefill", server, prefill, shares=shares)
            await self._read_ports(child)
        await self._wait_until_ready()
        for child in self._children:
            print(f"{child.role} ready: grpc={child.grpc} http={child.http}", flush=True)
        print("all ready", flush=True)
        await self._watch()

    def _node_settings(self) -> ServerSettings:
        settings = node_settings(self._server)
        if self._authenticates:  # Stay on loopback, or the data ports would bypass authentication.
            return replace(settings, host=ServerSettings.host)
        return settings

    async def _start(
        self, role: str, server: ServerSettings, settings: object, *, shares: list[GpuShare]
    ) -> Child:
        num_servers, share = len(shares), shares[len(self._children)]
        # Cores that do not divide evenly go to the servers that start last.
        cores = (usable_cores() + len(self._children)) // num_servers
        engine = replace(
            self._engine,
            threads=self._engine.threads or max(1, cores // self._engine.tensor_parallel),
            cpu_memory_utilization=self._engine.cpu_memory_utilization / num_servers,
            gpu_memory_utilization=self._engine.gpu_memory_utilization / share.servers,
            device=share.device,
        )
        process = await asyncio.create_subprocess_exec(
            *kvrelay_command(role, "--supervised", *to_arguments(engine, server, settings)),
            stdin=PIPE,
            stdout=PIPE,
            env=self._environment,
            start_new_session=True,  # so that Ctrl-C reaches only `up`, which stops them in order
        )
        self._children.append(Child(role, process, asyncio.create_task(process.wait())))
        return self._children[-1]

    async def _read_ports(self, child: Child) -> None:
        assert child.process.stdout
        async for line in child.process.stdout:
            if found := re.search(r"listening: grpc=(\S+) http=(\S+)", line.decode()):
                child.grpc, child.http = (
                    replace(address, host=LOOPBACK_FOR_WILDCARD.get(address.host, address.host))
                    for address in map(Address.parse, found.groups())
                )
                self._copying.spawn(_copy_to_stderr(child.process.stdout))
                return
        raise StartupError(f"the {child.role} server did not start")

    async def _wait_until_ready(self) -> None:
        # Under --fallback a prefill server is ready alone, so the decode nodes are asked too.
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
            for child in self._children:
                while not await is_ready(session, child.http):
                    for other in self._children:
                        if other.exited.done():
                            raise StartupError(f"the {other.role} server did not start")
                    await asyncio.sleep(0.1)

    async def _watch(self) -> None:
        needed = {"prefill"} if self._prefill.fallback else {"prefill", "decode"}
        running = self._children
        while not (lost := needed - {child.role for child in running}):
            await first_of(*(child.exited for child in running))
            for child in running:
                if child.exited.done():
                    status = child.exited.result()
                    log.error("the %s server %s exited with %d", child.role, child.grpc, status)
            running = [child for child in running if not child.exited.done()]
        raise StartupError(f"no {lost.pop()} server is left")

    async def _stop(self, signum: int, *roles: str) -> None:
        children = [child for child in self._children if child.role in roles]
        grace_s = self._server.grace_period if signum == signal.SIGTERM else 0
        for sent, wait_s in ((signum, grace_s + EXIT_MARGIN_S), (signal.SIGKILL, EXIT_MARGIN_S)):
            if children := [child for child in children if not child.exited.done()]:
                for child in children:
                    child.signal(sent)
                await asyncio.wait([child.exited for child in children], timeout=wait_s)


async def _copy_to_stderr(output: asyncio.StreamReader) -> None:
    """A user's logits processor or connector may print, and would block on a full pipe."""
    while data := await output.read(1 << 16):
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()


def node_settings(server: ServerSettings) -> ServerSettings:
    """Decode nodes serve TLS only if the prefill servers connect with it (--tls-ca)."""
    unset = [*PREFILL_ONLY, *([] if server.tls_ca else ["tls_cert", "tls_key", "tls_client_ca"])]
    changes: dict[str, Any] = dict.fromkeys(unset)
    return replace(server, port=0, http_port=0, **changes)


async def is_ready(session: aiohttp.ClientSession, http: Address | None) -> bool:
    try:
        async with session.get(f"http://{http}/ready") as response:
            return response.status == 200
    except (aiohttp.ClientError, TimeoutError):
        return False
