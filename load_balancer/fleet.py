"""Keeps a channel to each listed decode node, and refreshes its status in the background."""

import asyncio
import contextlib
import logging
from typing import Any, Protocol

import grpc

from common.addresses import Address
from common.latency.wire import parse_load
from common.pauses import PauseDetector
from common.security.access import Dialer
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.decode_pb2_grpc import DecodeServiceStub
from load_balancer.discovery import Source, follow
from load_balancer.node import Node, NodeWeights, Occupancy

log = logging.getLogger(__name__)

REFRESH_INTERVAL_S = 0.25
STATUS_TIMEOUT_S = 4.0
RECHECK_TIMEOUT_S = 1.0
RETIRE_AFTER_S = 6.0  # lets the last streams of a delisted node finish
PAUSE_LAG_S = 0.5  # for gRPC to notice the connections that closed while this server was paused


class NodeConnections(Protocol):
    async def prepare(self, node: Node, stub: Any, status: pb.GetStatusResponse) -> str:
        """Sets up KV transfer to a responding node. Returns why it cannot be used, or ""."""

    def forget(self, node: Node) -> None: ...


class Monitor:
    """Polls one node's status, and keeps its `Node` up to date."""

    def __init__(
        self, node: Node, *, links: NodeConnections, dialer: Dialer, pauses: PauseDetector
    ) -> None:
        self.node, self.listed, self._pauses = node, True, pauses
        self._links, self._dialer, self._clock = links, dialer, asyncio.get_running_loop().time
        self._connect()
        self._check_now = asyncio.Event()
        self._waiters: list[asyncio.Future[None]] = []
        self._reported = self._boot_id = ""
        self._checking_since = self._last_check_s = 0.0
        self._task = asyncio.create_task(self._watch())

    @property
    def slow(self) -> bool:
        """Whether the last or current status check took longer than a request waits for one."""
        running_s = self._checking_since and self._clock() - self._checking_since
        return max(running_s, self._last_check_s) > RECHECK_TIMEOUT_S

    def recheck(self) -> "asyncio.Future[None]":
        """Requests a status check. The future resolves after one that starts after this call."""
        self._waiters.append(asyncio.get_running_loop().create_future())
        self._check_now.set()
        return self._waiters[-1]

    async def close(self) -> None:
        self._task.cancel()
        await self._channel.close()

    def _connect(self) -> None:
        self._channel, self.stub = self._dialer.open(self.node.address, DecodeServiceStub)

    async def _watch(self) -> None:
        while True:
            waiters, self._waiters = self._waiters, []
            self._check_now.clear()
            try:
                why = await self._check_until_conclusive()
            except Exception:  # Keep polling, or the node's state would never change again.
                log.exception("decode node %s: its check failed", self.node.address)
                why = "its check met a bug: see the log"
            self.node.why_unusable = why
            self._last_check_s, self._checking_since = self._clock() - self._checking_since, 0.0
            if (state := why or "usable") != self._reported:
                self._reported = state
                log.info("decode node %s: %s", self.node.address, state)
            for waiter in waiters:
                waiter.set_result(None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_INTERVAL_S):
                    await self._check_now.wait()

    async def _check_until_conclusive(self) -> str:
        """A check that fails because this server was paused says nothing about the node."""
        while True:
            self._checking_since = self._clock()
            if not ((why := await self._check()) and self._was_paused()):
                return why
            await asyncio.sleep(REFRESH_INTERVAL_S)

    def _was_paused(self) -> bool:
        return self._pauses.explains(since=self._checking_since, max_lag_s=PAUSE_LAG_S)

    async def _check(self) -> str:
        """Fetches the node's status. Returns why the node is unusable, or ""."""
        try:
            status = await self.stub.GetStatus(pb.GetStatusRequest(), timeout=STATUS_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            self.node.weights = None
            if not self._was_paused():
                # Replace the channel: that ends the node's streams, and resolves its name again.
                broken, self.node.stalled = self._channel, False
                self._connect()
                await broken.close()
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return f"it did not answer within {STATUS_TIMEOUT_S:g} s"
            return f"it cannot be reached ({error.code().name}: {error.details()})"
        if status.boot_id != self._boot_id:
            if self._boot_id:
                log.info("decode node %s: has restarted", self.node.address)
            self._boot_id, self.node.why_suspect = status.boot_id, ""
        self.node.draining, self.node.stalled = status.draining or not self.listed, status.stalled
        self.node.weights = NodeWeights(
            digest=status.fingerprint.parts.get("weights", ""),
            asleep=status.asleep,
            changed_at_ms=status.weights_changed_at_unix_ms,
        )
        if not self.listed:
            return "it is no longer listed"
        if status.draining or status.stalled:
            return "it is draining" if status.draining else "its engine makes no progress"
        if why := await self._links.prepare(self.node, self.stub, status):
            return why
        others = max(0, status.requests - self.node.own_requests)
        self.node.load = Occupancy(
            other_requests=others, free_blocks=status.free_blocks, total_blocks=status.total_blocks
        )
        self.node.note_load(parse_load(status.load))
        self.node.max_request_tokens = status.max_request_tokens
        self.node.max_choices, self.node.paused = status.max_choices, status.paused
        self.node.skips_expired_blocks = status.skips_expired_blocks
        self.node.restricts_tokens = status.restricts_tokens
        self.node.returns_cache = status.returns_cache
        self.node.adapters = frozenset(status.adapters)
        self.node.processors = frozenset(status.logits_processors)
        return ""


class Fleet:
    def __init__(self, source: Source, links: NodeConnections, dialer: Dialer) -> None:
        self.nodes: list[Node] = []  # mutated in place, since the balancer holds this list
        self._links, self._dialer, self._pauses = links, dialer, PauseDetector()
        self._monitors: dict[Address, Monitor] = {}
        self._retiring: dict[Address, asyncio.Task[None]] = {}
        self._following = asyncio.create_task(self._follow(source))

    async def recheck(self, include_slow: bool) -> None:
        """Checks the unusable nodes now, so that a request does not fail on stale status."""
        unusable = (it for it in self._monitors.values() if it.listed and it.node.why_unusable)
        checks = [monitor.recheck() for monitor in unusable if include_slow or not monitor.slow]
        if checks:
            await asyncio.wait(checks, timeout=RECHECK_TIMEOUT_S)

    async def refresh(self, node: Node) -> None:
        if monitor := self._monitors.get(node.address):
            await asyncio.wait([monitor.recheck()], timeout=STATUS_TIMEOUT_S)

    def stub_of(self, node: Node) -> Any:
        """For a node that may be unusable, and so has no connection yet."""
        return self._monitors[node.address].stub

    async def close(self) -> None:
        for task in (self._following, *self._retiring.values()):
            task.cancel()
        for monitor in list(self._monitors.values()):
            await monitor.close()

    async def _follow(self, source: Source) -> None:
        async for addresses in follow(source):
            for address in addresses:
                self._list(address)
            for address in self._monitors.keys() - addresses - self._retiring.keys():
                self._retiring[address] = asyncio.create_task(self._retire(self._monitors[address]))

    def _list(self, address: Address) -> None:
        if retiring := self._retiring.pop(address, None):
            retiring.cancel()
            self._monitors[address].listed = True
        elif address not in self._monitors:
            self.nodes.append(Node(address))
            self._monitors[address] = Monitor(
                self.nodes[-1], links=self._links, dialer=self._dialer, pauses=self._pauses
            )

    def _has_replacement(self) -> bool:
        return any(not (it.why_unusable or it.address in self._retiring) for it in self.nodes)

    async def _retire(self, monitor: Monitor) -> None:
        """Drains a delisted node, and forgets it once the streams that could not move are done."""
        node = monitor.node
        while not (node.why_unusable or self._has_replacement()):  # noqa: ASYNC110
            await asyncio.sleep(REFRESH_INTERVAL_S)
        monitor.listed = False
        await asyncio.shield(monitor.recheck())
        while node.own_requests:  # noqa: ASYNC110
            await asyncio.sleep(REFRESH_INTERVAL_S)
        await asyncio.sleep(RETIRE_AFTER_S)
        del self._retiring[node.address], self._monitors[node.address]
        self.nodes.remove(node)
        node.why_suspect = ""  # Clearing this stops the node's probes.
        self._links.forget(node)
        log.info("decode node %s: forgotten", node.address)
        await monitor.close()
