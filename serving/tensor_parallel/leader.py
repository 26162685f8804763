"""Rank 0's side of KV transfer: it moves its own heads, and has the followers move theirs."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from common.addresses import Address
from engine.distributed.sharding import Shard, head_routes, return_routes
from engine.kv_cache.layout import BlockRuns
from engine.kv_cache.links import LinkSet, link_routes, open_links
from engine.kv_cache.push import KVPush, PushTable
from engine.kv_cache.returns import ReturnLink, put_back, routes_back
from engine.kv_cache.storage import KVStorage
from kv_transfer.interface import Receiver, Region, Sender, TransferError
from kv_transfer.transports import PoolMappings
from serving.ranks import RankCallbacks, RanksInfo, ReceiverEndpoint
from serving.tensor_parallel.handshake import FollowerHandle, open_calls
from serving.tiers.rank import RankTiers

log = logging.getLogger(__name__)


class TPLeader:
    """Implements `Ranks`. Every server has one, also with a single rank."""

    def __init__(
        self,
        storage: KVStorage,
        pushes: PushTable,
        *,
        kv_heads: int,
        senders: Mapping[str, Sender] | None = None,
        receivers: Mapping[str, Receiver] | None = None,
        advertise_host: str = "",
        tiers: RankTiers | None = None,
        followers: Sequence[FollowerHandle] = (),
        callbacks: RankCallbacks | None = None,
    ) -> None:
        """`senders`, `receivers` and `tiers` are rank 0's own."""
        self._storage, self._pushes, self._kv_heads = storage, pushes, kv_heads
        self._senders, self._receivers = senders or {}, receivers or {}
        self._tiers, self._callbacks = tiers or RankTiers(), callbacks or RankCallbacks()
        self._count = 1 + len(followers)
        self._mappings = PoolMappings(self._senders, self._receivers)
        self.info = RanksInfo(
            count=self._count,
            sends_by=list(self._senders),
            endpoints={
                name: [
                    ReceiverEndpoint(host=advertise_host, port=own.port, region=own.region),
                    *(_endpoint(it, name) for it in followers),
                ]
                for name, own in self._receivers.items()
                if all(name in it.endpoints for it in followers)
            },
            tiers=[tier.name for tier in self._tiers.tiers],
        )
        self._channels = [open_calls(it.calls) for it in followers]
        for channel in self._channels:
            channel.serve({"may_write": self._callbacks.may_write})
        self._watching = [asyncio.create_task(self._watch(rank)) for rank in range(1, self._count)]

    async def dismiss(self) -> None:
        for task in self._watching:
            task.cancel()
        if self._channels:
            await asyncio.wait([asyncio.create_task(self._gather("dismiss"))], timeout=1)

    async def connect(self, transport: str, targets: list[Address]) -> LinkSet:
        sender = self._senders[transport]
        sizes = {"sources": self._count, "targets": len(targets), "kv_heads": self._kv_heads}
        shard = Shard(0, self._count)
        own = await open_links(sender, shard=shard, kv_heads=self._kv_heads, targets=targets)
        link_set = replace(own, head_routes=head_routes(**sizes), followers=self)
        try:
            by_follower = await self._call_all(
                "connect",
                link_set_id=link_set.id,
                transport=transport,
                targets=list(map(str, targets)),
            )
        except BaseException:
            link_set.close("another rank could not connect")
            raise
        by_rank = [iter(links) for links in (own.describe(), *by_follower)]
        links = {route: next(by_rank[route.source]) for route in link_routes(**sizes)}
        # In the order of the ranks, as a released node expects.
        forward = sorted(link_set.head_routes, key=lambda route: route.source)
        epochs, lanes, _ = zip(*(links[route] for route in forward), strict=True)
        routes = return_routes(**sizes)
        returns = {route: end for route in routes if (end := links[route][2])}
        returns = returns if len(returns) == len(routes) else {}
        return replace(link_set, epochs=epochs, lanes=lanes, returns=returns)

    async def fence_links(self, link_set: LinkSet, cause: str) -> None:
        link_set.close(cause)
        await link_set.wait_closed()
        await self._gather("close_links", link_set_id=link_set.id, cause=cause)

    def open_push(self, push_id: int, link_set: LinkSet, **details: Any) -> KVPush:
        self._pushes.open(push := KVPush(push_id, link_set, **details))
        return push

    def close_push(self, push: KVPush) -> None:
        self._pushes.close(push.id)

    async def is_receiving(self, transport: str, epoch: int) -> bool:
        return self._receivers[transport].is_open(epoch)

    async def return_blocks(
        self,
        *,
        transport: str,
        prefill_ranks: int,
        links: list[ReturnLink],
        runs: BlockRuns,
        pool_blocks: int,
    ) -> int:
        routes = routes_back(
            prefill_ranks=prefill_ranks, decode_ranks=self._count, kv_heads=self._kv_heads
        )
        pairs, receiver = zip(routes, links, strict=True), self._receivers[transport]
        own_links = [(route, link) for route, link in pairs if not route.source]
        outcomes = await asyncio.gather(
            put_back(
                self._storage.layout, receiver, links=own_links, runs=runs, pool_blocks=pool_blocks
            ),
            self._call_all(
                "return_blocks",
                transport=transport,
                prefill_ranks=prefill_ranks,
                links=links,
                runs=runs,
                pool_blocks=pool_blocks,
            ),
            return_exceptions=True,
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        own, others = cast(tuple[int, list[int]], outcomes)
        return own + sum(others)

    def close_links(self, link_set_id: int, cause: str) -> None:
        for channel in self._channels:
            channel.notify("close_links", link_set_id=link_set_id, cause=cause)

    async def finish_push(self, push_id: int, chunks: int) -> int:
        return sum(await self._call_all("finish_push", push_id=push_id, chunks=chunks))

    async def fence(self, transport: str, epochs: Sequence[int]) -> None:
        """A follower that has died takes no more puts either."""
        await asyncio.gather(
            *map(self._receivers[transport].fence, epochs),
            self._gather("fence", transport=transport, epochs=list(epochs)),
        )

    async def unmap_pool(self) -> None:
        await self._mappings.unmap_pool()
        await self._call_all("unmap_pool")

    async def map_pool(self) -> RanksInfo:
        by_rank = [await self._mappings.map_pool(), *await self._call_all("map_pool")]
        endpoints = {
            name: [replace(it, region=new[name]) for it, new in zip(old, by_rank, strict=True)]
            for name, old in self.info.endpoints.items()
        }
        self.info = replace(self.info, endpoints=endpoints)
        return self.info

    async def call_tiers(self, method: str, **arguments: Any) -> list[Any]:
        own = getattr(self._tiers, method)(**arguments)
        if not self._channels:
            return [await own]
        first, others = await asyncio.gather(own, self._gather(f"tiers.{method}", **arguments))
        if error := next((it for it in others if isinstance(it, Exception)), None):
            log.warning("a rank's cache tiers did not answer: %s", error)
            return []
        return [first, *others]

    async def checksum(self, blocks: list[int], parts: list[tuple[int, range]]) -> int:
        checksums = [
            self._channels[rank - 1].call("checksum", blocks=blocks, heads=it)
            if rank
            else self._storage.checksum(blocks, it)
            for rank, it in parts
        ]
        outcomes = await asyncio.gather(*checksums, return_exceptions=True)
        # A part that fails is left out, so the sum will not match the other server's.
        return sum(it for it in outcomes if isinstance(it, int)) % 2**32

    async def _call_all(self, name: str, **arguments: Any) -> list[Any]:
        """Raises only once all have answered, since the caller may then reuse their blocks."""
        for outcome in (outcomes := await self._gather(name, **arguments)):
            if isinstance(outcome, TransferError):
                raise outcome
        return outcomes

    async def _gather(self, name: str, **arguments: Any) -> list[Any]:
        """Calls every follower, and returns each one's result or error."""
        calls = (channel.call(name, **arguments) for channel in self._channels)
        return await asyncio.gather(*calls, return_exceptions=True)

    async def _watch(self, rank: int) -> None:
        await asyncio.shield(self._channels[rank - 1].closed)
        self._callbacks.on_loss(f"rank {rank} is gone")


def _endpoint(follower: FollowerHandle, transport: str) -> ReceiverEndpoint:
    found = follower.endpoints[transport]
    return ReceiverEndpoint(
        host=found["host"] or follower.host,
        port=found["port"],
        region=Region(found["address"], bytes.fromhex(found["key"]), found["emulated"]),
    )
