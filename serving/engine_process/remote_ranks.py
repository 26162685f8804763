"""`Ranks`, in a process that does not hold the KV pool."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from common.addresses import Address
from common.ipc.channel import Channel
from common.tasks import Tasks
from engine.kv_cache.layout import BlockRuns
from kv_transfer.interface import TransferError
from serving.engine_process.wire import LinksInfo, PushResult
from serving.ranks import RankCallbacks, RanksInfo


class RemoteLinks:
    def __init__(self, channel: Channel, info: LinksInfo) -> None:
        self.id, self.transport, self.head_routes = info.id, info.transport, info.head_routes
        self.epochs, self.lanes, self.returns = info.epochs, info.lanes, info.returns
        self.open, self._channel = True, channel

    def close(self, cause: str) -> None:
        self.open = False
        self._channel.notify("close_links", self.id, cause)


class RemotePush:
    def __init__(self, channel: Channel, push_id: int, link_set: RemoteLinks) -> None:
        self.id, self.link_set, self._channel = push_id, link_set, channel
        self.size_bytes, self.in_flight_s = 0, 0.0
        self.runs: BlockRuns = []
        self.draft_offset: int | None = None
        self._finishing: asyncio.Task[str] | None = None

    def stop(self) -> asyncio.Task[str]:
        self._finishing = self._finishing or asyncio.create_task(self._finish())
        return self._finishing

    async def finish(self) -> None:
        if error := await asyncio.shield(self.stop()):
            raise TransferError(error)

    async def _finish(self) -> str:
        try:
            result: PushResult = await self._channel.call("finish_push", self.id)
        except TransferError as error:
            return str(error)
        self.size_bytes, self.in_flight_s = result.size_bytes, result.in_flight_s
        self.runs, self.draft_offset = result.runs, result.draft_offset
        return result.error


class RemoteRanks:
    """Once the engine's process is gone, nothing can write to its pool, so every fence holds."""

    def __init__(self, channel: Channel, info: RanksInfo, callbacks: RankCallbacks) -> None:
        self.info, self._channel, self._tasks = info, channel, Tasks()
        self._link_sets: WeakValueDictionary[int, RemoteLinks] = WeakValueDictionary()
        channel.serve({"links_closed": self._note_closed, **vars(callbacks)})

    async def connect(self, transport: str, targets: list[Address]) -> RemoteLinks:
        connecting = self._tasks.spawn(self._connect(transport, targets))
        try:
            return await asyncio.shield(connecting)
        except asyncio.CancelledError:
            connecting.add_done_callback(_close_unwanted)
            raise

    async def fence_links(self, link_set: RemoteLinks, cause: str) -> None:
        link_set.open = False
        await self._call_or(None, "fence_links", link_set.id, cause)

    def open_push(self, push_id: int, link_set: RemoteLinks, **details: Any) -> RemotePush:
        self._channel.notify("open_push", push_id, link_set.id, **details)
        return RemotePush(self._channel, push_id, link_set)

    def close_push(self, push: RemotePush) -> None:
        self._tasks.spawn(push.stop())

    async def is_receiving(self, transport: str, epoch: int) -> bool:
        return bool(await self._call_or(False, "is_receiving", transport, epoch))

    async def fence(self, transport: str, epochs: Sequence[int]) -> None:
        await self._call_or(None, "fence", transport, epochs)

    async def return_blocks(self, **details: Any) -> int:
        return int(await self._channel.call("return_blocks", **details))

    async def checksum(self, blocks: list[int], parts: list[tuple[int, range]]) -> int:
        return int(await self._call_or(0, "checksum", blocks, parts))

    async def unmap_pool(self) -> None:
        await self._channel.call("unmap_pool")

    async def map_pool(self) -> RanksInfo:
        info: RanksInfo = await self._channel.call("map_pool")
        self.info = info
        return info

    async def call_tiers(self, method: str, **arguments: Any) -> list[Any]:
        return list(await self._call_or([], "call_tiers", method, **arguments))

    async def dismiss(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self._call_or(None, "dismiss")

    async def _connect(self, transport: str, targets: list[Address]) -> RemoteLinks:
        info = await self._channel.call("connect", transport, targets)
        link_set = self._link_sets[info.id] = RemoteLinks(self._channel, info)
        return link_set

    async def _call_or(self, if_gone: Any, name: str, /, *arguments: Any, **named: Any) -> Any:
        try:
            return await self._channel.call(name, *arguments, **named)
        except TransferError:
            if self._channel.closed.done():
                return if_gone
            raise

    def _note_closed(self, ids: list[int]) -> None:
        """A moment later, so that a `connect` whose reply came just before has its links."""

        def note() -> None:
            for link_set in filter(None, map(self._link_sets.get, ids)):
                link_set.open = False

        asyncio.get_running_loop().call_soon(note)


def _close_unwanted(connecting: asyncio.Future[RemoteLinks]) -> None:
    if not (connecting.cancelled() or connecting.exception()):
        connecting.result().close("it is no longer wanted")
