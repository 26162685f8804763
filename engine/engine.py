"""The engine's step loop: take commands, schedule, execute, and report. It has its own thread."""

import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

from common.errors import RankLost, StartupError
from engine import control
from engine.config import SchedulerConfig, WeightsInfo
from engine.control import ControlCommand, Done, Reply
from engine.executor import ASLEEP, Executor
from engine.kv_cache.block_pool import CacheChange
from engine.kv_cache.draft_index import DraftIndex
from engine.messages import JobCommand, Rejected
from engine.output import CacheEvent, Emit, EngineOutput, EngineStats, StepStats
from engine.plan import Chunk, step_work
from engine.resources import ResourceTable
from engine.sampling.params import Grammar
from engine.scheduler.scheduler import Scheduler
from engine.speculation.ngram import NgramProposer
from engine.speculation.proposer import Proposer
from engine.speculation.speculator import Speculator
from engine.step_timing.learner import CostLearner, Sample
from engine.watchdog import StepWatchdog
from engine.weight_update.live_weights import CannotSwitch

log = logging.getLogger(__name__)

MASK_WAIT_S = 0.01  # A job whose grammar masks take longer sits the step out.


class MasksReady:
    """Wakes an idle engine for a job that sat a step out."""


QueuedCommand = JobCommand | control.BetweenSteps | control.Discard | MasksReady


class Engine:
    """Only `submit` may be called from another thread. `emit` is called from several."""

    def __init__(
        self,
        config: SchedulerConfig,
        executor: Executor,
        *,
        compile_grammar: Callable[[str], Future[Grammar]],
        emit: Emit,
        watchdog: StepWatchdog,
        calibration: Sequence[Sample] = (),
        new_proposer: Callable[[DraftIndex], Proposer] = lambda index: NgramProposer(),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._executor, self._emit, self._watchdog, self._clock = executor, emit, watchdog, clock
        self._resources = ResourceTable(
            compile_grammar=compile_grammar, parse_adapter=executor.parse_adapter, emit=emit
        )
        self._cache_changes: list[tuple[CacheChange, bytes]] = []
        self._learner = CostLearner(calibration)
        self._scheduler = Scheduler(
            config,
            find_grammar=self._resources.grammar,
            on_cache_change=lambda change, key: self._cache_changes.append((change, key)),
            step_costs=lambda: self._learner.costs,
        )
        self._speculator = config.speculation and Speculator(
            config.speculation,
            new_proposer(self._scheduler.draft_index),
            scheduler=self._scheduler,
            step_costs=lambda: self._learner.costs,
        )
        self._proposer_s = 0.0  # of the current step, which the model's own costs leave out
        self._commands: queue.SimpleQueue[QueuedCommand] = queue.SimpleQueue()
        self._calls: deque[control.BetweenSteps] = deque()
        self._paused = self._asleep = False
        # The step that a GPU is still running, and the wait for its tokens.
        self._running: tuple[list[Chunk], Callable[[], list[int]]] | None = None
        self._step_began_at, self._stats_before_step = clock(), EngineStats()
        # The rest is what has happened since the last output.
        self._replies: list[tuple[int, Reply]] = []
        self._cache_events: list[CacheEvent] = []
        self._handled_command, self._saves_blocks = False, config.saves_blocks
        self._cache_event_count = self._job_commands = 0

    def start(self) -> Callable[[JobCommand | ControlCommand], None]:
        """Starts the thread, and returns the way to send it commands."""
        threading.Thread(target=self._run, name="engine", daemon=True).start()
        return self.submit

    def submit(self, command: JobCommand | ControlCommand) -> None:
        if isinstance(command, control.Prepare):
            self._resources.prepare(command)
        else:
            self._commands.put(command)

    def _run(self) -> None:
        try:
            while True:
                self._handle(self._commands.get())
                while self._iterate():
                    pass
        except BaseException as error:
            if not isinstance(error, RankLost):
                log.exception("the engine failed")
            self._emit(EngineOutput(died=f"{type(error).__name__}: {error}"))

    def _iterate(self) -> bool:
        """Handles the queued commands and runs a step. False if there was nothing to compute."""
        self._watchdog.begin(now := self._clock())
        self._scheduler.pool.set_time(now)
        while not self._commands.empty():
            self._handle(self._commands.get())
        busy = self._step()
        self._watchdog.end(self._clock())
        return busy

    def _handle(self, command: QueuedCommand) -> None:
        if isinstance(command, control.Discard):
            self._resources.discard(command.resource_id)
        elif isinstance(command, control.BetweenSteps):
            self._calls.append(command)
        elif not isinstance(command, MasksReady):
            self._scheduler.pool.set_time(self._clock())
            self._scheduler.handle(command)
            self._handled_command, self._job_commands = True, self._job_commands + 1

    def _step(self) -> bool:
        """Launches a step's forward pass, and then its sampling.

        With overlap scheduling, the step before completes between the two. So the device never
        waits for the host, and yet sampling knows every earlier token.
        """
        previous, self._running = self._running, None
        if not previous:
            self._step_began_at = self._clock()
            while self._calls:
                call = self._calls.popleft()
                if reply := self._answer(call):
                    self._replies.append((call.call_id, reply))
        chunks: list[Chunk] = []
        if not (self._paused or self._asleep or self._calls):
            chunks = self._plan_overlapped(previous[0]) if previous else self._plan()
        # The running step may still write to blocks that were freed after its launch. Later steps
        # are ordered behind it, but puts and loads are not. So blocks that were just given out for
        # those are reported only once that step has completed.
        if not (previous and self._scheduler.has_blocks_to_fill):
            self._publish()
        self._watchdog.rows = sum(len(chunk.tokens) for chunk in chunks)
        launch_sampling = self._executor.launch(chunks) if chunks else None
        if previous:
            self._complete(previous[0], previous[1]())
        if previous and chunks:  # The masks are computed while the device runs the forward pass.
            self._await_masks()
            self._scheduler.settle(chunks)
        sampled = launch_sampling() if launch_sampling else []
        if callable(sampled):
            self._running = chunks, sampled
        elif chunks:
            self._complete(chunks, sampled)
        return bool(chunks or previous)

    def _plan(self) -> list[Chunk]:
        self._await_masks()
        chunks = self._scheduler.plan()
        if self._speculator:
            began_at = self._clock()
            self._speculator.propose(chunks)
            self._proposer_s = self._clock() - began_at
        return chunks

    def _plan_overlapped(self, running: list[Chunk]) -> list[Chunk]:
        if self._speculator and not self._speculator.may_overlap():
            return []
        return self._scheduler.plan_overlapped(running)

    def _await_masks(self) -> None:
        if updates := self._scheduler.request_masks():
            for late in wait(updates, MASK_WAIT_S).not_done:
                late.add_done_callback(lambda _: self._commands.put(MasksReady()))

    def _answer(self, call: control.BetweenSteps) -> Reply | None:
        """None if the reply comes later."""
        match call:
            case control.SetPaused():
                self._paused = call.paused
                return Done()
            case control.FlushCache():
                return Done(self._scheduler.kv_cache.flush())
            case control.ListCache():
                self._group_cache_changes()
                return Done((self._cache_event_count, self._scheduler.pool.keys()))
            case control.InstallAdapter():
                if not (parsed := self._resources.adapter(call.resource_id)):
                    return Rejected("the adapter has not been parsed")
                if self._asleep:
                    return Rejected(ASLEEP)
                self._watchdog.excuse()  # It may capture CUDA graphs.
                return Done(self._executor.install_adapter(*parsed))
            case control.RemoveAdapter():
                if idle := not self._scheduler.uses(call.digest):
                    self._executor.remove_adapter(call.digest)
                return Done(idle)
            case control.StageWeights():
                staging = self._executor.stage_weights(call.path)
                staging.add_done_callback(partial(self._report_staging, call.call_id))
                return None
            case control.DiscardWeights():
                self._executor.change_weights("discard")
                return Done()
            case control.SwitchWeights() | control.Sleep():
                return self._change_weights(sleep=isinstance(call, control.Sleep))

    def _report_staging(self, call_id: int, staging: Future[WeightsInfo]) -> None:
        """Whatever went wrong, the served weights are untouched."""
        if error := staging.exception():
            reply: Reply = Rejected(str(error) if isinstance(error, StartupError) else repr(error))
        else:
            reply = Done(staging.result())
        self._emit(EngineOutput(replies=[(call_id, reply)]))

    def _change_weights(self, *, sleep: bool) -> Reply:
        if not self._scheduler.is_idle:
            return Done(False)
        self._watchdog.excuse()
        self._scheduler.kv_cache.flush()
        try:
            self._executor.change_weights("sleep" if sleep else "switch")
        except CannotSwitch as error:
            return Rejected(str(error))
        self._asleep = sleep
        return Done(True)

    def _complete(self, chunks: list[Chunk], sampled: list[int]) -> None:
        if self._speculator:
            began_at = self._clock()
            self._speculator.observe(chunks, sampled)
            self._proposer_s += self._clock() - began_at
        self._scheduler.complete(chunks, sampled)
        now, before, after = self._clock(), self._stats_before_step, self._stats()
        step = StepStats(
            duration_s=now - self._step_began_at,
            prompt_tokens=after.prompt_tokens_computed - before.prompt_tokens_computed,
            generated_tokens=after.tokens_generated - before.tokens_generated,
            running=len(self._scheduler.admitted),
            waiting=len(self._scheduler.waiting),
            blocks_used=after.blocks_used,
        )
        self._learner.observe(step_work(chunks), step.duration_s - self._proposer_s)
        self._step_began_at, self._stats_before_step, self._proposer_s = now, after, 0.0
        self._publish(step)

    def _publish(self, step: StepStats | None = None) -> None:
        events = self._scheduler.take_events()
        if not (step or events or self._replies or self._handled_command):
            return
        self._group_cache_changes()
        changes = self._cache_events if self._saves_blocks else ()
        stored = (key for it in changes if it.change == "stored" for key in it.keys)
        retained, self._scheduler.retained = self._scheduler.retained, []
        load, speculator = self._scheduler.load(), self._speculator
        output = EngineOutput(
            events=events,
            replies=self._replies,
            cache_events=self._cache_events,
            to_save=self._scheduler.hold_for_saving(stored) if changes else {},
            retained=retained,
            stats=self._stats(),
            load=load,
            wants_draft_kv=bool(speculator and speculator.wants_draft_kv(load.work.decode_only)),
            step=step,
        )
        self._replies, self._cache_events = [], []
        self._handled_command = False
        self._emit(output)

    def _stats(self) -> EngineStats:
        return EngineStats(
            blocks_used=self._scheduler.pool.used,
            prompt_tokens_computed=self._scheduler.prompt_tokens_computed,
            tokens_generated=self._scheduler.tokens_generated,
            draft_tokens_proposed=self._scheduler.draft_tokens_proposed,
            draft_tokens_accepted=self._scheduler.draft_tokens_accepted,
            job_commands=self._job_commands,
        )

    def _group_cache_changes(self) -> None:
        """Makes one event of each run of changes of the same kind."""
        for change, group in itertools.groupby(self._cache_changes, key=lambda entry: entry[0]):
            self._cache_events.append(CacheEvent(change, [key for _, key in group if key]))
            self._cache_event_count += 1
        self._cache_changes.clear()
