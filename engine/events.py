"""Tells subscribers of the engine's steps and of its prefix cache, at no cost to the engine."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from engine.kv_cache.block_pool import Change
from engine.scheduler.scheduler import Scheduler

T = TypeVar("T")

BACKLOG = 4096


@dataclass(frozen=True, slots=True)
class StepStats:
    duration_s: float
    prompt_tokens: int
    generated_tokens: int
    running: int
    waiting: int
    blocks_used: int


@dataclass(frozen=True, slots=True)
class CacheEvent:
    change: Change
    keys: list[bytes]


class Broadcast(Generic[T]):
    """One thread publishes and never waits. A reader that falls behind loses the oldest entries."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.count = 0
        self._loop = loop
        self._readers: dict[asyncio.Event, deque[tuple[int, T]]] = {}  # replaced, never changed

    def publish(self, entry: T) -> None:
        self.count += 1
        for filled, backlog in self._readers.items():
            backlog.append((self.count, entry))
            with contextlib.suppress(RuntimeError):  # The loop has closed: the server is exiting.
                self._loop.call_soon_threadsafe(filled.set)

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[AsyncIterator[tuple[int, T]]]:
        """Gives the entries with their numbers, in which a gap shows a loss."""
        filled, backlog = asyncio.Event(), deque[tuple[int, T]](maxlen=BACKLOG)

        async def entries() -> AsyncIterator[tuple[int, T]]:
            while await filled.wait():
                filled.clear()
                while backlog:
                    yield backlog.popleft()

        self._readers = self._readers | {filled: backlog}
        try:
            yield entries()
        finally:
            self._readers = {key: it for key, it in self._readers.items() if key is not filled}


class Journal:
    """Its methods are for the engine's thread."""

    def __init__(self, scheduler: Scheduler, loop: asyncio.AbstractEventLoop) -> None:
        self.steps, self.cache = Broadcast[StepStats](loop), Broadcast[CacheEvent](loop)
        self.last_step_at = self._began_at = loop.time()
        self._scheduler, self._clock = scheduler, loop.time
        self._counted = (0, 0)
        self._changes: list[tuple[Change, bytes]] = []
        scheduler.pool.on_change = lambda change, key: self._changes.append((change, key))

    def note_start(self) -> None:
        self._began_at = self._clock()

    def note_step(self) -> None:
        scheduler, now, (prompt_tokens, generated) = self._scheduler, self._clock(), self._counted
        figures = StepStats(
            duration_s=now - self._began_at,
            prompt_tokens=scheduler.prompt_tokens_computed - prompt_tokens,
            generated_tokens=scheduler.tokens_generated - generated,
            running=len(scheduler.admitted),
            waiting=len(scheduler.waiting),
            blocks_used=scheduler.pool.used,
        )
        self.last_step_at = self._began_at = now
        self._counted = scheduler.prompt_tokens_computed, scheduler.tokens_generated
        self.steps.publish(figures)

    def note_changes(self) -> None:
        for change, group in itertools.groupby(self._changes, key=lambda entry: entry[0]):
            self.cache.publish(CacheEvent(change, [key for _, key in group if key]))
        self._changes.clear()

    def cache_contents(self) -> tuple[int, list[bytes]]:
        """The number of the last change, and the keys after it."""
        self.note_changes()
        return self.cache.count, self._scheduler.pool.keys()
