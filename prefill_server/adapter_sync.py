"""Copies the adapters that are loaded here to every decode node, also to nodes that join later."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Source:
    files: AdapterFiles
    # Only for an adapter of --lora, which is sent on demand: whether a request is using it.
    is_in_use: Callable[[], bool] | None = None


class AdapterSync:
    def __init__(self, fleet: Fleet, connections: Connections) -> None:
        self._fleet, self._connections = fleet, connections
        self._adapters: dict[tuple[str, str], _Source] = {}  # by (name, digest)
        self._retry_at: dict[tuple[Node, str], float] = {}  # by (node, digest), after a refusal
        self._lost_uploads = Counter[tuple[Node, str]]()  # uploads in a row that lost the node
        # Unloads that a node missed: (node, name, digest) -> the time to retry.
        self._missed_drops: dict[tuple[Node, str, str], float] = {}
        self._clock = asyncio.get_running_loop().time
        self._lock = asyncio.Lock()  # so that a late upload cannot undo an unload
        self._catching_up: asyncio.Task[None] | None = None

    async def load(self, name: str, digest: str, files: AdapterFiles) -> list[admin.NodeOutcome]:
        self._start_catching_up()
        async with self._lock:
            self._adapters[name, digest] = _Source(files)
            for node in self._fleet.nodes:
                self._missed_drops.pop((node, name, digest), None)
            await self._drop_missed()
            return await asyncio.gather(*(self._put(it, name, digest) for it in self._fleet.nodes))

    def send_on_demand(
        self, name: str, digest: str, *, files: AdapterFiles, is_in_use: Callable[[], bool]
    ) -> None:
        """For --lora. The operator chose which nodes have it, so it is sent only if none does."""
        self._adapters[name, digest] = _Source(files, is_in_use)
        self._start_catching_up()

    async def unload(self, name: str, digests: list[str]) -> list[admin.NodeOutcome]:
        self._start_catching_up()
        async with self._lock:
            nodes = self._fleet.nodes
            for digest in digests:
                self._adapters.pop((name, digest), None)
                for node in nodes:
                    self._forget_refusal(node, digest)
            return await asyncio.gather(*(self._drop_all(it, name, digests) for it in nodes))

    def why_not_replaced(self, old_digest: str, new_digest: str) -> str:
        return "; ".join(
            f"{node.address} did not load the new ones: {node.adapter_refusals[new_digest]}"
            for node in self._usable_with(old_digest)
            if new_digest in node.adapter_refusals and new_digest not in node.adapters
        )

    def is_pending(self, node: Node, digest: str) -> bool:
        """Whether the node is about to get that adapter. May be called on any thread."""
        if node.why_unusable or digest in node.adapters or (node, digest) in self._retry_at:
            return False
        return any(
            source.is_in_use is None or (source.is_in_use() and not self._usable_with(digest))
            for (_, own), source in list(self._adapters.items())
            if own == digest
        )

    def _usable_with(self, digest: str) -> list[Node]:
        return [it for it in self._fleet.nodes if digest in it.adapters and not it.why_unusable]

    def _start_catching_up(self) -> None:
        self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_INTERVAL_S)
            # Drop an unusable node's backoff, since it may restart, unless two uploads killed it.
            self._retry_at = {
                pair: until
                for pair, until in self._retry_at.items()
                if until > self._clock()
                and (self._lost_uploads[pair] > 1 or not pair[0].why_unusable)
            }
            for pair in [it for it in self._lost_uploads if it[0] not in self._fleet.nodes]:
                del self._lost_uploads[pair]
            async with self._lock:
                await self._drop_missed()
                for name, digest in list(self._adapters):
                    due = (node for node in self._fleet.nodes if self.is_pending(node, digest))
                    await asyncio.gather(*(self._put(node, name, digest) for node in due))

    async def _drop_missed(self) -> None:
        nodes = self._fleet.nodes
        self._missed_drops = {it: at for it, at in self._missed_drops.items() if it[0] in nodes}
        ready = (it for it, at in self._missed_drops.items() if at <= self._clock())
        due = [it for it in ready if not it[0].why_unusable]
        outcomes = await asyncio.gather(*starmap(self._drop, due))
        for missed, outcome in zip(due, outcomes, strict=True):
            if outcome.error:
                log.warning("%s did not unload %s: %s", outcome.address, missed[1], outcome.error)
                self._missed_drops[missed] = self._clock() + PAUSE_BETWEEN_DROPS_S

    async def _put(self, node: Node, name: str, digest: str) -> admin.NodeOutcome:
        files, tried = self._adapters[name, digest].files, not node.why_unusable
        reason, why_not = await self._call(node, lambda stub: _send(stub, name, files))
        if reason == ERROR_REASON_ADAPTER_NAME_IN_USE:
            why_not = f"it runs an older release, which keeps one version of {name!r} at a time"
        if not why_not:
            del self._lost_uploads[node, digest]
            self._forget_refusal(node, digest)
        elif tried:
            node.adapter_refusals[digest] = why_not
            log.warning("%s did not load %s: %s", node.address, name, why_not)
            self._lost_uploads[node, digest] += bool(node.why_unusable)
            if self._lost_uploads[node, digest] > 1 or not node.why_unusable:
                self._retry_at[node, digest] = self._clock() + PAUSE_AFTER_REFUSAL_S
        return admin.NodeOutcome(address=str(node.address), error=why_not)

    def _forget_refusal(self, node: Node, digest: str) -> None:
        node.adapter_refusals.pop(digest, None)
        self._retry_at.pop((node, digest), None)

    async def _drop_all(self, node: Node, name: str, digests: list[str]) -> admin.NodeOutcome:
        errors = [(await self._drop(node, name, digest)).error for digest in digests]
        return admin.NodeOutcome(address=str(node.address), error=next(filter(None, errors), ""))

    async def _drop(self, node: Node, name: str, digest: str) -> admin.NodeOutcome:
        request = pb.DropAdapterRequest(name=name, digest=digest)
        _, why_not = await self._call(node, lambda it: it.DropAdapter(request, timeout=TIMEOUT_S))
        self._missed_drops.pop((node, name, digest), None)
        if why_not and node.why_unusable:
            self._missed_drops[node, name, digest] = 0
        return admin.NodeOutcome(address=str(node.address), error=why_not)

    async def _call(self, node: Node, call: Callable[[Any], Awaitable[object]]) -> tuple[int, str]:
        """Returns the `ErrorReason` and the message of the call's failure, or 0 and no text."""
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
