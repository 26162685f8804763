"""The data connections from this server's TP ranks to those of one decode node."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from common.addresses import Address
from engine.distributed.sharding import HeadRoute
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
    # These three cover all ranks, and only rank 0 has them.
    head_routes: Sequence[HeadRoute] = ()
    epochs: Sequence[int] = ()
    lanes: Sequence[str] = ()
    followers: FollowerRanks | None = None
    id: int = field(default_factory=itertools.count().__next__)

    @property
    def transport(self) -> str:
        return next(iter(self.links.values())).transport

    @property
    def open(self) -> bool:
        return all(link.open for link in self.links.values())

    def close(self, cause: str) -> None:
        for link in self.links.values():
            link.close(cause)
        if self.followers:
            self.followers.close_links(self.id, cause)


async def open_links(
    sender: Sender, head_routes: Sequence[HeadRoute], *, rank: int, targets: Sequence[Address]
) -> dict[HeadRoute, Link]:
    """Opens all of one rank's links, or none. `targets` are the data ports of the node's ranks."""
    links: dict[HeadRoute, Link] = {}
    try:
        for route in (it for it in head_routes if it.source == rank):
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
    return links
