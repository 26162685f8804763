"""`python -m benchmarks.idle_engine ROLE FLAGS...`: a real server whose steps compute nothing."""

import sys
import time

from cli.main import main
from engine.executor import Executor
from engine.plan import Chunk

STEP_S = 0.1
WORD = 1980  # " upon", in SmolLM2's vocabulary


def launch(self: Executor, chunks: list[Chunk]) -> list[int]:
    if sys.argv[1] == "decode":
        time.sleep(STEP_S - time.monotonic() % STEP_S)
    return [WORD for chunk in chunks for _ in chunk.sample_requests]


if __name__ == "__main__":
    Executor.launch = launch  # type: ignore[method-assign]
    main()
