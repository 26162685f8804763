"""The engine's thread, and the messages that pass between it and a server's event loop."""

import asyncio
import contextlib
import itertools
import logging
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from common.errors import RankLost
from common.observability.metrics import MetricsSnapshot
from engine.events import Journal
from engine.messages import Command, Event, Failed, PinSession, Receive, Release
from engine.plan import Chunk, SampledTokens
from engine.scheduler.scheduler import Scheduler
from engine.watchdog import LOOK_INTERVAL_S, StepWatchdog

log = logging.getLogger(__name__)

T = TypeVar("T")
Listener = Callable[[Event], None]


class Engine:
    """Only the engine's thread changes the scheduler. Others may read its counters."""

    def __init__(
        self,
        scheduler: Scheduler,
        launch: Callable[[list[Chunk]], SampledTokens],
        step_timeout_s: float,
        report: Callable[[str], None],
    ) -> None:
        self.scheduler = scheduler
        self.paused, self._may_pause = False, True
        self._launch, self._step_timeout_s, self._report = launch, step_timeout_s, report
        self._running: tuple[list[Chunk], Callable[[], list[int]]] | None = None
        self._receiving = False  # a `Receive` has come since the last events went out
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[str] = self._loop.create_future()
        self._commands: queue.SimpleQueue[Command | Callable[[], None]] = queue.SimpleQueue()
        self._calls: deque[Callable[[], None]] = deque()
        self.journal = Journal(scheduler, self._loop)
        self._listeners: dict[int, Listener] = {}
        self._ids = itertools.count()
        self._watchdog = StepWatchdog()
        self._watch()

    def start(self) -> None:
        threading.Thread(target=self._serve, name="engine", daemon=True).start()

    @property
    def live(self) -> bool:
        return not self.died.done()

    @property
    def stalled_s(self) -> float:
        return self._watchdog.stalled_s

    @property
    def steps(self) -> int:
        return self.journal.steps.count

    @property
    def jobs(self) -> int:
        """How many are open."""
        return len(self._listeners)

    def open(self, listener: Listener) -> int:
        """A new job id, whose events go to `listener` until it is released."""
        job_id = next(self._ids)
        self._listeners[job_id] = listener
        if self.died.done():
            listener(Failed(self.died.result()))
        return job_id

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def release(self, job_id: int) -> None:
        if self._listeners.pop(job_id, None):
            self.send(Release(job_id))

    def keep(self) -> int:
        """The id of a new `PinSession`. It is no job, so it ends by a `Release` that is sent."""
        self.send(PinSession(pin_id := next(self._ids)))
        return pin_id

    async def between_steps(self, work: Callable[[], T]) -> T:
        """Runs `work` on the engine's thread, while no step runs."""
        done = Future[T]()
        done.set_running_or_notify_cancel()  # A caller that leaves cannot cancel it.
        self._commands.put(lambda: done.set_result(work()))
        return await asyncio.wrap_future(done)

    async def set_paused(self, paused: bool) -> None:
        """A paused engine obeys commands, but makes no step."""
        self.paused = paused and self._may_pause
        await self.between_steps(lambda: None)

    def resume_for_good(self) -> None:
        """For a drain, which has to finish."""
        self.paused = self._may_pause = False
        self._commands.put(lambda: None)

    def metrics_snapshot(
        self, running: int, waiting: int, transferred_bytes: Counter[str]
    ) -> MetricsSnapshot:
        """A server's metrics, given the figures that only the server knows."""
        return MetricsSnapshot(
            blocks_used=self.scheduler.pool.used,
            blocks_capacity=self.scheduler.pool.capacity,
            requests_running=running,
            requests_waiting=waiting,
            prompt_tokens_computed=self.scheduler.prompt_tokens_computed,
            tokens_generated=self.scheduler.tokens_generated,
            transferred_bytes=transferred_bytes.copy(),
            block_size=self.scheduler.block_size,
        )

    def _serve(self) -> None:
        try:
            while True:
                self._handle(self._commands.get())
                while self._turn():
                    pass
        except BaseException as error:
            if not isinstance(error, RankLost):
                log.exception("the engine failed")
            self._post(self.fail, f"{type(error).__name__}: {error}")

    def _turn(self) -> bool:
        """Takes the commands that wait, and makes a step. False if there was nothing to compute."""
        self._watchdog.begin(now := self._loop.time())
        self.scheduler.pool.set_time(now)
        while not self._commands.empty():
            self._handle(self._commands.get())
        busy = self._step()
        self._watchdog.end(self._loop.time())
        return busy

    def _handle(self, command: Command | Callable[[], None]) -> None:
        if callable(command):
            self._calls.append(command)
            return
        self.scheduler.pool.set_time(self._loop.time())
        self.scheduler.handle(command)
        self._receiving |= isinstance(command, Receive)

    def _step(self) -> bool:
        """Launches a step, then completes the one before it if a GPU is still running that."""
        earlier, self._running = self._running, None
        if not earlier:
            self.journal.note_start()
            while self._calls:
                self._calls.popleft()()
        chunks: list[Chunk] = []
        if not (self.paused or self._calls):
            chunks = (
                self.scheduler.plan_overlapped(earlier[0]) if earlier else self.scheduler.plan()
            )
        # The running step may write to blocks that were freed since it began. Later steps are
        # ordered after it, but another server's puts are not, so their blocks are not told yet.
        if not (earlier and self._receiving):
            self._publish()
        self._watchdog.rows = sum(len(chunk.tokens) for chunk in chunks)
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
        self.journal.note_step()
        self._publish()

    def _publish(self) -> None:
        self._receiving = False
        self.journal.note_changes()
        if events := self.scheduler.take_events():
            self._post(self._deliver, events)

    def _post(self, callback: Callable[..., None], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: the server is exiting.
            self._loop.call_soon_threadsafe(callback, argument)

    def _deliver(self, events: list[tuple[int, Event]]) -> None:
        for job_id, event in events:
            if listener := self._listeners.get(job_id):
                listener(event)

    def _watch(self) -> None:
        if self._watchdog.look() >= self._step_timeout_s:
            self.fail(f"one step has taken over {self._step_timeout_s:g} s (--step-timeout)")
        else:
            self._loop.call_later(LOOK_INTERVAL_S, self._watch)

    def fail(self, cause: str) -> None:
        if self.died.done():
            return
        self._report(f"the engine has died: {cause}")
        self.died.set_result(cause)
        self._deliver([(job_id, Failed(cause)) for job_id in self._listeners])
