"""`UpdateWeights`, `Sleep` and `Wake` on a prefill server and its decode nodes.

Every server first stages the checkpoint while it serves. Then new requests wait, the running ones
finish, and all switch. Until the switch, any failure leaves everything as it was.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from common.tasks import uninterrupted
from kvrelay.v1.admin_pb2 import NodeOutcome
from load_balancer.fleet import REFRESH_INTERVAL_S, Fleet
from load_balancer.node import Node
from prefill_server.weights.api_workers import WorkerWeights
from prefill_server.weights.node_change import NodeChange
from serving.core import ServerCore
from serving.weights.served import WeightsChange, WeightsState
from serving.weights.switcher import WeightSwitcher, change_refused, drain_deadline

log = logging.getLogger(__name__)

CATCH_UP_DRAIN_S = 60.0
BACKOFF_AFTER_REFUSAL_S = 30.0


class WeightsCoordinator:
    """A `WeightsAdmin`. It also brings up to date the nodes that missed a change."""

    def __init__(self, core: ServerCore, fleet: Fleet, workers: Sequence[WorkerWeights]) -> None:
        self._weights, self._switcher = core.weights, WeightSwitcher(core)
        self._fleet, self._workers = fleet, workers
        self._path = ""  # of the last update, as its caller gave it
        self._replaced: set[str] = set()  # the digests of the weights that this server has had
        self._retry_at: dict[Node, float] = {}
        self._lock, self._clock = asyncio.Lock(), asyncio.get_running_loop().time
        self._catching_up: asyncio.Task[None] | None = None

    async def change(self, change: WeightsChange, *, drain_timeout_s: float) -> list[NodeOutcome]:
        async with self._lock, contextlib.AsyncExitStack() as held:
            before = self._weights.state
            skipped = {it: why for it in self._fleet.nodes if (why := self._why_skip(it, change))}
            nodes = [it for it in self._fleet.nodes if it not in skipped]
            if not (change.sleep or change.path):  # A node that is behind wakes with our weights.
                change = replace(change, path=self._path, digest=before.info.digest)
            in_step = {it for it in nodes if it.weights and it.weights.digest == before.info.digest}
            calls = [held.enter_context(self._calling(node, change)) for node in nodes]
            target = await held.enter_async_context(self._switcher.staged(change))
            digest = None if change.sleep else target.info.digest
            await asyncio.gather(*(call.staged(digest) for call in calls))
            if refused := [it for it in calls if it.has_refused and it.node in in_step]:
                causes = "; ".join(f"{it.node.address}: {it.error}" for it in refused)
                raise change_refused(f"nothing has changed, as a decode node refused. {causes}")
            async with drain_deadline(drain_timeout_s):
                if self._weights.differs_from(target):
                    await self._drain_here(held)
                await asyncio.gather(*(call.drain() for call in calls))
            await uninterrupted(self._commit(target, calls, path=change.path))
            errors = {call.node: call.error for call in calls} | skipped
            return [NodeOutcome(address=str(it.address), error=why) for it, why in errors.items()]

    def _why_skip(self, node: Node, change: WeightsChange) -> str:
        if node.draining:
            return "it is draining"
        ours = {self._weights.state.info.digest, *self._replaced}
        if node.weights and node.weights.digest not in ours and not change.path:
            return "it has other weights"
        return ""

    async def _drain_here(self, held: contextlib.AsyncExitStack) -> None:
        for worker in self._workers:
            await held.enter_async_context(worker.gate_closed())
        await asyncio.gather(*(worker.wait_for_requests() for worker in self._workers))
        await self._switcher.wait_until_idle()

    async def _commit(self, target: WeightsState, calls: list[NodeChange], *, path: str) -> None:
        replaced = self._weights.state.info.digest
        await self._switcher.apply(target)
        self._path = path or self._path
        self._replaced.add(replaced)
        self._retry_at.clear()
        self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())
        await asyncio.gather(*(call.commit() for call in calls))
        changed = [str(call.node.address) for call in calls if not call.error]
        await asyncio.gather(*(worker.adopt(target, changed) for worker in self._workers))

    def _calling(self, node: Node, change: WeightsChange) -> contextlib.closing[NodeChange]:
        stub, fingerprint = self._fleet.stub_of(node), self._weights.fingerprint
        return contextlib.closing(NodeChange(node, stub, change=change, fingerprint=fingerprint))

    async def _catch_up(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_INTERVAL_S)
            async with self._lock:
                self._retry_at = {it: at for it, at in self._retry_at.items() if at > self._clock()}
                behind = filter(self._is_behind, self._fleet.nodes)
                await asyncio.gather(*map(self._bring_up_to_date, behind))

    def _is_behind(self, node: Node) -> bool:
        """A node that has other weights on purpose, or by a later call, is left alone."""
        own, theirs = self._weights.state, node.weights
        if own.asleep or not theirs or node.draining or node in self._retry_at:
            return False
        is_same = theirs.digest == own.info.digest
        has_missed = theirs.asleep if is_same else theirs.digest in self._replaced
        return has_missed and theirs.changed_at_ms < own.changed_at_ms

    async def _bring_up_to_date(self, node: Node) -> None:
        own = self._weights.state
        change = WeightsChange(
            path=self._path, digest=own.info.digest, called_at_ms=own.changed_at_ms
        )
        if node not in self._fleet.nodes:
            return
        log.info("%s has missed a change of weights, and gets %s", node.address, own.info.digest)
        with self._calling(node, change) as call:
            await call.staged(own.info.digest)
            try:
                async with asyncio.timeout(CATCH_UP_DRAIN_S):
                    await call.drain()
                await call.commit()
            except TimeoutError:
                call.error = f"its requests did not end within {CATCH_UP_DRAIN_S:g} s"
        await self._fleet.refresh(node)
        if call.error and node.weights:
            log.warning("%s did not get the weights: %s", node.address, call.error)
            self._retry_at[node] = self._clock() + BACKOFF_AFTER_REFUSAL_S
