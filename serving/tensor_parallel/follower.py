"""A follower rank's side of KV transfer: it answers rank 0's calls, for its own heads."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from socket import socket
from typing import Any

from common.addresses import Address
from engine.distributed.sharding import HeadRoute, Shard, head_routes
from engine.kv_cache.links import LinkSet, open_links
from engine.kv_cache.push import PushTable
from engine.kv_cache.storage import KVStorage
from kv_transfer.interface import Link, Receiver, Sender, TransferError, TransportUnavailable
from serving.tensor_parallel.rpc import RpcChannel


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
    ) -> None:
        self.dismissed = False
        self._storage, self._pushes, self._shard, self._kv_heads = storage, pushes, shard, kv_heads
        self._senders, self._receivers = senders, receivers
        self._loop = asyncio.get_running_loop()
        self._connecting: dict[int, asyncio.Task[dict[HeadRoute, Link]]] = {}  # by link set
        self._chunks_pushed, self._stepped = Counter[int](), asyncio.Event()
        names = ("connect", "close_links", "finish_push", "fence", "checksum", "dismiss")
        self.channel = RpcChannel(calls, {name: getattr(self, f"_{name}") for name in names})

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
            head_routes(self._shard.ranks, len(targets), self._kv_heads),
            rank=self._shard.rank,
            targets=list(map(Address.parse, targets)),
        )
        self._connecting[link_set_id] = asyncio.create_task(opening)
        links = await self._connecting[link_set_id]
        self._pushes.link_sets[link_set_id] = LinkSet(links)
        return [(link.epoch, link.lanes) for link in links.values()]

    async def _close_links(self, link_set_id: int, cause: str) -> None:
        if opening := self._connecting.pop(link_set_id, None):
            with contextlib.suppress(TransferError):
                await opening
                self._pushes.link_sets.pop(link_set_id).close(cause)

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

    async def _checksum(self, blocks: list[int], heads: list[int]) -> int:
        return await self._storage.checksum(blocks, range(*heads))

    async def _dismiss(self) -> None:
        self.dismissed = True
