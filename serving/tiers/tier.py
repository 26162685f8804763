"""Runs one connector on threads of its own, and turns its failures and delays into misses."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from common.tasks import Tasks
from kvrelay.connector import Connector
from serving.tiers.entries import EntryBatch, EntryCodec

log = logging.getLogger(__name__)

T = TypeVar("T")
Action = Literal["look up", "load", "save"]

THREADS: dict[Action, int] = {"look up": 2, "load": 4, "save": 1}
# A call fails after SILENT_BEATS polls without progress. A save reports none, so for it that is a
# timeout. Counting polls, not seconds, keeps a pause of this process from being blamed on a store.
BEAT_S = 0.1
SILENT_BEATS: dict[Action, int] = {"look up": 5, "load": 20, "save": 20}
KEYS_PER_PROGRESS = 1024  # A look-up shows progress each time so many keys are answered.
LOOKUP_KEYS = 128  # in one call of the connector
RETRY_AFTER_S = 3.0
CLEAR_TIMEOUT_S = 60.0


@dataclass(eq=False)
class _Call:
    progress: Callable[[], int] = lambda: 0
    has_started: bool = False


class Tier:
    """Only `clear` raises. A block is never touched after the call that named it has returned."""

    def __init__(
        self, connector: Connector, codec: EntryCodec, *, label: str, on_error: Callable[[], None]
    ) -> None:
        """`label` names the store in the log."""
        self.name, self._connector, self._codec = connector.name, connector, codec
        self._label, self._on_error = label, on_error
        self._threads = {it: ThreadPoolExecutor(n, "kv-tier") for it, n in THREADS.items()}
        self._running: dict[Action, set[_Call]] = {action: set() for action in THREADS}
        self._failing: set[Action] = set()  # since each one's last success
        self._resting: set[Action] = set()  # not tried for now
        self._tasks = Tasks()

    async def lookup(self, keys: Sequence[str]) -> list[bool]:
        """If the caller stops waiting, the look-up goes on to show whether the store is down."""
        is_down = self._resting - {"save"}
        found = None if is_down else await self._tasks.shielded(self._look_up(keys))
        return found or [False] * len(keys)

    async def load(self, keys: Sequence[str], blocks: Sequence[int]) -> list[bool]:
        """Whether each block was filled."""
        batch = EntryBatch(self._codec, keys, blocks)

        def load() -> bool:
            self._connector.load(batch.entries)
            if batch.damaged:
                self._connector.delete(batch.damaged)
            return True

        try:
            has_run = await self._call("load", load, progress=lambda: len(batch.copied))
        finally:
            batch.expire()
        if has_run and (lost := len(keys) - len(batch.copied)):
            self._on_error()
            log.warning(
                "KV store %s: %d of %d entries were damaged or gone, so they are computed again",
                self._label,
                lost,
                len(keys),
            )
        return [key in batch.copied for key in keys]

    async def save(self, keys: Sequence[str], blocks: Sequence[int]) -> list[bool]:
        """Whether each block was new to the store, and is in it now."""
        batch = EntryBatch(self._codec, keys, blocks)

        def save() -> bool:
            held = self._connector.lookup(keys)
            if new := [it for it, is_held in zip(batch.entries, held, strict=True) if not is_held]:
                self._connector.save(new)
            return bool(new)

        try:
            saved = await self._call("save", save)
        finally:
            batch.expire()
        return [bool(saved) and key in batch.copied for key in keys]

    async def retain(self, keys: Sequence[str], priority: int, duration_s: float) -> None:
        for first in range(0, len(keys), LOOKUP_KEYS):
            some = keys[first : first + LOOKUP_KEYS]
            await self._call("save", partial(self._connector.retain, some, priority, duration_s))

    async def clear(self) -> None:
        clearing = self._threads["save"].submit(self._connector.clear)
        try:
            await asyncio.wait_for(asyncio.wrap_future(clearing), CLEAR_TIMEOUT_S)
        except Exception as error:
            raise OSError(f"KV store {self._label} was not cleared: {_cause(error)}") from None

    async def _look_up(self, keys: Sequence[str]) -> list[bool] | None:
        found: list[bool] = []

        def look_up() -> list[bool]:
            # From the end, so that a prompt's tail counts as older, and is evicted before its head.
            for first in reversed(range(0, len(keys), LOOKUP_KEYS)):
                found[:0] = map(bool, self._connector.lookup(keys[first : first + LOOKUP_KEYS]))
            if len(found) != len(keys):
                raise ValueError(f"it gave {len(found)} answers for {len(keys)} keys")
            return found

        return await self._run("look up", look_up, lambda: len(found) // KEYS_PER_PROGRESS)

    async def _call(
        self, action: Action, work: Callable[[], T], progress: Callable[[], int] = lambda: 0
    ) -> T | None:
        is_down = self._resting & {action, "look up"}
        return None if is_down else await self._run(action, work, progress)

    async def _run(
        self, action: Action, work: Callable[[], T], progress: Callable[[], int]
    ) -> T | None:
        """None if it failed. A false result does not show that the store has recovered."""

        def run() -> T:
            call.has_started = True
            self._running[action].add(call)
            try:
                return work()
            finally:
                self._running[action].remove(call)

        call = _Call(progress)
        try:
            running = asyncio.wrap_future(self._threads[action].submit(run))
            await self._wait(running, call, action=action)
            result = running.result()
        except Exception as error:
            self._note_failure(action, error)
            return None
        if result and action in self._failing:
            self._failing.remove(action)
            if not self._failing:
                log.info("KV store %s works again", self._label)
        return result

    async def _wait(self, running: "asyncio.Future[T]", call: _Call, *, action: Action) -> None:
        """While a call waits for a thread, the progress of the running calls counts as its own."""

        def progress() -> dict[_Call, int]:
            calls = [call] if call.has_started else self._running[action].copy()
            return {it: it.progress() for it in calls}

        silent_beats, seen = 0, {call: 0}
        try:
            while not (await asyncio.wait([running], timeout=BEAT_S))[0]:
                before, seen = seen, progress()
                silent_beats = silent_beats + 1 if seen == before else 0
                if silent_beats >= SILENT_BEATS[action]:
                    raise TimeoutError(f"no answer came in {silent_beats * BEAT_S:g} s")
        finally:
            running.cancel()

    def _note_failure(self, action: Action, error: Exception) -> None:
        self._on_error()
        if not self._failing:
            log.warning(
                "KV store %s: cannot %s, so requests go on without it: %s",
                self._label,
                action,
                _cause(error),
            )
        self._failing.add(action)
        if action not in self._resting:
            self._resting.add(action)
            self._tasks.spawn(self._rest(action))

    async def _rest(self, action: Action) -> None:
        """Probes in the background, so that no request waits for a store that is still down."""
        await asyncio.sleep(RETRY_AFTER_S)
        while action == "look up" and not await self._look_up(["probe"]):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_AFTER_S)
        self._resting.remove(action)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
