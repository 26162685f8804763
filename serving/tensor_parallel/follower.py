"""A rank after the first: it makes each step that it is sent, and moves its own heads' KV."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from socket import socket
from typing import Any

from common.addresses import Address
from engine.batch import Batch
from engine.distributed.sharding import HeadRoute, head_routes
from engine.kv_cache.push import KVPush, LinkSet, open_links
from engine.models.lora import AdapterFiles, parse_adapter
from engine.plan import PushChunk
from engine.startup import LoadedModel
from kv_transfer.grpc_transport import GrpcReceiver
from kv_transfer.interface import Link, Receiver, Region, Sender, TransferError
from serving.tensor_parallel.channel import RpcChannel, StepChannel


class Follower:
    def __init__(
        self,
        model: LoadedModel,
        calls: socket,
        senders: Mapping[str, Sender],
        receivers: Mapping[str, Receiver],
    ) -> None:
        self.dismissed = False
        self._model, self._senders, self._receivers = model, senders, receivers
        self._loop = asyncio.get_running_loop()
        self._connecting: dict[int, asyncio.Task[dict[HeadRoute, Link]]] = {}  # by bundle
        self._link_sets: dict[int, LinkSet] = {}
        self._pushes: dict[int, KVPush] = {}  # unless their links had been closed
        self._pushed, self._stepped = Counter[int](), asyncio.Event()
        names = ("connect", "close_links", "finish_push", "fence", "checksum", "dismiss")
        self.calls = RpcChannel(calls, {name: getattr(self, f"_{name}") for name in names})
        if isinstance(receiver := receivers.get("grpc"), GrpcReceiver):
            receiver.may_write = self._may_write

    def follow(self, steps: StepChannel) -> None:
        """On a thread of its own. It ends only by raising."""
        model = self._model
        while True:
            facts, parts = steps.receive()
            if "adapter" in facts:
                files = AdapterFiles(*parts) if parts else None
                adapter = files and parse_adapter(files, model.lora_targets, model.hidden_size)
                model.worker.set_adapter(facts["adapter"], adapter.deltas if adapter else {})
                continue
            push_chunks = filter(None, map(self._push_chunk, facts["push_chunks"]))
            model.worker.run(Batch.unpack(facts, parts), list(push_chunks))
            if numbers := [told["push"] for told in facts["push_chunks"]]:
                self._loop.call_soon_threadsafe(self._note_pushed, numbers)

    def _push_chunk(self, told: dict[str, Any]) -> PushChunk | None:
        if not (push := self._pushes.get(told["push"])):
            if not (link_set := self._link_sets.get(told["link_set"])):
                return None
            regions = [Region(address, bytes.fromhex(key)) for address, key in told["regions"]]
            push = KVPush(link_set, regions, told["pool_blocks"])
            self._pushes[told["push"]] = push
        return PushChunk(push, told["runs"])

    def _note_pushed(self, numbers: list[int]) -> None:
        self._pushed.update(numbers)
        self._stepped.set()

    async def _connect(self, link_set: int, transport: str, targets: list[str]) -> list[Any]:
        shard = self._model.tp_group.shard
        if transport not in self._senders:
            raise TransferError(f"rank {shard.rank} cannot send by {transport}")
        every = head_routes(shard.ranks, len(targets), self._model.kv_heads)
        addresses = list(map(Address.parse, targets))
        opening = open_links(self._senders[transport], every, shard.rank, addresses)
        self._connecting[link_set] = asyncio.create_task(opening)
        links = await self._connecting[link_set]
        self._link_sets[link_set] = LinkSet(links)
        return [(link.epoch, link.lanes) for link in links.values()]

    async def _close_links(self, link_set: int, cause: str) -> None:
        if opening := self._connecting.pop(link_set, None):
            with contextlib.suppress(TransferError):
                await opening
                self._link_sets.pop(link_set).close(cause)

    async def _finish_push(self, push: int, push_chunks: int) -> int:
        while self._pushed[push] < push_chunks:
            self._stepped.clear()
            await self._stepped.wait()
        del self._pushed[push]
        if not (finishing := self._pushes.pop(push, None)):
            raise TransferError("its data connection had been closed")
        await finishing.finish()
        return finishing.size_bytes

    async def _fence(self, transport: str, epochs: list[int]) -> None:
        await asyncio.gather(*map(self._receivers[transport].fence, epochs))

    async def _checksum(self, blocks: list[int], heads: list[int]) -> int:
        return await self._model.worker.storage.checksum(blocks, range(*heads))

    async def _dismiss(self) -> None:
        self.dismissed = True

    async def _may_write(self, epoch: int, ranges: list[tuple[int, int]]) -> bool:
        blocks = self._model.worker.storage.blocks_at(ranges)
        with contextlib.suppress(TransferError):
            return bool(await self.calls.call("may_write", epoch=epoch, blocks=blocks))
        return False
