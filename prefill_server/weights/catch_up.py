"""Brings up to date the decode nodes that missed an update or a wake, or have restarted since."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from load_balancer.fleet import REFRESH_INTERVAL_S, Fleet
from load_balancer.node import Node
from prefill_server.weights.change_stream import open_stream
from serving.weights.served import ServedWeights, WeightsChange

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 60.0
MIN_BACKOFF_S, MAX_BACKOFF_S = 1.0, 60.0  # An attempt may be what kills the node.


class CatchUp:
    def __init__(self, weights: ServedWeights, fleet: Fleet) -> None:
        self.path = ""  # of the last update, as its caller gave it
        self.replaced: set[str] = set()  # the digests of the weights that this server has had
        self._weights, self._fleet = weights, fleet
        self._watching: asyncio.Task[None] | None = None

    def note_change(self, *, replaced: str, path: str) -> None:
        self.path = path or self.path
        self.replaced.add(replaced)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For the length of a change, which takes the place of any attempt that is under way."""
        if self._watching:
            self._watching.cancel()
        try:
            yield
        finally:
            self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        attempts: dict[Node, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(REFRESH_INTERVAL_S)
                attempts = {node: task for node, task in attempts.items() if not task.done()}
                for node in self._fleet.nodes:
                    if node not in attempts and self._is_behind(node):
                        attempts[node] = tasks.create_task(self._keep_trying(node))

    def _is_behind(self, node: Node) -> bool:
        """A node that has other weights on purpose, or by a later call, is left alone."""
        own, theirs = self._weights.state, node.weights
        if own.asleep or not theirs or node.draining:
            return False
        is_same = theirs.digest == own.info.digest
        has_missed = theirs.asleep if is_same else theirs.digest in self.replaced
        return has_missed and theirs.changed_at_ms < own.changed_at_ms

    async def _keep_trying(self, node: Node) -> None:
        backoff_s = MIN_BACKOFF_S
        while node in self._fleet.nodes and (not node.weights or self._is_behind(node)):
            if not node.weights:  # It is restarting.
                await asyncio.sleep(REFRESH_INTERVAL_S)
            elif error := await self._update(node):
                log.warning("%s did not get the weights: %s", node.address, error)
                await asyncio.sleep(backoff_s)
                backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)

    async def _update(self, node: Node) -> str:
        """Returns what went wrong, or ""."""
        own = self._weights.state
        digest = own.info.digest
        change = WeightsChange(path=self.path, digest=digest, called_at_ms=own.changed_at_ms)
        log.info("%s has missed a change of weights, and gets %s", node.address, digest)
        with open_stream(self._fleet, node, change, weights=self._weights) as stream:
            await stream.staged(digest)
            try:
                await asyncio.wait_for(stream.drain(), DRAIN_TIMEOUT_S)
            except TimeoutError:
                return f"its requests did not end within {DRAIN_TIMEOUT_S:g} s"
            await stream.commit()
        await self._fleet.refresh(node)
        return stream.error
