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

SUPERSEDED = "a later call has asked for another change"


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
        self._applied, self._why_cancelled = asyncio.Future[None](), ""
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def is_ending(self) -> bool:
        """Then nobody can join or supersede it: a caller may already have switched itself."""
        return self._idle.done() or self.task.done() or bool(self.task.cancelling())

    def note(self, caller: object, progress: Progress) -> None:
        self._callers[caller] = progress
        self._callers_changed.set()

    def leave(self, caller: object) -> None:
        """If a caller fails before the node has drained, the change fails for the others too."""
        if self._callers[caller] is not Progress.COMMITTED:
            del self._callers[caller]
            if not (self._callers and self._idle.done()):
                self.cancel("another prefill server has given up the same change")

    def cancel(self, cause: str) -> None:
        if not self.task.cancelling():
            self._why_cancelled = cause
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
            is_late = self.change.called_at_ms < node.weights.state.changed_at_ms
            if is_late and node.weights.differs_from(target):
                raise change_refused(SUPERSEDED)
            self._staged.set_result(target)
            try:
                if node.weights.differs_from(target):
                    await self._until(lambda: Progress.JOINED not in progress)
                    node.is_changing_weights = True
                    await self._switcher.wait_until_idle(self._is_busy)
                self._idle.set_result(None)
                await self._until(lambda: Progress.COMMITTED in progress)
                await uninterrupted(self._apply(target))
            finally:
                node.is_changing_weights = False
        self._applied.set_result(None)

    async def _apply(self, target: WeightsState) -> None:
        info = self._node.ranks.info
        try:
            await self._switcher.apply(target)
        finally:
            if self._node.ranks.info is not info:
                self._node.refresh_receivers()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._callers_changed.clear()
            await self._callers_changed.wait()

    async def _wait_for(self, step: asyncio.Future[Any]) -> None:
        await asyncio.wait([step, self.task], return_when=asyncio.FIRST_COMPLETED)
        if self.task.cancelled():
            raise change_refused(self._why_cancelled)
        if not step.done():
            self.task.result()


class NodeWeightsAdmin:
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
                if _is_same(shared.change, change):
                    break
                if change.called_at_ms <= shared.change.called_at_ms:
                    raise change_refused(SUPERSEDED)
                shared.cancel(SUPERSEDED)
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


def _is_same(one: WeightsChange, other: WeightsChange) -> bool:
    if one.digest or other.digest:
        return one.digest == other.digest
    return (one.sleep, one.path) == (other.sleep, other.path)
