"""The data connections from this server's TP ranks to those of one decode node."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from common.addresses import Address
from engine.distributed.sharding import HeadRoute, Shard, head_routes, return_routes
from engine.kv_cache.returns import ReturnLink
from kv_transfer.interface import Link, Sender, TransferError, TransportUnavailable


class FollowerRanks(Protocol):
    """Rank 0's handle on the other ranks, each of which puts its own heads over its own links."""

    def close_links(self, link_set_id: int, cause: str) -> None: ...

    async def finish_push(self, push_id: int, chunks: int) -> int:
        """Waits until that many chunks have been sent and have landed. Returns their bytes."""


@dataclass(frozen=True)
class LinkSet:
    """One link for each head route. They are used together, and closed together."""

    links: Mapping[HeadRoute, Link]  # this rank's own
    return_only: Sequence[Link] = ()  # its others, if it holds heads that it sends to no rank
    # These four cover all ranks, and only rank 0 has them.
    head_routes: Sequence[HeadRoute] = ()
    epochs: Sequence[int] = ()
    lanes: Sequence[str] = ()
    # By each of `return_routes`. Empty if the node's puts to some rank could not be fenced.
    returns: Mapping[HeadRoute, ReturnLink] = field(default_factory=dict)
    followers: FollowerRanks | None = None
    id: int = field(default_factory=itertools.count().__next__)

    @property
    def transport(self) -> str:
        return self._own[0].transport

    @property
    def open(self) -> bool:
        return all(link.open for link in self._own)

    def close(self, cause: str) -> None:
        for link in self._own:
            link.close(cause)
        if self.followers:
            self.followers.close_links(self.id, cause)

    async def wait_closed(self) -> None:
        """For this rank's links."""
        for link in self._own:
            await link.wait_closed()

    def describe(self) -> list[tuple[int, str, ReturnLink | None]]:
        """This rank's links, for rank 0, in the order of `link_routes`."""
        return [
            (it.epoch, it.lanes, ReturnLink.of(it.epoch, it.region) if it.region else None)
            for it in self._own
        ]

    @property
    def _own(self) -> list[Link]:
        return [*self.links.values(), *self.return_only]


def link_routes(sources: int, targets: int, kv_heads: int) -> list[HeadRoute]:
    """All the routes that need a link: `head_routes`, and then the other `return_routes`."""
    routes = head_routes(sources, targets, kv_heads) + return_routes(sources, targets, kv_heads)
    return list(dict.fromkeys(routes))


async def open_links(
    sender: Sender, *, shard: Shard, kv_heads: int, targets: Sequence[Address]
) -> LinkSet:
    """Opens all of one rank's links, or none. `targets` are the data ports of the node's ranks."""
    links: dict[HeadRoute, Link] = {}
    sizes = {"sources": shard.ranks, "targets": len(targets), "kv_heads": kv_heads}
    try:
        for route in (it for it in link_routes(**sizes) if it.source == shard.rank):
            try:
                links[route] = await sender.connect(address := targets[route.target])
            except TransportUnavailable:
                raise
            except TransferError as error:
                raise TransferError(
                    f"its data port {address} cannot be reached ({error})"
                ) from None
    except BaseException:
        LinkSet(links).close("another link could not be made")
        raise
    forward = {route: links.pop(route) for route in head_routes(**sizes) if route in links}
    return LinkSet(forward, return_only=[*links.values()])
