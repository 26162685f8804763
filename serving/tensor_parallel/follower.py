"""A follower rank's side of KV transfer: it answers rank 0's calls, for its own heads."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from socket import socket
from typing import Any

from common.addresses import Address
from common.ipc.channel import Handlers
from engine.distributed.sharding import Shard
from engine.kv_cache.layout import BlockRuns
from engine.kv_cache.links import LinkSet, open_links
from engine.kv_cache.push import PushTable
from engine.kv_cache.returns import ReturnLink, put_back, routes_back
from engine.kv_cache.storage import KVStorage
from kv_transfer.interface import Receiver, Sender, TransferError, TransportUnavailable
from kv_transfer.transports import PoolMappings
from serving.tensor_parallel.handshake import open_calls


class TPFollower:
    def __init__(
        self,
        calls: socket,
        *,
        storage: KVStorage,
        pushes: PushTable,
        shard: Shard,
        kv_heads: int,
        senders: Mapping[str, Sender],
        receivers: Mapping[str, Receiver],
        more_handlers: Handlers,
    ) -> None:
        self.dismissed = False
        self._storage, self._pushes, self._shard, self._kv_heads = storage, pushes, shard, kv_heads
        self._senders, self._receivers = senders, receivers
        self._loop = asyncio.get_running_loop()
        self._connecting: dict[int, asyncio.Task[LinkSet]] = {}  # by id, until it has closed
        self._chunks_pushed, self._stepped = Counter[int](), asyncio.Event()
        mappings = PoolMappings(senders, receivers)
        handlers: Handlers = {
            "connect": self._connect,
            "close_links": self._close_links,
            "finish_push": self._finish_push,
            "return_blocks": self._return_blocks,
            "fence": self._fence,
            "checksum": self._checksum,
            "unmap_pool": mappings.unmap_pool,
            "map_pool": mappings.map_pool,
            "dismiss": self._dismiss,
        }
        self.channel = open_calls(calls)
        self.channel.serve({**handlers, **more_handlers})

    def note_pushed(self, push_ids: list[int]) -> None:
        """Called on the thread that runs the steps, with the push id of each chunk of a step."""

        def note() -> None:
            self._chunks_pushed.update(push_ids)
            self._stepped.set()

        self._loop.call_soon_threadsafe(note)

    async def may_write(self, epoch: int, ranges: list[tuple[int, int]]) -> bool:
        """Asks rank 0, which has the leases."""
        blocks = self._storage.layout.blocks_at(ranges)
        with contextlib.suppress(TransferError):
            return bool(await self.channel.call("may_write", epoch=epoch, blocks=blocks))
        return False

    async def _connect(self, link_set_id: int, transport: str, targets: list[str]) -> list[Any]:
        if transport not in self._senders:
            raise TransportUnavailable(f"rank {self._shard.rank} has not loaded it")
        opening = open_links(
            self._senders[transport],
            shard=self._shard,
            kv_heads=self._kv_heads,
            targets=list(map(Address.parse, targets)),
        )
        self._connecting[link_set_id] = asyncio.create_task(opening)
        link_set = self._pushes.link_sets[link_set_id] = await self._connecting[link_set_id]
        return link_set.describe()

    async def _close_links(self, link_set_id: int, cause: str) -> None:
        """Returns once they are fenced."""
        if opening := self._connecting.get(link_set_id):
            with contextlib.suppress(TransferError):
                (link_set := await opening).close(cause)
                self._pushes.link_sets.pop(link_set_id, None)
                await link_set.wait_closed()
            self._connecting.pop(link_set_id, None)

    async def _return_blocks(
        self,
        transport: str,
        prefill_ranks: int,
        links: list[ReturnLink],
        runs: BlockRuns,
        pool_blocks: int,
    ) -> int:
        routes = routes_back(
            prefill_ranks=prefill_ranks, decode_ranks=self._shard.ranks, kv_heads=self._kv_heads
        )
        pairs = zip(routes, links, strict=True)
        return await put_back(
            self._storage.layout,
            self._receivers[transport],
            links=[(it, link) for it, link in pairs if it.source == self._shard.rank],
            runs=runs,
            pool_blocks=pool_blocks,
        )

    async def _finish_push(self, push_id: int, chunks: int) -> int:
        while self._chunks_pushed[push_id] < chunks:
            self._stepped.clear()
            await self._stepped.wait()
        del self._chunks_pushed[push_id]
        if not (push := self._pushes.close(push_id)):
            raise TransferError("its data connection had been closed")
        await push.finish()
        return push.size_bytes

    async def _fence(self, transport: str, epochs: list[int]) -> None:
        await asyncio.gather(*map(self._receivers[transport].fence, epochs))

    async def _checksum(self, blocks: list[int], heads: range) -> int:
        return await self._storage.checksum(blocks, heads)

    async def _dismiss(self) -> None:
        self.dismissed = True
