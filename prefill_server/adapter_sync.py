"""Takes the adapters that an administrator loads here to the decode nodes, later ones too."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from itertools import starmap
from typing import Any

import grpc

from engine.models.lora import AdapterFiles
from kvrelay.errors import error_reason
from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_ADAPTER_NAME_IN_USE
from load_balancer.fleet import REFRESH_INTERVAL_S, Fleet
from load_balancer.node import Node
from prefill_server.routing.connections import Connections

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 20
TIMEOUT_S = 120
PAUSE_AFTER_REFUSAL_S = 30.0
PAUSE_BETWEEN_DROPS_S = 5.0


class AdapterSync:
    def __init__(self, fleet: Fleet, connections: Connections) -> None:
        self._fleet, self._connections = fleet, connections
        self._adapters: dict[str, tuple[str, AdapterFiles]] = {}  # with their digests, by name
        self._paused: dict[tuple[Node, str], float] = {}  # until when, by node and digest
        self._losses = Counter[tuple[Node, str]]()  # uploads in a row during which the node went
        self._undropped: dict[tuple[Node, str, str], float] = {}  # when to try; name and digest
        self._clock = asyncio.get_running_loop().time
        self._turn = asyncio.Lock()  # or a late copy could undo an unloading
        self._catching_up: asyncio.Task[None] | None = None

    async def load(self, name: str, digest: str, files: AdapterFiles) -> list[admin.NodeOutcome]:
        async with self._taking_turn():
            self._adapters[name] = digest, files
            for node in self._fleet.nodes:
                self._undropped.pop((node, name, digest), None)
            await self._drop_missed()
            return await asyncio.gather(*(self._put(node, name) for node in self._fleet.nodes))

    async def unload(self, name: str, digest: str) -> list[admin.NodeOutcome]:
        async with self._taking_turn():
            self._adapters.pop(name, None)
            return await asyncio.gather(*(self._drop(it, name, digest) for it in self._fleet.nodes))

    def is_due(self, node: Node, digest: str) -> bool:
        """Whether the node is about to get that adapter. From any thread."""
        if node.why_unusable or digest in node.adapters or (node, digest) in self._paused:
            return False
        return any(digest == own for own, _ in list(self._adapters.values()))

    def _taking_turn(self) -> asyncio.Lock:
        self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())
        return self._turn

    async def _catch_up(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_INTERVAL_S)
            # A node that has been away may have restarted, unless the upload is what ends it.
            self._paused = {
                pair: until
                for pair, until in self._paused.items()
                if until > self._clock() and (self._losses[pair] > 1 or not pair[0].why_unusable)
            }
            for pair in [it for it in self._losses if it[0] not in self._fleet.nodes]:
                del self._losses[pair]
            async with self._turn:
                await self._drop_missed()
                for name, (digest, _) in self._adapters.items():
                    due = (node for node in self._fleet.nodes if self.is_due(node, digest))
                    await asyncio.gather(*(self._put(node, name) for node in due))

    async def _drop_missed(self) -> None:
        nodes = self._fleet.nodes
        self._undropped = {it: at for it, at in self._undropped.items() if it[0] in nodes}
        ready = (it for it, at in self._undropped.items() if at <= self._clock())
        due = [it for it in ready if not it[0].why_unusable]
        outcomes = await asyncio.gather(*starmap(self._drop, due))
        for missed, outcome in zip(due, outcomes, strict=True):
            if outcome.error:
                log.warning("%s did not unload %s: %s", outcome.address, missed[1], outcome.error)
                self._undropped[missed] = self._clock() + PAUSE_BETWEEN_DROPS_S

    async def _put(self, node: Node, name: str) -> admin.NodeOutcome:
        (digest, files), tried = self._adapters[name], not node.why_unusable
        reason, why_not = await self._call(node, lambda stub: _send(stub, name, files))
        if reason == ERROR_REASON_ADAPTER_NAME_IN_USE:
            why_not += ", on that node"
        if not why_not:
            del self._losses[node, digest]
        elif tried:
            log.warning("%s did not load %s: %s", node.address, name, why_not)
            self._losses[node, digest] += bool(node.why_unusable)
            if self._losses[node, digest] > 1 or not node.why_unusable:
                self._paused[node, digest] = self._clock() + PAUSE_AFTER_REFUSAL_S
        return admin.NodeOutcome(address=str(node.address), error=why_not)

    async def _drop(self, node: Node, name: str, digest: str) -> admin.NodeOutcome:
        request = pb.DropAdapterRequest(name=name, digest=digest)
        _, why_not = await self._call(node, lambda it: it.DropAdapter(request, timeout=TIMEOUT_S))
        self._undropped.pop((node, name, digest), None)
        if why_not and node.why_unusable:
            self._undropped[node, name, digest] = 0
        return admin.NodeOutcome(address=str(node.address), error=why_not)

    async def _call(self, node: Node, call: Callable[[Any], Awaitable[object]]) -> tuple[int, str]:
        """The reason and the words of its failure, if it fails."""
        if node.why_unusable:
            return 0, node.why_unusable
        failure = 0, ""
        try:
            await call(self._connections.of(node).stub)
        except grpc.aio.AioRpcError as error:
            failure = error_reason(error), error.details() or error.code().name
        except asyncio.CancelledError:  # Closing a silent node's channel cancels its calls.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            failure = 0, "it stopped answering"
        await self._fleet.refresh(node)
        return failure


async def _send(stub: Any, name: str, files: AdapterFiles) -> None:
    def pieces() -> Iterator[pb.PutAdapterRequest]:
        yield pb.PutAdapterRequest(name=name, config=files.config)
        for start in range(0, len(files.weights), PIECE_BYTES):
            yield pb.PutAdapterRequest(weights=files.weights[start : start + PIECE_BYTES])

    await stub.PutAdapter(pieces(), timeout=TIMEOUT_S)
