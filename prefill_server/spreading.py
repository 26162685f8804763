"""Takes the adapters that an administrator loads here to the decode nodes, later ones too."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import grpc

from engine.adapters import AdapterFiles
from kvrelay.errors import error_reason
from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_UNKNOWN_ADAPTER
from load_balancer.fleet import Fleet
from load_balancer.node import Node
from prefill_server.connections import Connections

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 20
TIMEOUT_S = 120
LOOK_INTERVAL_S = 1.0
PAUSE_AFTER_REFUSAL_S = 30.0


class Spreader:
    def __init__(self, fleet: Fleet, connections: Connections) -> None:
        self._fleet, self._connections = fleet, connections
        self._adapters: dict[str, tuple[str, AdapterFiles]] = {}  # with their digests, by name
        self._turn = asyncio.Lock()  # or a late copy could undo an unloading
        self._catching_up: asyncio.Task[None] | None = None

    async def load(self, name: str, digest: str, files: AdapterFiles) -> list[admin.NodeOutcome]:
        self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())
        async with self._turn:
            self._adapters[name] = digest, files
            return await self._on(self._fleet.nodes, lambda stub: _send(stub, name, files))

    async def unload(self, name: str) -> list[admin.NodeOutcome]:
        async with self._turn:
            self._adapters.pop(name, None)
            request = pb.DropAdapterRequest(name=name)
            return await self._on(
                self._fleet.nodes, lambda stub: stub.DropAdapter(request, timeout=TIMEOUT_S)
            )

    async def _on(
        self, nodes: list[Node], call: Callable[[Any], Awaitable[object]]
    ) -> list[admin.NodeOutcome]:
        async def outcome(node: Node) -> admin.NodeOutcome:
            why_not = node.why_unusable
            try:
                if not why_not:
                    await call(self._connections.of(node).stub)
                    await self._fleet.refresh(node)
            except grpc.aio.AioRpcError as error:
                if error_reason(error) != ERROR_REASON_UNKNOWN_ADAPTER:
                    why_not = error.details()
            return admin.NodeOutcome(address=str(node.address), error=why_not)

        return await asyncio.gather(*map(outcome, nodes))

    async def _catch_up(self) -> None:
        clock, paused = asyncio.get_running_loop().time, dict[tuple[str, str], float]()
        while True:
            await asyncio.sleep(LOOK_INTERVAL_S)
            paused = {pair: until for pair, until in paused.items() if until > clock()}
            async with self._turn:
                for name, (digest, files) in self._adapters.items():
                    usable = (node for node in self._fleet.nodes if not node.why_unusable)
                    lacking = [
                        node
                        for node in usable
                        if digest not in node.adapters and (str(node.address), name) not in paused
                    ]
                    for it in await self._on(lacking, partial(_send, name=name, files=files)):
                        if it.error:
                            log.warning("%s did not load %s: %s", it.address, name, it.error)
                            paused[it.address, name] = clock() + PAUSE_AFTER_REFUSAL_S


async def _send(stub: Any, name: str, files: AdapterFiles) -> None:
    def pieces() -> Iterator[pb.PutAdapterRequest]:
        yield pb.PutAdapterRequest(name=name, config=files.config)
        for start in range(0, len(files.weights), PIECE_BYTES):
            yield pb.PutAdapterRequest(weights=files.weights[start : start + PIECE_BYTES])

    await stub.PutAdapter(pieces(), timeout=TIMEOUT_S)
