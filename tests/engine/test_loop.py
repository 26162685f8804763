import asyncio
import threading

from engine import loop
from engine.messages import Failed, Load, Receive, Reserve, Reserved, Run, Sampling, Token
from engine.scheduler import Scheduler


async def test_a_hung_step_fails_its_requests_and_the_engine_is_not_live(monkeypatch):
    monkeypatch.setattr(loop, "STUCK_AFTER_S", 1)
    unstick, events = threading.Event(), asyncio.Queue()
    engine = loop.Engine(Scheduler(4, 4, 1, 4), lambda _: [int(unstick.wait())])
    sequence_id = engine.open(events.put_nowait)
    engine.send(Reserve(sequence_id, [1], ""))
    assert isinstance(await events.get(), Reserved)
    assert engine.live
    engine.send(Run(sequence_id, Sampling(1), 0))
    assert await events.get() == Failed("one step has taken over 1 s")
    assert not engine.live
    unstick.set()
    engine.stop()


async def test_blocks_are_not_offered_to_a_writer_while_a_running_step_may_write_to_them():
    finish, events, stop = threading.Semaphore(0), asyncio.Queue(), 7
    engine = loop.Engine(Scheduler(2, 4, 2, 4), lambda _: lambda: finish.acquire() and [stop])
    first, second = engine.open(events.put_nowait), engine.open(events.put_nowait)
    engine.send(Receive(first, [1], ""))
    held = await events.get()
    engine.send(Load(first))
    engine.send(Run(first, Sampling(3, stop_token_ids=frozenset([stop])), 0, next_token=1))
    await asyncio.sleep(0.1)
    engine.send(Receive(second, [2], ""))
    finish.release()
    assert await events.get() == Token(stop)  # Its next step was launched already.
    await asyncio.sleep(0.1)
    assert events.empty()
    finish.release()
    assert await events.get() == held
    engine.stop()
