"""What a change of weights needs from each API worker, in this process or another."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from common.ipc.channel import Channel, Handlers
from load_balancer.fleet import Fleet
from prefill_server.input.images import Vision
from prefill_server.weights.gate import RequestGate
from serving.weights.served import WeightsState


class WorkerWeights(Protocol):
    def gate_closed(self) -> AbstractAsyncContextManager[None]: ...

    async def wait_for_requests(self) -> None:
        """Returns when the requests that passed the gate have ended."""

    async def adopt(self, state: WeightsState, changed_nodes: Sequence[str]) -> None:
        """Returns once it has seen those nodes' new status, so that requests find them usable."""


class LocalWorkerWeights:
    def __init__(self, gate: RequestGate, *, fleet: Fleet, vision: Vision | None) -> None:
        self._gate, self._fleet, self._vision = gate, fleet, vision

    def handlers(self) -> Handlers:
        return {it: getattr(self, it) for it in ("gate_closed", "wait_for_requests", "adopt")}

    def gate_closed(self) -> AbstractAsyncContextManager[None]:
        return self._gate.closed()

    async def wait_for_requests(self) -> None:
        await self._gate.wait_until_empty()

    async def adopt(self, state: WeightsState, changed_nodes: Sequence[str]) -> None:
        self._gate.weights.set(state)
        if self._vision:
            self._vision.identity = state.info.vision_identity
        for node in self._fleet.nodes:  # One that missed the change may look usable until its poll.
            if node.weights and node.weights.digest != state.info.digest:
                node.why_unusable = node.why_unusable or "it has other weights"
        nodes = (it for it in self._fleet.nodes if str(it.address) in changed_nodes)
        await asyncio.gather(*map(self._fleet.refresh, nodes))


class RemoteWorkerWeights:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def gate_closed(self) -> AbstractAsyncContextManager[None]:
        return self._channel.hold("gate_closed")

    async def wait_for_requests(self) -> None:
        await self._channel.call("wait_for_requests")

    async def adopt(self, state: WeightsState, changed_nodes: Sequence[str]) -> None:
        await self._channel.call("adopt", state, changed_nodes)
