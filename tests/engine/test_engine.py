import asyncio
import threading

import pytest

from engine.engine import Engine
from engine.messages import Failed, JobInput, Load, Receive, Reserve, Reserved, Run, Token
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from engine.watchdog import StepWatchdog


def started(scheduler, launch, step_timeout_s=60):
    engine = Engine(scheduler, launch, step_timeout_s, report=lambda _: None)
    engine.start()
    return engine


@pytest.mark.parametrize(
    ("last_s", "rows", "patience_s"),
    [(0.01, 4, 3), (2, 4, 8), (2, 1, 8), (0.5, 160, 20), (0.03, 256, 3)],
)
def test_a_step_is_a_stall_only_beyond_what_the_last_one_explains(last_s, rows, patience_s):
    watchdog = StepWatchdog()
    watchdog.begin(0)
    watchdog.rows = 4
    while watchdog.look() < last_s:
        pass
    watchdog.end(last_s)
    assert [watchdog.look() for _ in range(99)] == [0] * 99
    watchdog.begin(50)
    watchdog.rows = rows
    while (waited_s := watchdog.look()) < 99 and not watchdog.stalled_s:
        pass
    assert waited_s == patience_s
    watchdog.end(60)
    assert not watchdog.stalled_s


async def test_a_hung_step_fails_its_requests_and_the_engine_is_not_live():
    unstick, events = threading.Event(), asyncio.Queue()
    engine = started(Scheduler(4, 4, 1, 4), lambda _: [int(unstick.wait())], step_timeout_s=1)
    job_id = engine.open(events.put_nowait)
    engine.send(Reserve(job_id, JobInput([1])))
    assert isinstance(await events.get(), Reserved)
    assert engine.live
    engine.send(Run(job_id, SamplingParams(1)))
    assert await events.get() == Failed("one step has taken over 1 s (--step-timeout)")
    assert not engine.live
    unstick.set()


async def test_blocks_are_not_offered_to_a_writer_while_a_running_step_may_write_to_them():
    finish, events, stop = threading.Semaphore(0), asyncio.Queue(), 7
    engine = started(Scheduler(2, 4, 2, 4), lambda _: lambda: finish.acquire() and [stop])
    first, second = engine.open(events.put_nowait), engine.open(events.put_nowait)
    engine.send(Receive(first, JobInput([1])))
    held = await events.get()
    engine.send(Load(first))
    engine.send(Run(first, SamplingParams(3, stop_token_ids=frozenset([stop])), {0: [1]}))
    await asyncio.sleep(0.1)
    engine.send(Receive(second, JobInput([2])))
    finish.release()
    assert await events.get() == Token(stop)  # Its next step was launched already.
    await asyncio.sleep(0.1)
    assert events.empty()
    finish.release()
    assert await events.get() == held
