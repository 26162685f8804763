"""A server's ranks as one: what rank 0 does to its own pool, the others do to theirs."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from common.addresses import Address
from engine.batch import Batch
from engine.distributed.sharding import HeadRoute, head_routes
from engine.kv_cache.push import LinkSet, open_links
from engine.models.lora import Adapter, AdapterFiles
from engine.plan import PushChunk
from engine.startup import LoadedModel
from kv_transfer.interface import Sender, TransferError
from serving.tensor_parallel.channel import FollowerHandle, RpcChannel


class TPLeader:
    def __init__(
        self, model: LoadedModel, others: Sequence[FollowerHandle], on_loss: Callable[[str], None]
    ) -> None:
        self.count, self.others = 1 + len(others), others
        # Whether an epoch may write these blocks.
        self.may_write: Callable[[int, list[int]], bool] = lambda epoch, blocks: False
        self._worker, self._kv_heads, self._on_loss = model.worker, model.kv_heads, on_loss
        self._calls = [RpcChannel(it.calls, {"may_write": self._may_write}) for it in others]
        self._watching = [asyncio.create_task(self._watch(rank)) for rank in range(1, self.count)]
        if others:
            self._worker.announce = self._announce

    def head_routes(self, sources: int, targets: int) -> list[HeadRoute]:
        return head_routes(sources, targets, self._kv_heads)

    async def dismiss(self) -> None:
        """Lets the others exit with 0 when this process does."""
        for task in self._watching:
            task.cancel()
        if self.others:
            await asyncio.wait([asyncio.create_task(self._settle("dismiss"))], timeout=1)

    def set_adapter(self, digest: str, loaded: tuple[Adapter, AdapterFiles] | None) -> None:
        """On the engine's thread, so that every rank does it between the same two steps."""
        self._worker.set_adapter(digest, loaded[0].deltas if loaded else {})
        for other in self.others:
            files = [loaded[1].config, loaded[1].weights] if loaded else []
            other.steps.send({"adapter": digest}, files)

    async def connect(self, sender: Sender, transport: str, targets: list[Address]) -> LinkSet:
        every = self.head_routes(self.count, len(targets))
        link_set = LinkSet(await open_links(sender, every, 0, targets), every, others=self)
        try:
            asked = {"transport": transport, "targets": list(map(str, targets))}
            theirs = await self._ask("connect", link_set=link_set.number, **asked)
        except BaseException:
            link_set.close("another rank could not connect")
            raise
        links = [(link.epoch, link.lanes) for link in link_set.links.values()]
        links += [link for some in theirs for link in some]
        link_set.epochs.extend(epoch for epoch, _ in links)
        link_set.lanes.extend(lanes for _, lanes in links)
        return link_set

    def close_links(self, link_set: int, cause: str) -> None:
        for calls in self._calls:
            calls.tell("close_links", link_set=link_set, cause=cause)

    async def finish_push(self, push: int, push_chunks: int) -> int:
        return sum(await self._ask("finish_push", push=push, push_chunks=push_chunks))

    async def fence(self, transport: str, epochs: Sequence[int]) -> None:
        """On the other ranks. One that has gone takes no more puts either."""
        await self._settle("fence", transport=transport, epochs=list(epochs))

    async def checksum(self, blocks: list[int], parts: list[tuple[int, range]]) -> int:
        """The sum of those of some heads on some ranks."""
        sums = [
            self._calls[rank - 1].call("checksum", blocks=blocks, heads=[it.start, it.stop])
            if rank
            else self._worker.storage.checksum(blocks, it)
            for rank, it in parts
        ]
        outcomes = await asyncio.gather(*sums, return_exceptions=True)
        return sum(it for it in outcomes if isinstance(it, int)) % 2**32  # A lost part fails it.

    def _announce(self, batch: Batch, push_chunks: list[PushChunk]) -> None:
        facts, parts = batch.pack()
        facts["push_chunks"] = [
            {
                "push": push.number,
                "link_set": push.link_set.number,
                "regions": [(it.address, it.key.hex()) for it in push.regions],
                "pool_blocks": push.pool_blocks,
                "runs": push_chunk.runs,
            }
            for push_chunk in push_chunks
            if (push := push_chunk.push).announce()
        ]
        for other in self.others:
            other.steps.send(facts, parts)

    async def _ask(self, name: str, **arguments: Any) -> list[Any]:
        """Raises only once all have answered, since the caller may then reuse their blocks."""
        for outcome in (outcomes := await self._settle(name, **arguments)):
            if isinstance(outcome, TransferError):
                raise outcome
        return outcomes

    async def _settle(self, name: str, **arguments: Any) -> list[Any]:
        asked = (calls.call(name, **arguments) for calls in self._calls)
        return await asyncio.gather(*asked, return_exceptions=True)

    async def _may_write(self, epoch: int, blocks: list[int]) -> bool:
        return self.may_write(epoch, blocks)

    async def _watch(self, rank: int) -> None:
        await asyncio.shield(self._calls[rank - 1].closed)
        self._on_loss(f"rank {rank} is gone")
