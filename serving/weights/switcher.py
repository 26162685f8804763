"""Changes one server's own weights: in its engine, its transports and its cache tiers."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Protocol

from common.errors import RequestFailure, invalid_field
from engine.client import CallRejected
from kv_transfer.interface import TransferError
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1.admin_pb2 import NodeOutcome
from serving.core import ServerCore
from serving.weights.served import WeightsChange, WeightsState

log = logging.getLogger(__name__)

IDLE_POLL_S = 0.01


class WeightsAdmin(Protocol):
    """A role's way to make a change."""

    async def change(self, change: WeightsChange, *, drain_timeout_s: float) -> list[NodeOutcome]:
        """If it raises, nothing has changed."""


class WeightSwitcher:
    """Its caller makes one change at a time, and keeps requests away from `wait_until_idle` on."""

    def __init__(self, core: ServerCore) -> None:
        self._engine, self._ranks, self._tiers = core.engine, core.ranks, core.tiers
        self._weights = core.weights

    @contextlib.asynccontextmanager
    async def staged(self, change: WeightsChange) -> AsyncIterator[WeightsState]:
        """Does the slow part while requests run. Yields the state that `apply` can then bring."""
        now = self._weights.state
        changed_at_ms = max(now.changed_at_ms, change.called_at_ms)
        target = replace(now, asleep=change.sleep, changed_at_ms=changed_at_ms)
        wanted = change.digest or ("" if change.path else now.info.digest)
        has_them = wanted == now.info.digest
        if change.sleep or (has_them and not now.asleep):
            yield target
            return
        path = str(now.info.folder) if has_them or not change.path else change.path
        async with contextlib.AsyncExitStack() as held:
            try:
                info = await held.enter_async_context(self._engine.staged_weights(path))
            except CallRejected as error:
                raise (
                    change_refused(str(error)) if has_them else invalid_field(f"path: {error}")
                ) from None
            found, wanted = (info.version, now.info.version) if has_them else (info.digest, wanted)
            if wanted not in ("", found):
                cause = f"{path} holds the weights {found}, not {wanted}"
                raise change_refused(f"{cause}: call UpdateWeights with the path that you want")
            yield replace(target, info=info)

    async def wait_until_idle(self, is_busy: Callable[[], bool] = lambda: False) -> None:
        """A job can outlast its request, and a block is saved some time after its job."""
        while is_busy() or self._engine.open_jobs:  # noqa: ASYNC110
            await asyncio.sleep(IDLE_POLL_S)
        await self._tiers.finish_saving()

    async def apply(self, target: WeightsState) -> None:
        """Never cancel it."""
        if not self._weights.differs_from(target):
            return self._weights.set(target)
        try:
            await (self._sleep(target) if target.asleep else self._switch(target))
        except (CallRejected, TransferError) as error:
            raise change_refused(str(error)) from None

    async def _switch(self, target: WeightsState) -> None:
        before = self._weights.state
        await _once_idle(self._engine.switch_weights)
        if before.asleep:
            try:
                await self._ranks.map_pool()
            except TransferError:
                await self._sleep(before)
                raise
        self._weights.set(target)
        if target.info.digest != before.info.digest:
            self._tiers.note_new_weights()
        log.info("serving the weights %s, from %s", target.info.version, target.info.folder)

    async def _sleep(self, target: WeightsState) -> None:
        before = self._weights.state
        self._weights.set(target)  # Prefill servers close their links when they see it.
        try:
            await self._ranks.unmap_pool()
        except TransferError:
            await self._ranks.map_pool()
            self._weights.set(before)
            raise
        await _once_idle(self._engine.sleep)
        log.info("asleep: the memory of the weights and the KV pool is free")


def change_refused(message: str) -> RequestFailure:
    return RequestFailure(errors.ERROR_REASON_WEIGHTS_UNCHANGED, message)


@contextlib.asynccontextmanager
async def drain_deadline(timeout_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        message = f"requests were still running after {timeout_s:g} s (drain_timeout_ms)"
        raise change_refused(f"{message}: abort them, or wait longer") from None


async def _once_idle(attempt: Callable[[], Awaitable[bool]]) -> None:
    """The engine may not have had another API worker's last release yet."""
    while not await attempt():  # noqa: ASYNC110
        await asyncio.sleep(IDLE_POLL_S)
