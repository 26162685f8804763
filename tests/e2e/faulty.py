"""`python -m tests.e2e.faulty FAULT ROLE FLAGS...` runs a server with one planted fault."""

import os
import signal
import sys
import time
from pathlib import Path

from cli.launch import helpers, ranks
from cli.main import main
from engine.executor import Executor
from engine.kv_cache.layout import KVLayout
from engine.kv_cache.storage import KVStorage
from engine.worker import Worker
from kv_transfer.push import LinkPush

POISON = [13, 13, 13]
POISON_SEED = 666
ranges, launch = KVLayout.ranges, Executor.launch


def wrong_ranges(layout, *arguments):
    """The first block sent is overwritten with the bytes of the one after it."""
    (source, target, _), *_ = right = ranges(layout, *arguments)
    size = layout.kv_heads * layout.head_bytes
    return [*right, (source + size, target, size)]


def corrupt():
    KVLayout.ranges = wrong_ranges


def slow():
    """Every step takes a while, so that a test can act in the middle of an answer."""
    Executor.launch = lambda executor, chunks: time.sleep(0.01) or launch(executor, chunks)


def switched():
    """Slow, and has whichever fault `Server.switch` last named."""
    switch = Path(os.environ["FAULT_SWITCH"])

    def step(executor, chunks):
        time.sleep(0.01 if sys.argv[2] == "decode" else 0)
        while switch.read_text() == "hang":
            time.sleep(0.05)
        positions = [draw.position for chunk in chunks for draw in chunk.sample_requests]
        if switch.read_text() == "die at the sixth token" and 5 in positions:
            time.sleep(0.3)  # for the earlier ones to leave
            os.kill(os.getpid(), signal.SIGKILL)
        seeds = [draw.sampling.seed for chunk in chunks for draw in chunk.sample_requests]
        if sys.argv[2] == "decode" and POISON_SEED in seeds:
            raise RuntimeError("a planted fault")
        return launch(executor, chunks)

    def switched_ranges(*arguments):
        if (fault := switch.read_text()) == "corrupt once":
            switch.write_text("")
        return (wrong_ranges if fault.startswith("corrupt") else ranges)(*arguments)

    def late(pool):
        due = time.monotonic() + 0.3
        return (lambda: time.monotonic() > due) if switch.read_text() == "late puts" else lambda: 1

    Executor.launch, KVLayout.ranges, KVStorage.when_written = step, switched_ranges, late


def drop_link():
    """The first data connection fails with a put on its way."""
    put, dropped = LinkPush.put, []

    def put_then_drop(push, *arguments):
        put(push, *arguments)
        if not dropped:
            dropped.append(push._link.close("a planted fault"))
            put(push, *arguments)

    LinkPush.put = put_then_drop


def crash():
    def step(executor, chunks):
        if any(chunk.tokens == POISON for chunk in chunks):
            raise RuntimeError("a planted fault")
        return launch(executor, chunks)

    Executor.launch = step


def late_device():
    """On every rank, steps complete late, so they overlap."""
    import pytest

    from tests.engine.late_device import LateDevice

    start, device = Worker.__init__, LateDevice()

    def start_late(worker, *arguments):
        start(worker, *arguments)
        device.install(worker, pytest.MonkeyPatch())

    def counted(executor, chunks):
        placeholders = sum(chunk.tokens[0] < 0 for chunk in chunks)
        print(f"{placeholders} tokens from the device", file=sys.stderr, flush=True)
        return launch(executor, chunks)

    Worker.__init__, Executor.launch, ranks.kvrelay_command = start_late, counted, own_command


def own_command(*arguments):
    """The server's other processes have the fault too."""
    return [sys.executable, "-m", "tests.e2e.faulty", sys.argv[1], *arguments]


if __name__ == "__main__":
    helpers.kvrelay_command = own_command
    globals()[sys.argv[1]]()
    main(sys.argv[2:])
