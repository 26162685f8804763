"""A decode rank's puts of cached blocks back into a prefill server's pools."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from engine.distributed.sharding import HeadRoute, Shard, return_routes
from engine.kv_cache.layout import BlockRuns, KVLayout
from kv_transfer.interface import Receiver, Region, TransferError
from kv_transfer.push import LinkPush


class ReturnLink(NamedTuple):
    """The prefill server's end of the connection that serves one of `return_routes`."""

    epoch: int
    address: int
    key: str  # its pool's remote key, in hex

    @classmethod
    def of(cls, epoch: int, region: Region) -> "ReturnLink":
        return cls(epoch, region.address, region.key.hex())


def routes_back(*, prefill_ranks: int, decode_ranks: int, kv_heads: int) -> list[HeadRoute]:
    """`return_routes`, each from its decode rank to its prefill rank."""
    return [
        route.reversed(len(Shard(route.source, prefill_ranks).kv_heads(kv_heads)))
        for route in return_routes(prefill_ranks, decode_ranks, kv_heads)
    ]


async def put_back(
    layout: KVLayout,
    receiver: Receiver,
    *,
    links: Sequence[tuple[HeadRoute, ReturnLink]],
    runs: BlockRuns,
    pool_blocks: int,
) -> int:
    """Returns the bytes sent, once none is in flight. Raises `TransferError` if any was lost."""
    pushes = []
    for route, (epoch, address, key) in links:
        if not (link := receiver.link(epoch)):
            raise TransferError("the data connection is closed")
        pushes.append((route, LinkPush(link, Region(address, bytes.fromhex(key)))))
    for layer in range(layout.layers):
        for route, push in pushes:
            push.put(layout.ranges(layer, runs, pool_blocks, route), written=lambda: True)
    for outcome in await asyncio.gather(*(it.finish() for _, it in pushes), return_exceptions=True):
        if outcome:
            raise outcome
    return sum(push.size_bytes for _, push in pushes)
