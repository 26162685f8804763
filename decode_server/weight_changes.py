"""A decode node's side of `UpdateWeights`, `Sleep` and `Wake`.

Prefill servers that ask for the same change at once share it, and the node goes on serving until
all of them have drained. So a client can update several prefill servers without failing a request.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from enum import Enum
from typing import Any

from common.tasks import uninterrupted
from decode_server.state import NodeState
from kvrelay.v1.admin_pb2 import NodeOutcome
from serving.weights.served import WeightsChange, WeightsState
from serving.weights.switcher import WeightSwitcher, change_refused, drain_deadline

SUPERSEDED = "a later call is making another change to its weights"


class Progress(Enum):
    """Of one caller."""

    JOINED, DRAINED, COMMITTED = range(3)


class SharedChange:
    """Runs while it has a caller: it stages, waits for the callers, drains, and then switches."""

    def __init__(
        self,
        change: WeightsChange,
        *,
        node: NodeState,
        switcher: WeightSwitcher,
        is_busy: Callable[[], bool],
    ) -> None:
        self.change = change
        self._node, self._switcher, self._is_busy = node, switcher, is_busy
        self._callers: dict[object, Progress] = {}
        self._callers_changed = asyncio.Event()
        self._staged, self._idle = asyncio.Future[WeightsState](), asyncio.Future[None]()
        self._applied = asyncio.Future[None]()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def is_ending(self) -> bool:
        has_committed = Progress.COMMITTED in self._callers.values()
        return has_committed or self.task.done() or bool(self.task.cancelling())

    def note(self, caller: object, progress: Progress) -> None:
        self._callers[caller] = progress
        self._callers_changed.set()

    def leave(self, caller: object) -> None:
        if self._callers[caller] is not Progress.COMMITTED:
            del self._callers[caller]
            self._callers_changed.set()
        if not self._callers:
            self.task.cancel()

    async def staged(self) -> WeightsState:
        await self._wait_for(self._staged)
        return self._staged.result()

    async def drain(self, caller: object) -> None:
        """Call it once the caller has no request on this node."""
        self.note(caller, Progress.DRAINED)
        await self._wait_for(self._idle)

    async def commit(self, caller: object) -> None:
        self.note(caller, Progress.COMMITTED)
        await self._wait_for(self._applied)

    async def _run(self) -> None:
        node, progress = self._node, self._callers.values()
        async with self._switcher.staged(self.change) as target:
            self._staged.set_result(target)
            try:
                if node.weights.differs_from(target):
                    await self._until(lambda: Progress.JOINED not in progress)
                    node.is_changing_weights = True
                    await self._switcher.wait_until_idle(self._is_busy)
                self._idle.set_result(None)
                await self._until(lambda: Progress.COMMITTED in progress)
                await uninterrupted(self._switcher.apply(target))
            finally:
                node.refresh_receivers()
                node.is_changing_weights = False
        self._applied.set_result(None)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._callers_changed.clear()
            await self._callers_changed.wait()

    async def _wait_for(self, step: asyncio.Future[Any]) -> None:
        await asyncio.wait([step, self.task], return_when=asyncio.FIRST_COMPLETED)
        if self.task.cancelled():
            raise change_refused(SUPERSEDED)
        if not step.done():
            self.task.result()


class WeightChanges:
    """A `WeightsAdmin`, for calls made on the node itself."""

    def __init__(
        self, node: NodeState, switcher: WeightSwitcher, *, is_busy: Callable[[], bool]
    ) -> None:
        self._node, self._switcher, self._is_busy = node, switcher, is_busy
        self._current: SharedChange | None = None

    @contextlib.asynccontextmanager
    async def join(self, change: WeightsChange, caller: object) -> AsyncIterator[SharedChange]:
        """Of two different changes, the one that was called for later goes on."""
        while (shared := self._current) and not shared.task.done():
            if not shared.is_ending:
                if (shared.change.sleep, shared.change.path) == (change.sleep, change.path):
                    break
                if change.called_at_ms <= shared.change.called_at_ms:
                    raise change_refused(SUPERSEDED)
                shared.task.cancel()
            await asyncio.wait([shared.task])
        else:
            shared = self._current = SharedChange(
                change, node=self._node, switcher=self._switcher, is_busy=self._is_busy
            )
        shared.note(caller, Progress.JOINED)
        try:
            yield shared
        finally:
            shared.leave(caller)

    async def change(self, change: WeightsChange, *, drain_timeout_s: float) -> list[NodeOutcome]:
        async with self.join(change, caller := object()) as shared:
            await shared.staged()
            async with drain_deadline(drain_timeout_s):
                await shared.drain(caller)
            await shared.commit(caller)
        return []
