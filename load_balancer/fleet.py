"""Keeps a channel to each decode node, and refreshes its status in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from common.addresses import Address
from common.rpc import open_channel
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.decode_pb2_grpc import DecodeServiceStub
from load_balancer.node import Load, Node

log = logging.getLogger(__name__)

REFRESH_INTERVAL_S = 0.25
STATUS_TIMEOUT_S = 4.0
RECHECK_TIMEOUT_S = 1.0

# Readies a node, given its stub and its status. Returns why it cannot be used, or "".
Prepare = Callable[[Node, Any, pb.GetStatusResponse], Awaitable[str]]


class Monitor:
    """Watches one node."""

    def __init__(self, node: Node, prepare: Prepare) -> None:
        self.node = node
        self._prepare, self._clock = prepare, asyncio.get_running_loop().time
        self._connect()
        self._hurry = asyncio.Event()
        self._waiters: list[asyncio.Future[None]] = []
        self._reported = self._boot_id = ""
        self._checking_since = self._last_check_s = 0.0
        self._task = asyncio.create_task(self._watch())

    @property
    def slow(self) -> bool:
        """Whether its last check, or the one under way, has outlasted a request's patience."""
        running_s = self._checking_since and self._clock() - self._checking_since
        return max(running_s, self._last_check_s) > RECHECK_TIMEOUT_S

    def recheck(self) -> "asyncio.Future[None]":
        """Done after a check that began later than this call."""
        self._waiters.append(asyncio.get_running_loop().create_future())
        self._hurry.set()
        return self._waiters[-1]

    async def close(self) -> None:
        self._task.cancel()
        await self._channel.close()

    def _connect(self) -> None:
        self._channel = open_channel(self.node.address)
        self._stub = DecodeServiceStub(self._channel)

    async def _watch(self) -> None:
        while True:
            waiters, self._waiters = self._waiters, []
            self._hurry.clear()
            self._checking_since = self._clock()
            self.node.why_unusable = why = await self._check()
            self._last_check_s, self._checking_since = self._clock() - self._checking_since, 0.0
            if (state := why or "usable") != self._reported:
                self._reported = state
                log.info("decode node %s: %s", self.node.address, state)
            for waiter in waiters:
                waiter.set_result(None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_INTERVAL_S):
                    await self._hurry.wait()

    async def _check(self) -> str:
        try:
            status = await self._stub.GetStatus(pb.GetStatusRequest(), timeout=STATUS_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            # Closing ends the node's streams, and a new channel looks its name up again.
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
        self.node.draining, self.node.stalled = status.draining, status.stalled
        if status.draining or status.stalled:
            return "it is draining" if status.draining else "its engine makes no progress"
        if why := await self._prepare(self.node, self._stub, status):
            return why
        others = max(0, status.requests - self.node.own_requests)
        self.node.load = Load(others, status.free_blocks, status.total_blocks)
        self.node.max_request_tokens = status.max_request_tokens
        self.node.max_choices, self.node.paused = status.max_choices, status.paused
        self.node.processors = frozenset(status.logits_processors)
        return ""


class Fleet:
    def __init__(self, addresses: Sequence[Address], prepare: Prepare) -> None:
        self.nodes = [Node(address) for address in dict.fromkeys(addresses)]
        self._monitors = {node: Monitor(node, prepare) for node in self.nodes}

    async def recheck(self, slow_too: bool) -> None:
        """Asks the unusable nodes now, so that none is given up on for a stale reason."""
        unusable = (monitor for node, monitor in self._monitors.items() if node.why_unusable)
        checks = [monitor.recheck() for monitor in unusable if slow_too or not monitor.slow]
        if checks:
            await asyncio.wait(checks, timeout=RECHECK_TIMEOUT_S)

    async def close(self) -> None:
        for monitor in self._monitors.values():
            await monitor.close()
