"""One child process for each grammar in use, and for the most recently used ones."""

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from functools import partial

from engine.sampling.params import Grammar, MaskRequest
from engine.structured_output.fork_server import Child
from engine.structured_output.process import GrammarJob, GrammarProcess
from engine.structured_output.sandbox import CACHED_GRAMMARS, GrammarSandbox

MAX_CONCURRENT_COMPILES = 2


class GrammarPool:
    """Any thread may call it, and no call blocks."""

    def __init__(self, sandbox: GrammarSandbox) -> None:
        self._sandbox = sandbox
        self._compile_slots = threading.Semaphore(MAX_CONCURRENT_COMPILES)
        self._lock = threading.Lock()
        self._processes: dict[str, GrammarProcess] = {}  # least recently used first
        self._users = Counter[str]()

    def compile(self, grammar: str) -> Future[Grammar]:
        """The result holds no process: a job compiles the grammar again if it was evicted."""
        opener: Grammar = partial(PooledMasks, self, grammar)
        future = self.acquire(grammar).compile(opener)
        future.add_done_callback(lambda _: self.release(grammar))
        return future

    def acquire(self, grammar: str) -> GrammarProcess:
        with self._lock:
            process = self._processes.pop(grammar, None)
            self._processes[grammar] = process or GrammarProcess(partial(self._compile, grammar))
            self._users[grammar] += 1
            return self._processes[grammar]

    def release(self, grammar: str) -> None:
        with self._lock:
            self._users[grammar] -= 1
            if not self._users[grammar]:
                del self._users[grammar]
            if len(self._processes) - len(self._users) > CACHED_GRAMMARS:
                oldest = next(it for it in self._processes if it not in self._users)
                self._processes.pop(oldest).close()

    def _compile(self, grammar: str) -> Child:
        with self._compile_slots:
            if grammar not in self._users:  # Its requests were cancelled while it waited.
                raise CancelledError
            return self._sandbox.compile(grammar)


class PooledMasks:
    """One job's `GrammarMasks`. It keeps its grammar's process in the pool until it is closed."""

    def __init__(self, pool: GrammarPool, grammar: str) -> None:
        self._pool, self._grammar = pool, grammar
        self._process, self._job = pool.acquire(grammar), GrammarJob()

    def update(self, requests: Sequence[MaskRequest]) -> Future[None]:
        return self._process.update(self._job, requests)

    def close(self) -> None:
        self._process.close_job(self._job)
        self._pool.release(self._grammar)
