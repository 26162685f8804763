"""`python -m benchmarks.host.idle_engine ROLE FLAGS...`: a real server whose steps only wait.

As on a GPU, a step is launched at once, and completes KVRELAY_STEP_S after the one before.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from cli.launch import helpers
from cli.main import main
from engine.executor import Executor
from engine.plan import Chunk, LaunchSampling

WORDS = range(1980, 2080)  # common ones, in SmolLM2's vocabulary


class IdleDevice:
    def __init__(self, step_s: float) -> None:
        self._step_s, self._free_at = step_s, 0.0

    def launch(self, chunks: list[Chunk]) -> LaunchSampling:
        done_at = self._free_at = max(self._free_at, time.monotonic()) + self._step_s
        tokens = [WORDS[it.position % len(WORDS)] for own in chunks for it in own.sample_requests]

        def wait() -> list[int]:
            time.sleep(max(0, done_at - time.monotonic()))
            return tokens

        return lambda: wait


def own_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.host.idle_engine", *arguments]


if __name__ == "__main__":
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (Executor, "launch", IdleDevice(float(os.environ["KVRELAY_STEP_S"])).launch),
        (helpers, "kvrelay_command", own_command),
    ]
    for owner, name, function in patches:
        setattr(owner, name, function)
    main()
