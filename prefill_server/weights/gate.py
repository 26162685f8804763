"""Keeps each answer on one version of the weights: new requests wait while the weights change."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from common.errors import RequestFailure
from kvrelay.v1 import errors_pb2 as errors
from prefill_server.timeline import Timeline
from serving.weights.served import ServedWeights


class RequestGate:
    """One for each API worker."""

    def __init__(self, weights: ServedWeights) -> None:
        self.weights, self._inside = weights, set["WeightsHold"]()
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator["WeightsHold"]:
        """For one answer. Once it is acquired, the weights stay until the block ends."""
        hold = WeightsHold(self)
        try:
            yield hold
        finally:
            self._inside.discard(hold)
            if not self._inside:
                self._empty.set()

    @contextlib.asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    async def wait_until_empty(self) -> None:
        await self._empty.wait()

    async def admit(self, hold: "WeightsHold", timeline: Timeline) -> None:
        stage = timeline.current
        while not (self.is_open or hold in self._inside):
            timeline.enter("queue")
            await self._open.wait()
        timeline.enter(stage)
        if self.weights.state.asleep:
            raise RequestFailure(errors.ERROR_REASON_ASLEEP, "the server is asleep: call Wake")
        self._inside.add(hold)
        self._empty.clear()


class WeightsHold:
    """The prompts of one HTTP request share a hold, so that no update comes between them."""

    def __init__(self, gate: RequestGate) -> None:
        self._gate = gate

    async def acquire(self, timeline: Timeline) -> str:
        """Returns the weights' version."""
        await self._gate.admit(self, timeline)
        return self._gate.weights.version
