"""`UpdateWeights`, `Sleep` and `Wake` on a prefill server and its decode nodes.

Every server first stages the checkpoint while it serves. Then new requests wait, the running ones
finish, and all switch. Until the switch, any failure leaves everything as it was.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from common.tasks import uninterrupted
from kvrelay.v1.admin_pb2 import NodeOutcome
from load_balancer.fleet import Fleet
from load_balancer.node import Node
from prefill_server.weights.api_workers import WorkerWeights
from prefill_server.weights.catch_up import CatchUp
from prefill_server.weights.change_stream import ChangeStream, open_stream
from serving.core import ServerCore
from serving.weights.served import WeightsChange, WeightsState
from serving.weights.switcher import WeightSwitcher, change_refused, drain_deadline


class WeightsCoordinator:
    """A `WeightsAdmin`. It makes one change at a time."""

    def __init__(self, core: ServerCore, fleet: Fleet, workers: Sequence[WorkerWeights]) -> None:
        self._weights, self._switcher = core.weights, WeightSwitcher(core)
        self._fleet, self._workers = fleet, workers
        self._catch_up, self._lock = CatchUp(core.weights, fleet), asyncio.Lock()

    async def change(self, change: WeightsChange, *, drain_timeout_s: float) -> list[NodeOutcome]:
        async with self._lock, contextlib.AsyncExitStack() as held:
            held.enter_context(self._catch_up.suspended())
            change, digest = self._for_nodes(change), self._weights.state.info.digest
            skipped = {it: why for it in self._fleet.nodes if (why := self._why_skip(it, change))}
            streams = [
                held.enter_context(open_stream(self._fleet, node, change, weights=self._weights))
                for node in self._fleet.nodes
                if node not in skipped
            ]
            in_use = [it for it in streams if it.node.weights and it.node.weights.digest == digest]
            target = await held.enter_async_context(self._switcher.staged(change))
            wanted = None if change.sleep else target.info.digest
            await asyncio.gather(*(stream.staged(wanted) for stream in streams))
            _check_nodes_follow(in_use)
            async with drain_deadline(drain_timeout_s):
                if self._weights.differs_from(target):
                    await self._drain_here(held)
                await asyncio.gather(*(stream.drain() for stream in streams))
            _check_nodes_follow(in_use)
            await uninterrupted(self._commit(target, streams, path=change.path))
            errors = {stream.node: stream.error for stream in streams} | skipped
            return [NodeOutcome(address=str(it.address), error=why) for it, why in errors.items()]

    def _for_nodes(self, change: WeightsChange) -> WeightsChange:
        """It counts as later than the nodes' last changes, even if this machine's clock is slow."""
        seen_ms = (it.weights.changed_at_ms + 1 for it in self._fleet.nodes if it.weights)
        change = replace(change, called_at_ms=max([change.called_at_ms, *seen_ms]))
        if change.sleep or change.path:
            return change
        # A node that is behind wakes with this server's weights.
        return replace(change, path=self._catch_up.path, digest=self._weights.state.info.digest)

    def _why_skip(self, node: Node, change: WeightsChange) -> str:
        if node.draining:
            return "it is draining"
        is_update = change.path and not change.digest
        ours = {self._weights.state.info.digest, *self._catch_up.replaced}
        if node.weights and node.weights.digest not in ours and not is_update:
            return "it has other weights"
        return ""

    async def _drain_here(self, held: contextlib.AsyncExitStack) -> None:
        for worker in self._workers:
            await held.enter_async_context(worker.gate_closed())
        await asyncio.gather(*(worker.wait_for_requests() for worker in self._workers))
        await self._switcher.wait_until_idle()

    async def _commit(
        self, target: WeightsState, streams: list[ChangeStream], *, path: str
    ) -> None:
        replaced = self._weights.state.info.digest
        await self._switcher.apply(target)
        self._catch_up.note_change(replaced=replaced, path=path)
        await asyncio.gather(*(stream.commit() for stream in streams))
        changed = [str(stream.node.address) for stream in streams if not stream.error]
        await asyncio.gather(*(worker.adopt(target, changed) for worker in self._workers))


def _check_nodes_follow(in_use: list[ChangeStream]) -> None:
    """A node that is lost catches up later, but some node has to serve meanwhile."""
    failed = [it for it in in_use if it.error]
    if any(it.has_refused for it in failed) or (failed and len(failed) == len(in_use)):
        causes = "; ".join(f"{it.node.address}: {it.error}" for it in failed)
        raise change_refused(f"nothing has changed, because of a decode node. {causes}")
