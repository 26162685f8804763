"""Failover between two decode nodes that are alive but faulty, and clients that read slowly."""

import asyncio

import pytest

from kvrelay import error_details
from tests.e2e.servers import (
    SEEDED,
    Answer,
    ask,
    assert_pools_empty,
    fails,
    rest_of,
    seen_usable,
    stream,
    until,
    wait_for,
)
from tests.engine.steps import random_prompts

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 256)]


@pytest.fixture(scope="module")
def servers(start_shared, tiny):
    nodes = [start_shared("decode", tiny, fault="switched") for _ in range(2)]
    flags = [f"--decode={nodes[0].address},{nodes[1].address}", "--balancer=round-robin"]
    flags += ["--transfer-checksum", "--slow-reader-timeout=8", "--max-num-batched-tokens=64"]
    return start_shared("prefill", tiny, *flags, "--max-attempts=3", fault="switched"), *nodes


@pytest.fixture
def prefill(servers):
    wait_for(seen_usable(*servers))
    yield servers[0]
    for server in servers:
        server.switch("")
    assert_pools_empty(*servers)


async def test_a_stalled_node_loses_its_stream_and_is_probed_back_in(prefill, servers):
    baseline = await ask(prefill, [1], 200, sampling=SEEDED, local_only=True)
    async with stream(prefill, [1], 200, sampling=SEEDED) as call:
        before = [await call.read() for _ in range(3)]
        (stalled,) = (node for node in servers[1:] if node.metric("requests_running"))
        stalled.switch("hang")
        answer = Answer(before + await rest_of(call))
    assert (answer.tokens, answer.route.failovers) == (baseline.tokens, 1)
    assert stalled.get("/ready") == (503, "the engine makes no progress\n")
    stalled.switch("")
    await until(seen_usable(prefill, stalled))
    assert stalled.address in [(await ask(prefill, [1])).route.decode_node for _ in range(2)]


async def test_a_stream_with_nowhere_else_to_go_waits_out_a_stall(prefill, servers):
    async with stream(prefill, [1], 100) as call:
        before = [await call.read() for _ in range(3)]
        for node in servers[1:]:
            node.switch("hang")
        busy = asyncio.create_task(ask(prefill, [2]))  # stalls the other node too
        await until(lambda: not prefill.ready())
        late = asyncio.create_task(ask(prefill, [3]))
        await until(lambda: prefill.metric("requests_waiting"))
        assert prefill.get("/health/deep")[0] == 503
        for node in servers[1:]:
            node.switch("")
        assert len(Answer(before + await rest_of(call)).tokens) == 100
    await asyncio.gather(busy, late)


async def test_a_node_that_is_slow_to_give_a_lease_delays_no_other_request(prefill, servers):
    _, slow, quick = servers
    while (await ask(prefill, [1])).route.decode_node != slow.address:
        pass
    await ask(prefill, [1])
    async with stream(prefill, [1], 3000) as call:  # gives the node a step to hang in
        await call.read(), await call.read()
        slow.switch("hang")
        await ask(prefill, [1], 2)
        waiting = asyncio.create_task(ask(prefill, [2] * 200))
        await until(lambda: slow.metric("requests_waiting"))
        for prompt in random_prompts(0, [300] * 2):
            assert (await ask(prefill, prompt, 2)).route.decode_node == quick.address
        assert not waiting.done()
        slow.switch("")
        await waiting


async def test_corrupt_kv_is_sent_again_until_the_attempts_run_out(prefill, servers):
    first, second = random_prompts(1, [100, 100])
    prefill.switch("corrupt once")
    answer = await ask(prefill, first, 20)
    assert answer.route.failovers == 1
    assert answer.tokens == (await ask(prefill, first, 20, local_only=True)).tokens
    prefill.switch("corrupt")
    with fails("UNAVAILABLE", "TRANSFER_FAILED", "checksum") as failure:
        await ask(prefill, second, 20)
    details = error_details(failure.value)
    assert (details["stage"], details["failovers"]) == ("load", "3")
    assert details["node"] in (servers[1].address, servers[2].address)


async def test_a_slow_reader_s_request_is_paused_then_resumed_or_dropped(prefill, servers):
    def blocks_used():
        return sum(server.metric("kv_blocks_used") for server in servers)

    baseline = await ask(prefill, [1], 3000, local_only=True)
    async with (
        stream(prefill, [1], 3000, options=SMALL_WINDOW) as lagging,
        stream(prefill, [1], 3000, options=SMALL_WINDOW) as stopped,
    ):
        before = [await lagging.read()]
        await stopped.read()
        assert (await ask(prefill, [1], 50)).tokens == baseline.tokens[:50]
        await until(lambda: not blocks_used())
        assert prefill.metric("requests_running") == 2
        while len(Answer(before).tokens) < 900:
            before.append(await lagging.read())
        assert Answer(before).tokens == baseline.tokens[: len(Answer(before).tokens)]
        lagging.cancel()
        await until(lambda: not prefill.metric("requests_running"))
        with fails("RESOURCE_EXHAUSTED", "READER_TOO_SLOW", "--slow-reader-timeout"):
            await rest_of(stopped)
