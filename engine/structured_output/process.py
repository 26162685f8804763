"""The server's end of one grammar's child process, which all the jobs with that grammar share.

The child's state follows from the jobs' outputs. If it dies, a new one replays them.
"""

import contextlib
import itertools
import signal
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from engine.sampling.params import GRAMMAR_START, MaskRequest, SamplingError
from engine.structured_output import limits
from engine.structured_output.fork_server import Child, ChildDied, Message

T = TypeVar("T")
Task = Callable[[], None]


@dataclass(eq=False)
class GrammarJob:
    id: int = field(default_factory=itertools.count().__next__)
    child: Child | None = None  # the one that has its matchers
    slow: bool = True  # False if its last update fitted in one time slice
    closed: bool = False


@dataclass(eq=False)
class _Update:
    job: GrammarJob
    requests: Sequence[MaskRequest]
    future: Future[None] = field(default_factory=Future)
    states: list[int] | None = None  # once it is sent: each request's index in the reply
    retried: bool = False


class GrammarProcess:
    """Any thread may call it, and no call blocks. Its own thread talks to the child."""

    def __init__(self, compile_grammar: Callable[[], Child]) -> None:
        self._compile_grammar = compile_grammar
        self._child: Child | None = None
        self._compile_error = ""
        self._changed = threading.Condition()
        self._fast, self._slow = deque[Task](), deque[Task]()
        self._closed = False
        threading.Thread(target=self._run, name="grammar", daemon=True).start()

    def compile(self, result: T) -> Future[T]:
        """The future gets `result` once the grammar is compiled, or else a `SamplingError`."""
        future = Future[T]()

        def task() -> None:
            with _failing(future):
                if not future.cancelled():
                    self._compiled_child()
                    future.set_result(result)

        self._enqueue(task)
        return future

    def update(self, job: GrammarJob, requests: Sequence[MaskRequest]) -> Future[None]:
        self._enqueue(partial(self._run_slice, update := _Update(job, requests)), slow=job.slow)
        return update.future

    def close_job(self, job: GrammarJob) -> None:
        job.closed = True
        self._enqueue(partial(self._free_matchers, job))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _enqueue(self, task: Task, *, slow: bool = False) -> None:
        with self._changed:
            (self._slow if slow else self._fast).append(task)
            self._changed.notify()

    def _run(self) -> None:
        while tasks := self._next_tasks():
            for task in tasks:
                task()
        if self._child:
            self._child.close()

    def _next_tasks(self) -> list[Task]:
        """All the fast tasks and one slow slice, so that long replays do not delay other jobs."""
        with self._changed:
            self._changed.wait_for(lambda: self._fast or self._slow or self._closed)
            tasks, self._fast = list(self._fast), deque()
            return [*tasks, self._slow.popleft()] if self._slow else tasks

    def _compiled_child(self) -> Child:
        if self._compile_error:
            raise SamplingError(self._compile_error)
        try:
            self._child = self._child or self._compile_grammar()
        except SamplingError as error:
            self._compile_error = str(error)
            raise
        return self._child

    def _run_slice(self, update: _Update) -> None:
        job = update.job
        if job.closed:
            return
        with _failing(update.future):
            header, masks = self._call(update)
            if "error" in header:
                raise SamplingError(f"the grammar cannot go on: {header['error']}")
            if not masks:
                return self._enqueue(partial(self._run_slice, update), slow=True)
            job.slow = header["slow"]
            for request, state in zip(update.requests, update.states or (), strict=True):
                matcher = request.matcher
                tokens = header["forced"][state]
                size = len(masks[state]) // (1 + len(tokens))
                own = [masks[state][at : at + size] for at in range(0, len(masks[state]), size)]
                matcher.state, matcher.length, matcher.mask = state, request.length, own[0]
                matcher.forced = list(zip(tokens, own[1:], strict=True))
            update.future.set_result(None)

    def _call(self, update: _Update) -> Message:
        child, job = self._compiled_child(), update.job
        try:
            if job.child is child and update.states:
                return child.call({"continue": job.id})
            update.states, changes = _changes(update.requests, from_start=job.child is not child)
            job.child, sources = child, [source for source, _ in changes]
            header = {"update": job.id, "sources": sources, "forced": update.requests[0].max_forced}
            return child.call(header, [new for _, new in changes])
        except ChildDied as death:
            self._child = None
            # Other jobs may have filled its memory, or it may have been killed from outside.
            if death.signal != signal.SIGPROF and not update.retried:
                update.retried = True
                return {}, ()
            cause = limits.describe_death(
                death.signal, seconds=limits.TOKEN_S, memory_bytes=limits.MATCHER_BYTES
            )
            raise SamplingError(f"the grammar cannot go on: a token {cause}") from None

    def _free_matchers(self, job: GrammarJob) -> None:
        if job.child and job.child is self._child:
            try:
                job.child.call({"close": job.id})
            except ChildDied:
                self._child = None


def _changes(
    requests: Sequence[MaskRequest], *, from_start: bool
) -> tuple[list[int], list[tuple[int, bytes]]]:
    """Each request's index among the distinct (source state, new tokens), and those."""
    indices, distinct = [], dict[tuple[int, bytes], int]()
    for request in requests:
        source = GRAMMAR_START if from_start else request.matcher.state
        first = request.prompt_length if source == GRAMMAR_START else request.matcher.length
        new_tokens = array("i", request.tokens[first : request.length]).tobytes()
        indices.append(distinct.setdefault((source, new_tokens), len(distinct)))
    return indices, list(distinct)


@contextlib.contextmanager
def _failing(future: Future[Any]) -> Iterator[None]:
    """Passes an exception to the future, unless that has been cancelled."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(InvalidStateError):
            future.set_exception(error)
