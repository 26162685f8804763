import asyncio
import threading

from engine import loop
from engine.messages import Failed, Reserve, Reserved, Run, Sampling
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
