"""KV on its way from this server's ranks to one decode node's."""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from common.addresses import Address
from engine.distributed.sharding import HeadRoute
from kv_transfer.interface import Link, Region, Sender, TransferError
from kv_transfer.push import LinkPush

if TYPE_CHECKING:
    from engine.kv_cache.storage import KVStorage

Runs = list[tuple[int, int, int]]  # of (source block, target block, count)

_numbers = itertools.count()


class FollowerRanks(Protocol):
    """Each makes its own puts, over its own links."""

    def close_links(self, link_set: int, cause: str) -> None: ...

    async def finish_push(self, push: int, push_chunks: int) -> int:
        """Waits for that many to be sent, and to land. Returns their bytes."""


@dataclass(frozen=True)
class LinkSet:
    """The data links to one node, one for each strand. They are used and lost together."""

    links: Mapping[HeadRoute, Link]  # this rank's
    head_routes: Sequence[HeadRoute] = ()  # every rank's, as are the next two
    epochs: list[int] = field(default_factory=list)
    lanes: list[str] = field(default_factory=list)
    others: FollowerRanks | None = None
    number: int = field(default_factory=_numbers.__next__)

    @property
    def transport(self) -> str:
        return next(iter(self.links.values())).transport

    @property
    def open(self) -> bool:
        return all(link.open for link in self.links.values())

    def close(self, cause: str) -> None:
        for link in self.links.values():
            link.close(cause)
        if self.others:
            self.others.close_links(self.number, cause)


async def open_links(
    sender: Sender, head_routes: Sequence[HeadRoute], rank: int, targets: Sequence[Address]
) -> dict[HeadRoute, Link]:
    """All of one rank's, or none. `targets` are the data ports of the node's ranks."""
    links: dict[HeadRoute, Link] = {}
    try:
        for route in (it for it in head_routes if it.source == rank):
            try:
                links[route] = await sender.connect(address := targets[route.target])
            except TransferError as error:
                raise TransferError(
                    f"its data port {address} cannot be reached ({error})"
                ) from None
    except BaseException:
        LinkSet(links).close("another link could not be made")
        raise
    return links


class KVPush:
    """One request's puts. The engine's thread makes them, and the request may stop them."""

    def __init__(self, link_set: LinkSet, regions: Sequence[Region], pool_blocks: int) -> None:
        self.link_set, self.regions, self.pool_blocks = link_set, regions, pool_blocks
        self.number = next(_numbers)
        self._pushes = {
            it: LinkPush(link, regions[it.target]) for it, link in link_set.links.items()
        }
        self._lock, self._stopped = threading.Lock(), False
        self._announced = self._others_bytes = 0
        self._others_finished: asyncio.Future[int] | None = None

    @property
    def size_bytes(self) -> int:
        return self._others_bytes + sum(push.size_bytes for push in self._pushes.values())

    @property
    def in_flight_s(self) -> float:
        return max(push.in_flight_s for push in self._pushes.values())

    def announce(self) -> bool:
        """Whether the other ranks may be told of one more shipment, which `finish` then awaits."""
        with self._lock:
            self._announced += not self._stopped
            return not self._stopped

    def put(
        self, storage: "KVStorage", layer: int, runs: Runs, written: Callable[[], bool]
    ) -> None:
        for route, push in self._pushes.items():
            push.put(storage.ranges(layer, runs, self.pool_blocks, route), written)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for push in self._pushes.values():
            push.stop()

    async def finish(self) -> None:
        """Stops, and waits until no rank has a put in flight. Raises if any was lost."""
        self.stop()
        waits: list[Awaitable[None]] = [push.finish() for push in self._pushes.values()]
        if self._announced:
            waits.append(self._finish_others())
        if len(waits) == 1:
            return await waits[0]
        for outcome in await asyncio.gather(*waits, return_exceptions=True):
            if outcome:
                raise outcome

    async def _finish_others(self) -> None:
        assert self.link_set.others
        if not self._others_finished:
            asking = self.link_set.others.finish_push(self.number, self._announced)
            self._others_finished = asyncio.ensure_future(asking)
        self._others_bytes = await asyncio.shield(self._others_finished)
