"""A sampling profiler for the Python stacks of every thread."""

import sys
import threading
import time
import traceback
from collections import Counter
from functools import partial

from common import tasks

INTERVAL_S = 0.01


def record(duration_s: float) -> Counter[str]:
    """Counts samples by folded stack: the thread's name and its functions, joined by semicolons."""
    samples, deadline = Counter[str](), time.monotonic() + duration_s
    while time.monotonic() < deadline:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for thread, innermost in sys._current_frames().items():
            if thread != threading.get_ident():
                calls = [
                    f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
                    for frame, _ in traceback.walk_stack(innermost)
                ]
                samples[";".join([names.get(thread, "native"), *reversed(calls)])] += 1
        time.sleep(INTERVAL_S)
    return samples


async def in_thread(duration_s: float) -> Counter[str]:
    """The thread is its own, so that no exit waits for it."""
    return await tasks.in_thread(partial(record, duration_s))
