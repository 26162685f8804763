"""The engine process's end: it serves one engine and its ranks to the server's other processes.

Those are its **clients**: the server's own process, and then its API workers. Client n numbers its
jobs and calls from n, in steps of the number of clients, so an id names its client.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from common.addresses import Address
from common.ipc.channel import Channel, Handlers
from engine import messages
from engine.client import StartEngine
from engine.control import ControlCommand
from engine.kv_cache.links import LinkSet
from engine.kv_cache.push import KVPush
from engine.messages import JobCommand
from engine.output import EngineOutput
from engine.watchdog import CHECK_INTERVAL_S, StepWatchdog
from kv_transfer.interface import TransferError
from serving.engine_process.wire import LinksInfo, PushResult
from serving.ranks import RankCallbacks
from serving.tensor_parallel.leader import TPLeader

T = TypeVar("T")

OPENS_JOB = (messages.Reserve, messages.Adopt, messages.Receive)


class EngineService:
    """Sends each client one message for each of the engine's outputs."""

    def __init__(
        self, clients: Sequence[Channel], start_engine: StartEngine, watchdog: StepWatchdog
    ) -> None:
        self._loop, self._clients, self._watchdog = asyncio.get_running_loop(), clients, watchdog
        self._senders: deque[int] = deque()  # of the job commands that the engine has yet to handle
        self._handled, self._handled_by_client = 0, [0] * len(clients)
        self._jobs: list[set[int]] = [set() for _ in clients]
        # What each client has missed while it was starting. None once it has attached.
        self._missed: list[list[EngineOutput] | None] = [[] for _ in clients]
        self._submit = start_engine(lambda it: self._loop.call_soon_threadsafe(self._send, it))
        for index, client in enumerate(clients):
            client.serve(
                {"attach": partial(self._attach, index), "submit": partial(self._take, index)}
            )
        self._report_watchdog()

    def fail(self, cause: str) -> None:
        self._send(EngineOutput(died=cause))

    def _send(self, output: EngineOutput) -> None:
        if len(self._clients) == 1:
            return self._deliver(0, output)
        while output.stats and self._handled < output.stats.job_commands:
            self._handled += 1
            self._handled_by_client[self._senders.popleft()] += 1
        events, replies = self._by_client(output.events), self._by_client(output.replies)
        for index, handled in enumerate(self._handled_by_client):
            own = replace(
                output,
                events=events[index],
                replies=replies[index],
                stats=output.stats and replace(output.stats, job_commands=handled),
                other_jobs=sum(map(len, self._jobs)) - len(self._jobs[index]),
            )
            # Only the server's own process saves blocks to the cache tiers.
            self._deliver(index, replace(own, to_save={}, retained=()) if index else own)

    def _deliver(self, client: int, output: EngineOutput) -> None:
        if (missed := self._missed[client]) is None:
            self._clients[client].notify("output", output)
        elif output.cache_events or output.died:
            missed.append(output)

    def _attach(self, client: int) -> None:
        missed, self._missed[client] = self._missed[client], None
        for output in missed or ():
            self._deliver(client, output)

    def _take(self, client: int, command: JobCommand | ControlCommand) -> None:
        if len(self._clients) > 1 and isinstance(command, JobCommand):
            self._senders.append(client)
            if isinstance(command, OPENS_JOB):
                self._jobs[client].add(command.job_id)
            elif isinstance(command, messages.Release):
                self._jobs[client].discard(command.job_id)
        self._submit(command)

    def _by_client(self, pairs: Sequence[tuple[int, T]]) -> list[list[tuple[int, T]]]:
        parts: list[list[tuple[int, T]]] = [[] for _ in self._clients]
        for pair in pairs:
            parts[pair[0] % len(parts)].append(pair)
        return parts

    def _report_watchdog(self) -> None:
        waited_s = self._watchdog.check()
        for client, missed in zip(self._clients, self._missed, strict=True):
            if missed is None:
                client.notify("watchdog", waited_s, self._watchdog.stalled_s)
        self._loop.call_later(CHECK_INTERVAL_S, self._report_watchdog)


def callbacks_to(main: Channel, *, on_loss: Callable[[str], None]) -> RankCallbacks:
    """Passes the ranks' questions on to the server's own process."""

    async def may_write(epoch: int, blocks: list[int]) -> bool:
        with contextlib.suppress(TransferError):
            return bool(await main.call("may_write", epoch, blocks))
        return False

    return RankCallbacks(
        may_write=may_write,
        on_loss=on_loss,
        on_tier_error=partial(main.notify, "on_tier_error"),
        on_evicted=partial(main.notify, "on_evicted"),
    )


class RanksService:
    """One client's calls of `Ranks`, which name link sets and pushes by id."""

    def __init__(self, client: Channel, ranks: TPLeader) -> None:
        self._client, self._ranks = client, ranks
        self._link_sets: dict[int, LinkSet] = {}  # until the client has closed them
        self._open: set[int] = set()  # as far as the client knows
        self._pushes: dict[int, KVPush] = {}
        direct = ["is_receiving", "fence", "return_blocks", "checksum", "call_tiers", "dismiss"]
        direct += ["unmap_pool", "map_pool"]
        handlers: Handlers = {
            "connect": self._connect,
            "close_links": self._close_links,
            "fence_links": self._fence_links,
            "open_push": self._open_push,
            "finish_push": self._finish_push,
        }
        client.serve({**handlers, **{name: getattr(ranks, name) for name in direct}})
        self._watch_links()

    async def _connect(self, transport: str, targets: list[Address]) -> LinksInfo:
        link_set = await self._ranks.connect(transport, targets)
        self._link_sets[link_set.id] = link_set
        self._open.add(link_set.id)
        return LinksInfo(
            id=link_set.id,
            transport=link_set.transport,
            head_routes=link_set.head_routes,
            epochs=link_set.epochs,
            lanes=link_set.lanes,
            returns=dict(link_set.returns),
        )

    async def _close_links(self, link_set_id: int, cause: str) -> None:
        """Forgets them only once they are fenced, so that an unknown id needs no fence."""
        await self._fence_links(link_set_id, cause)
        self._link_sets.pop(link_set_id, None)

    async def _fence_links(self, link_set_id: int, cause: str) -> None:
        self._open.discard(link_set_id)
        if link_set := self._link_sets.get(link_set_id):
            await self._ranks.fence_links(link_set, cause)

    def _open_push(self, push_id: int, link_set_id: int, **details: Any) -> None:
        if link_set := self._link_sets.get(link_set_id):
            self._pushes[push_id] = self._ranks.open_push(push_id, link_set, **details)

    async def _finish_push(self, push_id: int) -> PushResult:
        if not (push := self._pushes.pop(push_id, None)):
            raise TransferError("its data connection had been closed")
        self._ranks.close_push(push)
        error = ""
        try:
            await push.finish()
        except TransferError as failure:
            error = str(failure)
            self._report_closed_links()
        return PushResult(
            size_bytes=push.size_bytes,
            in_flight_s=push.in_flight_s,
            runs=push.runs,
            draft_offset=push.draft_offset,
            error=error,
        )

    def _watch_links(self) -> None:
        self._report_closed_links()
        asyncio.get_running_loop().call_later(CHECK_INTERVAL_S, self._watch_links)

    def _report_closed_links(self) -> None:
        if closed := [it for it in self._open if not self._link_sets[it].open]:
            self._open.difference_update(closed)
            self._client.notify("links_closed", closed)
