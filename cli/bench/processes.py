"""Spreads a run over several processes, so that the load generator is not what it measures."""

import asyncio
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cli.bench import load
from cli.bench.targets import Ask, Reply
from cli.bench.workload import BenchRequest, Prompts
from common.machine import usable_cores

# What one process keeps up with. A GPU sends a stream about 200 tokens a second.
TOKENS_PER_S, STREAMS = 6400, 32
SATURATED = 0.85  # of a core
START_TIMEOUT_S = 60
POLL_S = 0.1

_shared: list[Any] = []  # in a child: the barrier at the start, and the count of finished requests


@dataclass(frozen=True, kw_only=True)
class Run:
    connect: Callable[[], AbstractAsyncContextManager[Ask]]
    jobs: Sequence[BenchRequest]
    prompts: Prompts
    concurrency: int | None


class Outcome(NamedTuple):
    replies: list[Reply]
    cpu_share: float  # of a core, in the busiest process


def processes_for(run: Run, asked: int | None) -> int:
    """By default it leaves half of the cores to a server on the same machine."""
    if run.concurrency:
        needed = run.concurrency / STREAMS
    else:
        tokens_per_s = sum(job.output_tokens for job in run.jobs) / max(1, run.jobs[-1].at_s)
        needed = tokens_per_s / TOKENS_PER_S
    count = asked or min(math.ceil(needed), usable_cores() // 2)
    return max(1, min(count, len(run.jobs), run.concurrency or count))


async def send_from(processes: int, run: Run, on_progress: Callable[[int], None]) -> Outcome:
    """`on_progress` gets the number of requests that have finished since its last call."""
    if processes == 1:
        return await _send(run, on_finished=lambda: on_progress(1))
    slots = run.concurrency or processes  # Each slot gets as many jobs, and belongs to one process.
    parts = [
        replace(
            run,
            jobs=[job for at, job in enumerate(run.jobs) if at % slots % processes == index],
            prompts=run.prompts.fork(),
            concurrency=run.concurrency and len(range(index, slots, processes)),
        )
        for index in range(processes)
    ]
    context = multiprocessing.get_context("spawn")
    barrier, count = context.Barrier(processes), context.Value("i", 0)
    with context.Pool(processes, _start_child, (barrier, count)) as pool:
        children, pending = multiprocessing.active_children(), pool.map_async(_send_part, parts, 1)
        reported = 0
        while not pending.ready():
            if not all(child.is_alive() for child in children):
                raise ChildProcessError("a process of the load generator has died")
            await asyncio.sleep(POLL_S)
            on_progress((finished := count.value) - reported)
            reported = finished
        outcomes = pending.get()
    replies = [reply for outcome in outcomes for reply in outcome.replies]
    return Outcome(replies, max(outcome.cpu_share for outcome in outcomes))


async def _send(
    run: Run, *, on_finished: Callable[[], None], await_start: Callable[[], object] = lambda: None
) -> Outcome:
    async with run.connect() as ask:
        await_start()
        began_at, cpu_before_s = time.perf_counter(), time.thread_time()
        replies = await load.send(ask, run.jobs, run.prompts, run.concurrency, on_finished)
        cpu_s = time.thread_time() - cpu_before_s
        return Outcome(replies, cpu_s / (time.perf_counter() - began_at))


def _start_child(*shared: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children.
    _shared[:] = shared


def _send_part(run: Run) -> Outcome:
    barrier, count = _shared

    def on_finished() -> None:
        with count.get_lock():
            count.value += 1

    return asyncio.run(
        _send(run, on_finished=on_finished, await_start=lambda: barrier.wait(START_TIMEOUT_S))
    )
