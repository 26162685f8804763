"""`EngineClient`, over a real engine thread whose steps are planted."""

import asyncio
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest

from common.errors import RequestFailure
from engine.client import CallRejected, EngineClient
from engine.config import SchedulerConfig
from engine.engine import Engine
from engine.messages import (
    BlockTable,
    Destination,
    Failed,
    JobInput,
    Load,
    Receive,
    Reserve,
    Reserved,
    Run,
    Token,
)
from engine.sampling.params import SamplingError, SamplingParams
from engine.watchdog import StepWatchdog
from serving.engine_process.wire import CODEC


def compile_grammar(grammar):
    def update(requests):
        for request in requests:
            request.matcher.length, request.matcher.mask = request.length, grammar.encode()
        (done := Future()).set_result(None)
        return done

    compiled = Future()
    if grammar == "bad":
        compiled.set_exception(SamplingError("it is bad"))
    else:
        compiled.set_result(lambda: SimpleNamespace(update=update, close=lambda: None))
    return compiled


def copied(message):
    """As if it had crossed to another process, which a lock, a socket or a closure cannot."""
    return CODEC.unpack(CODEC.pack(message))


def started(launch, num_blocks=4, step_timeout_s=60):
    config = SchedulerConfig(num_blocks=num_blocks, block_size=4, max_num_seqs=2, token_budget=4)

    watchdog = StepWatchdog()

    def start_engine(emit):
        submit = Engine(
            config,
            SimpleNamespace(launch=lambda chunks: partial(launch, chunks), parse_adapter=None),
            compile_grammar=compile_grammar,
            emit=lambda output: emit(copied(output)),
            watchdog=watchdog,
        ).start()
        return lambda command: submit(copied(command))

    return EngineClient(
        config,
        start_engine,
        watchdog=watchdog,
        step_timeout_s=step_timeout_s,
        report_crash=lambda _: None,
    )


async def reserved(engine, prompt):
    job_id = engine.open_job((events := asyncio.Queue()).put_nowait)
    engine.send(Reserve(job_id, JobInput(prompt)))
    assert isinstance(await events.get(), Reserved)
    return job_id, events


async def test_a_job_names_its_grammar_and_its_push_by_id():
    chunks = []
    engine = started(lambda plan: chunks.extend(plan) or [9])
    grammar_id = await engine.compile_grammar("good")
    job_id, events = await reserved(engine, [1, 2, 3, 4])
    destination = Destination(push_id=5, tables=[BlockTable(0, cached_blocks=0, blocks=[8])])
    engine.send(Run(job_id, SamplingParams(2), destination=destination, grammar_id=grammar_id))
    assert await events.get() == Token(9)
    (request,) = chunks[0].sample_requests
    assert (request.matcher.mask, chunks[0].push_chunk.push_id) == (b"good", 5)
    assert (engine.steps, engine.stats.blocks_used, engine.stats.tokens_generated) == (1, 1, 1)
    engine.release(job_id)
    number, keys = await engine.list_cache()
    assert (number, len(keys), engine.stats.blocks_used) == (engine.cache_events.count, 1, 0)
    assert await engine.flush_cache() == 1


async def test_a_grammar_compiles_or_is_refused_while_a_step_runs():
    running, finish = threading.Event(), threading.Event()
    engine = started(lambda _: running.set() or [int(finish.wait())])
    job_id, events = await reserved(engine, [1])
    engine.send(Run(job_id, SamplingParams(1)))
    await asyncio.to_thread(running.wait)
    await engine.compile_grammar("good")
    with pytest.raises(CallRejected, match="it is bad"):
        await engine.compile_grammar("bad")
    finish.set()
    assert await events.get() == Token(1)


async def test_calls_fail_when_the_engine_has_died():
    finish = threading.Event()
    engine = started(lambda _: finish.wait() / 0)
    job_id, _ = await reserved(engine, [1])
    engine.send(Run(job_id, SamplingParams(1)))
    finish.set()
    with pytest.raises(RequestFailure, match="ZeroDivisionError"):
        while True:
            await engine.flush_cache()
    with pytest.raises(RequestFailure, match="ZeroDivisionError"):
        await engine.set_paused(True)


async def test_a_hung_step_fails_its_requests_and_the_engine_is_not_live():
    unstick, events = threading.Event(), asyncio.Queue()
    engine = started(lambda _: [int(unstick.wait())], step_timeout_s=1)
    job_id = engine.open_job(events.put_nowait)
    engine.send(Reserve(job_id, JobInput([1])))
    assert isinstance(await events.get(), Reserved)
    assert engine.live
    engine.send(Run(job_id, SamplingParams(1)))
    assert await events.get() == Failed("one step has taken over 1 s (--step-timeout)")
    assert not engine.live
    unstick.set()


async def test_blocks_are_not_offered_to_a_writer_while_a_running_step_may_write_to_them():
    finish, events, stop = threading.Semaphore(0), asyncio.Queue(), 7
    engine = started(lambda _: lambda: finish.acquire() and [stop], num_blocks=2)
    first, second = engine.open_job(events.put_nowait), engine.open_job(events.put_nowait)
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
