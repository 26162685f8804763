"""Rank 0's side of KV transfer: what it does for its own heads, it has the followers do too."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from common.addresses import Address
from engine.distributed.sharding import HeadRoute, Shard, head_routes, return_routes
from engine.kv_cache.layout import BlockRuns
from engine.kv_cache.links import LinkSet, link_routes, open_links
from engine.kv_cache.push import PushTable
from engine.kv_cache.returns import ReturnLink, put_back, routes_back
from engine.kv_cache.storage import KVStorage
from kv_transfer.interface import Receiver, Sender, TransferError
from serving.tensor_parallel.handshake import FollowerHandle
from serving.tensor_parallel.rpc import RpcChannel


class TPLeader:
    """Every server has one, also with a single rank.

    `may_write` tells a follower whether a data connection's epoch may write some blocks. Only a
    decode node, which has the leases, passes it.
    """

    def __init__(
        self,
        storage: KVStorage,
        pushes: PushTable,
        *,
        kv_heads: int,
        followers: Sequence[FollowerHandle] = (),
        on_loss: Callable[[str], None] = lambda cause: None,
        may_write: Callable[[int, list[int]], bool] = lambda epoch, blocks: False,
    ) -> None:
        async def answer_may_write(epoch: int, blocks: list[int]) -> bool:
            return may_write(epoch, blocks)

        self.count, self.followers, self.pushes = 1 + len(followers), followers, pushes
        self._storage, self._kv_heads, self._on_loss = storage, kv_heads, on_loss
        self._channels = [RpcChannel(it.calls, {"may_write": answer_may_write}) for it in followers]
        self._watching = [asyncio.create_task(self._watch(rank)) for rank in range(1, self.count)]

    def head_routes(self, sources: int, targets: int) -> list[HeadRoute]:
        return head_routes(sources, targets, self._kv_heads)

    async def dismiss(self) -> None:
        """Tells the followers that this process's exit is no failure, so that they exit with 0."""
        for task in self._watching:
            task.cancel()
        if self.followers:
            await asyncio.wait([asyncio.create_task(self.gather("dismiss"))], timeout=1)

    async def connect(self, sender: Sender, *, transport: str, targets: list[Address]) -> LinkSet:
        """Opens every rank's links to a decode node. `targets` are its ranks' data ports."""
        sizes = (self.count, len(targets), self._kv_heads)
        shard = Shard(0, self.count)
        own = await open_links(sender, shard=shard, kv_heads=self._kv_heads, targets=targets)
        link_set = replace(own, head_routes=head_routes(*sizes), followers=self)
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
        links = {route: next(by_rank[route.source]) for route in link_routes(*sizes)}
        # In the order of the ranks, as a released node expects.
        forward = sorted(link_set.head_routes, key=lambda route: route.source)
        epochs, lanes, _ = zip(*(links[route] for route in forward), strict=True)
        routes = return_routes(*sizes)
        returns = {route: ReturnLink(*end) for route in routes if (end := links[route][2])}
        returns = returns if len(returns) == len(routes) else {}
        return replace(link_set, epochs=epochs, lanes=lanes, returns=returns)

    async def fence_links(self, link_set: LinkSet, cause: str) -> None:
        """Closes them, and returns when the node's puts can no longer land on any rank."""
        link_set.close(cause)
        await link_set.wait_closed()
        await self.gather("close_links", link_set_id=link_set.id, cause=cause)

    def routes_back(self, prefill_ranks: int) -> list[HeadRoute]:
        return routes_back(
            prefill_ranks=prefill_ranks, decode_ranks=self.count, kv_heads=self._kv_heads
        )

    async def return_blocks(
        self,
        receiver: Receiver,
        *,
        transport: str,
        prefill_ranks: int,
        links: list[ReturnLink],
        runs: BlockRuns,
        pool_blocks: int,
    ) -> int:
        """On a decode node: every rank puts its heads. Ends only once no put is in flight."""
        pairs = zip(self.routes_back(prefill_ranks), links, strict=True)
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
        """Fences the epochs on the followers. One that has died takes no more puts either."""
        await self.gather("fence", transport=transport, epochs=list(epochs))

    async def checksum(self, blocks: list[int], parts: list[tuple[int, range]]) -> int:
        """Sums the blocks' checksums over `parts`, each a rank and some of its heads."""
        checksums = [
            self._channels[rank - 1].call("checksum", blocks=blocks, heads=[it.start, it.stop])
            if rank
            else self._storage.checksum(blocks, it)
            for rank, it in parts
        ]
        outcomes = await asyncio.gather(*checksums, return_exceptions=True)
        # A part that fails is left out, so the sum will not match the other server's.
        return sum(it for it in outcomes if isinstance(it, int)) % 2**32

    async def _call_all(self, name: str, **arguments: Any) -> list[Any]:
        """Raises only once all have answered, since the caller may then reuse their blocks."""
        for outcome in (outcomes := await self.gather(name, **arguments)):
            if isinstance(outcome, TransferError):
                raise outcome
        return outcomes

    async def gather(self, name: str, **arguments: Any) -> list[Any]:
        """Calls every follower, and returns each one's result or error."""
        calls = (channel.call(name, **arguments) for channel in self._channels)
        return await asyncio.gather(*calls, return_exceptions=True)

    async def _watch(self, rank: int) -> None:
        await asyncio.shield(self._channels[rank - 1].closed)
        self._on_loss(f"rank {rank} is gone")
