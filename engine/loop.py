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
from engine.messages import Command, Event, Failed, Receive, Release
from engine.pace import LOOK_INTERVAL_S, Pace
from engine.plan import Chunk, Sampled
from engine.scheduler import Scheduler

log = logging.getLogger(__name__)

Listener = Callable[[Event], None]


class Engine:
    """Only the engine's thread changes the scheduler. Others may read its counters."""

    def __init__(
        self,
        scheduler: Scheduler,
        launch: Callable[[list[Chunk]], Sampled],
        step_timeout_s: float,
        report: Callable[[str], None],
    ) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self._launch, self._step_timeout_s, self._report = launch, step_timeout_s, report
        self._running: tuple[list[Chunk], Callable[[], list[int]]] | None = None
        self._receiving = False  # a `Receive` has come since the last events went out
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[str] = self._loop.create_future()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._listeners: dict[int, Listener] = {}
        self._ids = itertools.count()
        self._pace = Pace()
        self._watch()

    def start(self) -> None:
        threading.Thread(target=self._serve, name="engine", daemon=True).start()

    @property
    def live(self) -> bool:
        return not self.died.done()

    @property
    def stalled_s(self) -> float:
        return self._pace.stalled_s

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

    def _serve(self) -> None:
        try:
            while True:
                self._handle(self._commands.get())
                while self._turn():
                    pass
        except BaseException as error:
            log.exception("the engine failed")
            self._post(self._fail, f"{type(error).__name__}: {error}")

    def _turn(self) -> bool:
        """Takes the commands that wait, and makes a step. False if there was nothing to compute."""
        self._pace.begin(self._loop.time())
        while not self._commands.empty():
            self._handle(self._commands.get())
        busy = self._step()
        self._pace.end(self._loop.time())
        return busy

    def _handle(self, command: Command) -> None:
        self.scheduler.handle(command)
        self._receiving |= isinstance(command, Receive)

    def _step(self) -> bool:
        """Launches a step, then completes the one before it if a GPU is still running that."""
        earlier, self._running = self._running, None
        chunks = self.scheduler.plan_ahead(earlier[0]) if earlier else self.scheduler.plan()
        # The running step may write to blocks that were freed since it began. Later steps are
        # ordered after it, but another server's puts are not, so their blocks are not told yet.
        if not (earlier and self._receiving):
            self._publish()
        self._pace.rows = sum(len(chunk.tokens) for chunk in chunks)
        sampled = self._launch(chunks) if chunks else []
        if earlier:
            self._complete(earlier[0], earlier[1]())
        if callable(sampled):
            self._running = chunks, sampled
        elif chunks:
            self._complete(chunks, sampled)
        return bool(chunks or earlier)

    def _complete(self, chunks: list[Chunk], sampled: list[int]) -> None:
        self.scheduler.complete(chunks, sampled)
        self.steps += 1
        self._publish()

    def _publish(self) -> None:
        self._receiving = False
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
        if self._pace.look() >= self._step_timeout_s:
            self._fail(f"one step has taken over {self._step_timeout_s:g} s (--step-timeout)")
        else:
            self._loop.call_later(LOOK_INTERVAL_S, self._watch)

    def _fail(self, cause: str) -> None:
        if self.died.done():
            return
        self._report(f"the engine has died: {cause}")
        self.died.set_result(cause)
        self._deliver([(sequence_id, Failed(cause)) for sequence_id in self._listeners])
