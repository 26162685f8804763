"""Servers that exit: drained, killed, or crashed by a request."""

import asyncio
import os
import signal

import psutil

from kvrelay import Client, error_details
from tests.e2e.faulty import POISON_SEED
from tests.e2e.servers import (
    SEEDED,
    Answer,
    all_ready,
    ask,
    assert_pools_empty,
    fails,
    free_port,
    rest_of,
    seen_usable,
    stream,
    until,
)


def decode_flag(nodes):
    return "--decode=" + ",".join(node.address for node in nodes)


async def test_a_draining_node_hands_streams_back_and_the_last_one_finishes_them(start, tiny):
    flags = ("--transport=grpc", f"--data-port={free_port()}")
    first, last = start("decode", tiny, fault="slow"), start("decode", tiny, *flags, fault="slow")
    prefill = start("prefill", tiny, decode_flag([first, last]), "--balancer=round-robin")
    await until(seen_usable(prefill, first, last))
    baseline = await ask(prefill, [1], 800, sampling=SEEDED, local_only=True)
    tasks = [asyncio.create_task(ask(prefill, [1], 800, sampling=SEEDED)) for _ in range(4)]
    await until(lambda: first.metric("requests_running") == last.metric("requests_running") == 2)
    first.process.terminate()
    assert await asyncio.to_thread(first.process.wait, 30) == 0
    assert not any(task.done() for task in tasks)

    for server in (last, prefill):
        assert not psutil.Process(server.process.pid).children()
        server.process.terminate()
        await until(lambda: not server.ready())  # noqa: B023
    await until(lambda: prefill.get("/ready")[1] == "draining\n")
    with fails("UNAVAILABLE", "DRAINING"):
        await ask(prefill, [1])
    answers = await asyncio.gather(*tasks)
    assert all(answer.tokens == baseline.tokens for answer in answers)
    routes = sorted((it.route.moves, it.route.failovers, it.route.transport) for it in answers)
    assert routes == [(0, 0, "grpc")] * 2 + [(1, 0, "grpc")] * 2
    assert [server.process.wait(30) for server in (prefill, last)] == [0, 0]


async def test_a_client_resumes_past_prefill_servers_that_drain_die_and_freeze(
    start, tiny, monkeypatch
):
    monkeypatch.setenv("UCX_POSIX_ERROR_HANDLING", "y")
    shared_memory = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None  # noqa: ASYNC240
    node = start("decode", tiny, fault="slow")
    prefills = [start("prefill", tiny, decode_flag([node]), "--grace-period=0.2") for _ in range(4)]
    all_ready(*prefills)
    faults, messages = [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP], []

    def read():
        with Client([prefill.address for prefill in prefills], resume_within=30) as client:
            for message in client.generate(
                prompt="Hi", sampling={"max_tokens": 300, "ignore_eos": True}
            ):
                messages.append(message)
                if message.HasField("seed") and faults:
                    prefills[3 - len(faults)].process.send_signal(faults.pop(0))

    async with stream(prefills[0], [1], 3000) as call:
        await call.read()
        await asyncio.to_thread(read)
        with fails("UNAVAILABLE", "DRAINING", "resume"):
            await rest_of(call)
    assert prefills[0].process.wait(30) == 0
    baseline = await ask(
        prefills[3], "Hi", 300, sampling={"temperature": 1, "seed": messages[0].seed}
    )
    assert (Answer(messages).tokens, Answer(messages).text) == (baseline.tokens, baseline.text)
    assert sum(message.HasField("seed") for message in messages) == 4
    prefills[2].kill()
    assert_pools_empty(node, prefills[3])
    for server in (prefills[3], node):
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert shared_memory is None or set(os.listdir("/dev/shm")) <= shared_memory


async def test_a_poison_request_kills_only_two_nodes_and_a_hung_node_s_fault_is_named(start, tiny):
    nodes = [start("decode", tiny, "--step-timeout=5", fault="switched") for _ in range(3)]
    prefill = start("prefill", tiny, decode_flag(nodes))
    await until(seen_usable(prefill, *nodes))
    bystanders = [asyncio.create_task(ask(prefill, [1], 300)) for _ in range(3)]
    await until(lambda: sum(node.metric("requests_running") for node in nodes) == 3)
    with fails("ABORTED", "FATAL_TO_NODES"):
        await ask(prefill, [1], sampling={"seed": POISON_SEED})
    assert len({tuple(answer.tokens) for answer in await asyncio.gather(*bystanders)}) == 1
    await until(lambda: [node.process.poll() for node in nodes].count(1) == 2)
    (survivor,) = (node for node in nodes if node.process.poll() is None)

    async with stream(prefill, [1], 3000) as call:
        await call.read(), await call.read()
        survivor.switch("hang")
        with fails("UNAVAILABLE", "NODE_FAILED", survivor.address, "--step-timeout") as failure:
            await rest_of(call)
    details = error_details(failure.value)
    assert (details["node"], details["stage"]) == (survivor.address, "decode")
    assert survivor.process.wait(30) == 1
    assert "in step" in survivor.log.read_text().partition("thread engine:")[2]
    assert_pools_empty(prefill)
