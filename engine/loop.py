"""The engine's thread, and the messages that pass between it and a server's event loop."""

import asyncio
import contextlib
import itertools
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable

from common.metrics import Readings
from engine.messages import Command, Event, Failed, Release
from engine.plan import Chunk
from engine.scheduler import Scheduler

log = logging.getLogger(__name__)

STUCK_AFTER_S = 120

Listener = Callable[[Event], None]


class Engine:
    """Only the engine's thread changes the scheduler. Others may read its counters."""

    def __init__(self, scheduler: Scheduler, execute: Callable[[list[Chunk]], list[int]]) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self._execute = execute
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[str] = self._loop.create_future()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._listeners: dict[int, Listener] = {}
        self._ids = itertools.count()
        self._stepping, self._steps_seen, self._stuck_s = False, 0, 0
        threading.Thread(target=self._serve, name="engine", daemon=True).start()
        self._watch()

    @property
    def live(self) -> bool:
        return not self.died.done()

    @property
    def sequences(self) -> int:
        """How many are open."""
        return len(self._listeners)

    def open(self, listener: Listener) -> int:
        """A new sequence id, whose events go to `listener` until it is released."""
        sequence_id = next(self._ids)
        self._listeners[sequence_id] = listener
        if self.died.done():
            listener(Failed(self.died.result()))
        return sequence_id

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def release(self, sequence_id: int) -> None:
        if self._listeners.pop(sequence_id, None):
            self.send(Release(sequence_id))

    def readings(self, running: int, waiting: int, transferred_bytes: Counter[str]) -> Readings:
        """A server's metrics, given the figures that only the server knows."""
        return Readings(
            blocks_used=self.scheduler.pool.used,
            blocks_capacity=self.scheduler.pool.capacity,
            requests_running=running,
            requests_waiting=waiting,
            prompt_tokens_computed=self.scheduler.prompt_tokens_computed,
            tokens_generated=self.scheduler.tokens_generated,
            transferred_bytes=transferred_bytes,
        )

    def stop(self) -> None:
        self._commands.put(None)

    def _serve(self) -> None:
        try:
            busy = False
            while self._take_commands(wait=not busy):
                busy = self._step()
        except Exception as error:
            log.exception("the engine failed")
            self._post(self._fail, f"{type(error).__name__}: {error}")

    def _take_commands(self, wait: bool) -> bool:
        while wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            self.scheduler.handle(command)
            wait = False
        return True

    def _step(self) -> bool:
        chunks = self.scheduler.plan()
        self._publish()
        if chunks:
            self._stepping = True
            self.scheduler.complete(chunks, self._execute(chunks))
            self._stepping = False
            self.steps += 1
            self._publish()
        return bool(chunks)

    def _publish(self) -> None:
        if events := self.scheduler.take_events():
            self._post(self._deliver, events)

    def _post(self, callback: Callable[..., None], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: the server is exiting.
            self._loop.call_soon_threadsafe(callback, argument)

    def _deliver(self, events: list[tuple[int, Event]]) -> None:
        for sequence_id, event in events:
            if listener := self._listeners.get(sequence_id):
                listener(event)

    def _watch(self) -> None:
        # Looks are counted, not timed, so that a pause of the whole process is no hang.
        same_step = self._stepping and self.steps == self._steps_seen
        self._steps_seen, self._stuck_s = self.steps, self._stuck_s + 1 if same_step else 0
        if self._stuck_s >= STUCK_AFTER_S:
            log.error("the engine is stuck")
            self._fail(f"one step has taken over {STUCK_AFTER_S} s")
        else:
            self._loop.call_later(1, self._watch)

    def _fail(self, cause: str) -> None:
        if self.died.done():
            return
        self.died.set_result(cause)
        self._deliver([(sequence_id, Failed(cause)) for sequence_id in self._listeners])
