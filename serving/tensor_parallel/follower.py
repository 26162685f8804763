"""A rank after the first: it makes each step that it is sent, and moves its own heads' KV."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from socket import socket
from typing import Any

from common.addresses import Address
from engine.batch import Batch
from engine.distributed.sharding import Strand, strands
from engine.kv_cache.push import Bundle, Shipping, open_links
from engine.models.lora import AdapterFiles, parse_adapter
from engine.plan import Shipment
from engine.startup import LoadedModel
from kv_transfer.grpc_transport import GrpcReceiver
from kv_transfer.interface import Link, Receiver, Region, Sender, TransferError
from serving.tensor_parallel.channel import Calls, Steps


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
        self._connecting: dict[int, asyncio.Task[dict[Strand, Link]]] = {}  # by bundle
        self._bundles: dict[int, Bundle] = {}
        self._shippings: dict[int, Shipping] = {}  # unless their links had been closed
        self._shipped, self._stepped = Counter[int](), asyncio.Event()
        names = ("connect", "close_links", "finish_shipping", "fence", "checksum", "dismiss")
        self.calls = Calls(calls, {name: getattr(self, f"_{name}") for name in names})
        if isinstance(receiver := receivers.get("grpc"), GrpcReceiver):
            receiver.may_write = self._may_write

    def follow(self, steps: Steps) -> None:
        """On a thread of its own. It ends only by raising."""
        model = self._model
        while True:
            facts, parts = steps.receive()
            if "adapter" in facts:
                files = AdapterFiles(*parts) if parts else None
                adapter = files and parse_adapter(files, model.sites, model.hidden_size)
                model.worker.set_adapter(facts["adapter"], adapter.changes if adapter else {})
                continue
            shipments = filter(None, map(self._shipment, facts["shipments"]))
            model.worker.run(Batch.unpack(facts, parts), list(shipments))
            if numbers := [told["shipping"] for told in facts["shipments"]]:
                self._loop.call_soon_threadsafe(self._note_shipped, numbers)

    def _shipment(self, told: dict[str, Any]) -> Shipment | None:
        if not (shipping := self._shippings.get(told["shipping"])):
            if not (bundle := self._bundles.get(told["bundle"])):
                return None
            regions = [Region(address, bytes.fromhex(key)) for address, key in told["regions"]]
            shipping = Shipping(bundle, regions, told["pool_blocks"])
            self._shippings[told["shipping"]] = shipping
        return Shipment(shipping, told["runs"])

    def _note_shipped(self, numbers: list[int]) -> None:
        self._shipped.update(numbers)
        self._stepped.set()

    async def _connect(self, bundle: int, transport: str, targets: list[str]) -> list[Any]:
        shard = self._model.team.shard
        if transport not in self._senders:
            raise TransferError(f"rank {shard.rank} cannot send by {transport}")
        every = strands(shard.ranks, len(targets), self._model.kv_heads)
        addresses = list(map(Address.parse, targets))
        opening = open_links(self._senders[transport], every, shard.rank, addresses)
        self._connecting[bundle] = asyncio.create_task(opening)
        links = await self._connecting[bundle]
        self._bundles[bundle] = Bundle(links)
        return [(link.epoch, link.lanes) for link in links.values()]

    async def _close_links(self, bundle: int, cause: str) -> None:
        if opening := self._connecting.pop(bundle, None):
            with contextlib.suppress(TransferError):
                await opening
                self._bundles.pop(bundle).close(cause)

    async def _finish_shipping(self, shipping: int, shipments: int) -> int:
        while self._shipped[shipping] < shipments:
            self._stepped.clear()
            await self._stepped.wait()
        del self._shipped[shipping]
        if not (finishing := self._shippings.pop(shipping, None)):
            raise TransferError("its data connection had been closed")
        await finishing.finish()
        return finishing.size_bytes

    async def _fence(self, transport: str, epochs: list[int]) -> None:
        await asyncio.gather(*map(self._receivers[transport].fence, epochs))

    async def _checksum(self, blocks: list[int], heads: list[int]) -> int:
        return await self._model.worker.pool.checksum(blocks, range(*heads))

    async def _dismiss(self) -> None:
        self.dismissed = True

    async def _may_write(self, epoch: int, ranges: list[tuple[int, int]]) -> bool:
        blocks = self._model.worker.pool.blocks_at(ranges)
        with contextlib.suppress(TransferError):
            return bool(await self.calls.call("may_write", epoch=epoch, blocks=blocks))
        return False
