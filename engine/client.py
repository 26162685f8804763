"""`EngineClient`: a server's way to its engine's scheduler. Commands and outputs are plain data."""

import asyncio
import contextlib
import itertools
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Protocol

from common.errors import RequestFailure
from common.latency.costs import StepCosts, Work
from common.latency.load import EngineLoad
from common.observability.metrics import MetricsSnapshot
from engine import control
from engine.config import SchedulerConfig, WeightsInfo
from engine.control import AdapterInfo, ControlCommand, Reply
from engine.event_stream import EventStream
from engine.kv_cache.prefix import PrefixKeys
from engine.messages import Event, Failed, JobCommand, PinSession, Rejected, Release, UnpinSession
from engine.output import CacheEvent, Emit, EngineOutput, EngineStats, StepStats
from engine.watchdog import CHECK_INTERVAL_S
from kvrelay.v1.errors_pb2 import ERROR_REASON_INTERNAL

Listener = Callable[[Event], None]
# Starts an engine that sends its outputs to `Emit`, and returns the way to send it commands.
StartEngine = Callable[[Emit], Callable[[JobCommand | ControlCommand], None]]


class Watchdog(Protocol):
    """As `StepWatchdog`."""

    @property
    def stalled_s(self) -> float: ...

    def check(self) -> float: ...


class CallRejected(Exception):
    """The engine refused a grammar, an adapter or weights. The message says why."""


class EngineClient:
    """Use it on the server's event loop. `stats` is as of the engine's last output."""

    def __init__(
        self,
        config: SchedulerConfig,
        start_engine: StartEngine,
        *,
        watchdog: Watchdog,
        step_timeout_s: float,
        report_crash: Callable[[str], None],
        costs: StepCosts | None = None,
        ids: Iterator[int] | None = None,
    ) -> None:
        """`costs` stand until the engine's first output. No other client may use its `ids`."""
        self._loop = asyncio.get_running_loop()
        self.config, self.stats = config, EngineStats()
        self.step_events, self.cache_events = EventStream[StepStats](), EventStream[CacheEvent]()
        self.last_step_at = self._loop.time()
        self.paused, self._may_pause, self.wants_draft_kv = False, True, False
        self.died: asyncio.Future[str] = self._loop.create_future()
        self._step_timeout_s, self._report_crash = step_timeout_s, report_crash
        self._is_closed = False
        self._ids, self._other_jobs = ids or itertools.count(), 0
        self._listeners: dict[int, Listener] = {}  # by job id
        self._replies: dict[int, asyncio.Future[Reply]] = {}  # by call id
        self._reported_load = EngineLoad(
            costs=costs or StepCosts(),
            work=Work(),
            free_tokens=config.room_in(config.num_blocks),
            free_sequences=config.max_num_seqs,
            token_budget=config.token_budget,
        )
        self._commands_sent, self._unreported_work = 0, Work()
        self._unreported: deque[tuple[int, Work]] = deque()  # by the command's number
        self._cached_keys: set[bytes] = set()
        self.is_cached = self._cached_keys.__contains__  # as of the engine's last output
        self.prefix = PrefixKeys(config.groups, config.block_size)
        # Outputs with blocks to save, and when each came. The pool's size bounds this queue.
        self.saves = asyncio.Queue[tuple[float, EngineOutput] | asyncio.Event]()
        self._watchdog, self._submit = watchdog, start_engine(self._post)
        self._check_watchdog()

    @property
    def live(self) -> bool:
        return not self.died.done()

    @property
    def stalled_s(self) -> float:
        return self._watchdog.stalled_s

    @property
    def steps(self) -> int:
        return self.step_events.count

    @property
    def open_jobs(self) -> int:
        """The open jobs of all the engine's clients."""
        return len(self._listeners) + self._other_jobs

    @property
    def load(self) -> EngineLoad:
        """Up to date even during a long step: it counts the commands that wait for its end."""
        return self._reported_load.plus(self._unreported_work)

    def cached_tokens(self, chain: Sequence[bytes]) -> int:
        """How much of the prompt with these hashes was cached at the engine's last output."""
        return self.prefix.count_resumable(chain, self.is_cached) * self.config.block_size

    def open_job(self, listener: Listener) -> int:
        """Returns a new job id. The job's events go to `listener` until it is released."""
        job_id = next(self._ids)
        self._listeners[job_id] = listener
        if self.died.done():
            listener(Failed(self.died.result()))
        return job_id

    def send(self, command: JobCommand, adds: Work | None = None) -> None:
        """`load` counts `adds` until the engine has handled the command."""
        self._commands_sent += 1
        if adds:
            self._unreported.append((self._commands_sent, adds))
            self._unreported_work = self._unreported_work.plus(adds)
        self._submit(command)

    def release(self, job_id: int) -> None:
        """Ends a job and frees its blocks. Releasing it again does nothing."""
        if self._listeners.pop(job_id, None):
            self.send(Release(job_id))

    def pin_session(self) -> int:
        """Returns the id of a new pin, which keeps a session's blocks between its requests."""
        self.send(PinSession(pin_id := next(self._ids)))
        return pin_id

    def unpin_session(self, pin_id: int) -> None:
        self.send(UnpinSession(pin_id))

    async def compile_grammar(self, grammar: str) -> int:
        """Returns an id for `Run`, which the caller must `discard`. Raises `CallRejected`."""
        command = control.CompileGrammar(next(self._ids), grammar)
        await self._prepare(command)
        return command.call_id

    @contextlib.asynccontextmanager
    async def parsed_adapter(
        self, config: bytes, weights: bytes
    ) -> AsyncIterator[tuple[int, AdapterInfo]]:
        """Yields an id for `install_adapter`, and what the adapter is. Raises `CallRejected`."""
        command = control.ParseAdapter(next(self._ids), config, weights)
        info = await self._prepare(command)
        try:
            yield command.call_id, info
        finally:
            self.discard(command.call_id)

    def discard(self, resource_id: int) -> None:
        self._submit(control.Discard(resource_id))

    async def install_adapter(self, resource_id: int) -> bool:
        """False if the GPU has no room for it."""
        return bool(await self._call(control.InstallAdapter(next(self._ids), resource_id)))

    async def remove_adapter(self, digest: str) -> bool:
        """False if a job still uses it."""
        return bool(await self._call(control.RemoveAdapter(next(self._ids), digest)))

    @contextlib.asynccontextmanager
    async def staged_weights(self, path: str) -> AsyncIterator[WeightsInfo]:
        """Holds a checkpoint ready for `switch_weights`, one at a time. Raises `CallRejected`."""
        try:
            yield await self._call(control.StageWeights(next(self._ids), path))
        finally:
            self._submit(control.DiscardWeights(next(self._ids)))

    async def switch_weights(self) -> bool:
        """False if the engine is not idle. Raises `CallRejected`."""
        return bool(await self._call(control.SwitchWeights(next(self._ids))))

    async def sleep(self) -> bool:
        """False if the engine is not idle."""
        return bool(await self._call(control.Sleep(next(self._ids))))

    async def flush_cache(self) -> int:
        """Empties the prefix cache, and returns how many blocks it had."""
        return int(await self._call(control.FlushCache(next(self._ids))))

    async def list_cache(self) -> tuple[int, list[bytes]]:
        """The number of the last entry in `cache_events`, and the keys that are cached after it."""
        number, keys = await self._call(control.ListCache(next(self._ids)))
        return number, keys

    async def set_paused(self, paused: bool) -> None:
        """Returns once no step is running."""
        self.paused = paused and self._may_pause
        await self._call(control.SetPaused(next(self._ids), self.paused))

    def resume_for_drain(self) -> None:
        """Resumes, and ignores later pauses, because a drain has to finish."""
        self.paused = self._may_pause = False
        self._submit(control.SetPaused(next(self._ids), paused=False))

    def metrics_snapshot(
        self, *, running: int, waiting: int, transferred_bytes: Counter[str]
    ) -> MetricsSnapshot:
        """Joins the engine's figures with those that only the server knows."""
        return MetricsSnapshot(
            blocks_used=self.stats.blocks_used,
            blocks_capacity=self.config.num_blocks,
            requests_running=running,
            requests_waiting=waiting,
            prompt_tokens_computed=self.stats.prompt_tokens_computed,
            tokens_generated=self.stats.tokens_generated,
            draft_tokens_proposed=self.stats.draft_tokens_proposed,
            draft_tokens_accepted=self.stats.draft_tokens_accepted,
            transferred_bytes=transferred_bytes.copy(),
            block_size=self.config.block_size,
        )

    def close(self) -> None:
        """From now on, the engine's death is no crash."""
        self._is_closed = True

    def fail(self, cause: str) -> None:
        """Declares the engine dead, which fails every open job and call."""
        if self.died.done():
            return
        if not self._is_closed:
            self._report_crash(f"the engine has died: {cause}")
        self.died.set_result(cause)
        self._deliver(
            EngineOutput(
                events=[(job_id, Failed(cause)) for job_id in self._listeners],
                replies=[(call_id, Failed(cause)) for call_id in self._replies],
            )
        )

    async def _prepare(self, command: control.Prepare) -> Any:
        try:
            return await self._call(command)
        except BaseException:
            self.discard(command.call_id)
            raise

    async def _call(self, command: control.Prepare | control.BetweenSteps) -> Any:
        """A caller that is cancelled stops waiting, but the engine still runs the command."""
        waiting = self._replies[command.call_id] = self._loop.create_future()
        try:
            self._submit(command)
            reply = await waiting if self.live else Failed(self.died.result())
        finally:
            del self._replies[command.call_id]
        if isinstance(reply, Rejected):
            raise CallRejected(reply.cause)
        if isinstance(reply, Failed):
            message = reply.cause if self.live else f"the engine failed: {reply.cause}"
            raise RequestFailure(ERROR_REASON_INTERNAL, message)
        return reply.result

    def _post(self, output: EngineOutput) -> None:
        """Called on any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed: the server is exiting.
            self._loop.call_soon_threadsafe(self._deliver, output)

    def _deliver(self, output: EngineOutput) -> None:
        if output.stats:
            self.stats, self.wants_draft_kv = output.stats, output.wants_draft_kv
            self._other_jobs = output.other_jobs
        self._reported_load = output.load or self._reported_load
        while self._unreported and self._unreported[0][0] <= self.stats.job_commands:
            self._unreported_work = self._unreported_work.minus(self._unreported.popleft()[1])
        if output.step:
            self.last_step_at = self._loop.time()
            self.step_events.publish(output.step)
        for cache_event in output.cache_events:
            self._mirror(cache_event)
            self.cache_events.publish(cache_event)
        if output.to_save or output.retained:
            self.saves.put_nowait((self._loop.time(), output))
        for job_id, event in output.events:
            if listener := self._listeners.get(job_id):
                listener(event)
        for call_id, reply in output.replies:
            if (waiting := self._replies.get(call_id)) and not waiting.done():
                waiting.set_result(reply)
        if output.died:
            self.fail(output.died)

    def _mirror(self, event: CacheEvent) -> None:
        if event.change == "stored":
            self._cached_keys.update(event.keys)
        elif event.change == "removed":
            self._cached_keys.difference_update(event.keys)
        else:
            self._cached_keys.clear()

    def _check_watchdog(self) -> None:
        if self._watchdog.check() >= self._step_timeout_s:
            self.fail(f"one step has taken over {self._step_timeout_s:g} s (--step-timeout)")
        else:
            self._loop.call_later(CHECK_INTERVAL_S, self._check_watchdog)
