"""Pushes a request's KV to a decode node, layer by layer, while its prefill runs."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from engine.kv_cache.layout import BlockRuns, KVLayout
from engine.kv_cache.links import LinkSet
from engine.plan import PushChunk
from kv_transfer.interface import Region
from kv_transfer.push import LinkPush

if TYPE_CHECKING:
    from engine.kv_cache.storage import KVStorage


class KVPush:
    """One placement's puts. The engine's thread makes them, and the request may stop them."""

    def __init__(
        self,
        push_id: int,
        link_set: LinkSet,
        *,
        regions: Sequence[Region],
        pool_blocks: int,
        draft_offset: int | None = None,
    ) -> None:
        self.id, self.link_set = push_id, link_set
        self.regions, self.pool_blocks = regions, pool_blocks  # of the decode node
        self._by_route = {
            route: LinkPush(link, regions[route.target]) for route, link in link_set.links.items()
        }
        # Where the node's draft pool begins, until this side finds that it cannot fill it.
        self.draft_offset = draft_offset
        self.runs: BlockRuns = []
        self._lock, self._stopped = threading.Lock(), False
        self._announced_chunks = self._followers_bytes = 0
        self._followers_finished: asyncio.Future[int] | None = None

    @property
    def size_bytes(self) -> int:
        return self._followers_bytes + sum(push.size_bytes for push in self._by_route.values())

    @property
    def in_flight_s(self) -> float:
        return max(push.in_flight_s for push in self._by_route.values())

    def announce(self) -> bool:
        """Counts a chunk that the followers will push, for `finish` to await. False if stopped."""
        with self._lock:
            self._announced_chunks += not self._stopped
            return not self._stopped

    def put(
        self, layout: KVLayout, *, layer: int, runs: BlockRuns, written: Callable[[], bool]
    ) -> None:
        if not layer:
            self.runs += runs
        for route, push in self._by_route.items():
            push.put(layout.ranges(layer, runs, self.pool_blocks, route), written)

    def put_draft(self, layout: KVLayout, *, runs: BlockRuns, written: Callable[[], bool]) -> None:
        """Both draft pools are on rank 0, which the first route connects."""
        if self.draft_offset is not None:
            push = self._by_route[self.link_set.head_routes[0]]
            push.put(layout.draft_ranges(runs, self.pool_blocks, self.draft_offset), written)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for push in self._by_route.values():
            push.stop()

    async def finish(self) -> None:
        """Stops, and waits until no rank has a put in flight. Raises if any was lost."""
        self.stop()
        waits: list[Awaitable[None]] = [push.finish() for push in self._by_route.values()]
        if self._announced_chunks:
            waits.append(self._finish_followers())
        if len(waits) == 1:
            return await waits[0]
        for outcome in await asyncio.gather(*waits, return_exceptions=True):
            if outcome:
                raise outcome

    async def _finish_followers(self) -> None:
        assert self.link_set.followers
        if not self._followers_finished:
            finishing = self.link_set.followers.finish_push(self.id, self._announced_chunks)
            self._followers_finished = asyncio.ensure_future(finishing)
        self._followers_bytes = await asyncio.shield(self._followers_finished)


def source_blocks(runs: BlockRuns, targets: Iterable[int]) -> list[int]:
    """The blocks here that were put into these blocks of the node."""
    source_of = {target + n: source + n for source, target, count in runs for n in range(count)}
    return [source_of[target] for target in targets]


class PushTable:
    """One rank's open pushes. Commands and plans name a push by its id, on every rank alike.

    The event loop opens and closes pushes. A step skips any that has been closed meanwhile.
    """

    def __init__(self) -> None:
        self.link_sets: dict[int, LinkSet] = {}  # on a follower, by rank 0's id for each
        self._pushes: dict[int, KVPush] = {}

    def __len__(self) -> int:
        return len(self._pushes)

    def open(self, push: KVPush) -> None:
        self._pushes[push.id] = push

    def close(self, push_id: int) -> KVPush | None:
        """Stops a push, and returns it. Puts that are in flight go on until its `finish`."""
        if push := self._pushes.pop(push_id, None):
            push.stop()
        return push

    def put_layer(self, storage: "KVStorage", chunks: list[PushChunk], layer: int) -> None:
        """Queues one layer's puts and returns, so that they overlap the next layer's compute."""
        written = storage.when_written()
        for chunk in chunks:
            if push := self._pushes.get(chunk.push_id):
                push.put(storage.layout, layer=layer, runs=chunk.runs, written=written)

    def put_draft(self, storage: "KVStorage", chunk: PushChunk) -> None:
        if push := self._pushes.get(chunk.push_id):
            push.put_draft(storage.layout, runs=chunk.draft_runs, written=storage.when_written())

    def withdraw_draft(self, push_id: int) -> None:
        if push := self._pushes.get(push_id):
            push.draft_offset = None

    def announce(self, chunks: list[PushChunk]) -> list[dict[str, Any]]:
        """On rank 0: describes a step's chunks as JSON, for the followers to `adopt`."""
        return [
            {
                "push_id": push.id,
                "link_set_id": push.link_set.id,
                "regions": [(region.address, region.key.hex()) for region in push.regions],
                "pool_blocks": push.pool_blocks,
                "runs": chunk.runs,
            }
            for chunk in chunks
            if (push := self._pushes.get(chunk.push_id)) and push.announce()
        ]

    def adopt(self, announced: list[dict[str, Any]]) -> list[PushChunk]:
        """On a follower: opens each push at its first chunk, unless its links have been closed."""
        for chunk in announced:
            link_set = self.link_sets.get(chunk["link_set_id"])
            if link_set and (push_id := chunk["push_id"]) not in self._pushes:
                regions = [Region(address, bytes.fromhex(key)) for address, key in chunk["regions"]]
                self._pushes[push_id] = KVPush(
                    push_id, link_set, regions=regions, pool_blocks=chunk["pool_blocks"]
                )
        return [PushChunk(chunk["push_id"], chunk["runs"]) for chunk in announced]
