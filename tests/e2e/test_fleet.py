"""Load balancing over several decode nodes, and the loss of nodes."""

import asyncio
import contextlib
import signal
import sys
from collections import Counter

import pytest

from kvrelay.v1 import inference_pb2 as pb
from tests.e2e.faulty import POISON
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
from tests.engine.steps import random_prompts


async def test_balancing_and_the_loss_of_one_node_then_both(start, tiny):
    data_port = f"--data-port={free_port()}"
    busy, idle = start("decode", tiny, data_port, fault="slow"), start("decode", tiny, fault="slow")
    targets = f"--decode={busy.address},{idle.address}"
    round_robin = start("prefill", tiny, targets, "--balancer=round-robin")
    weighted = start("prefill", tiny, targets, "--fallback")
    await until(seen_usable(round_robin, busy, idle))
    await until(seen_usable(weighted, busy, idle))
    prompts = random_prompts(0, [5] * 20)

    async def nodes(server):
        return [(await ask(server, prompt, 2)).route.decode_node for prompt in prompts]

    assert await nodes(round_robin) == [busy.address, idle.address] * 10

    async with contextlib.AsyncExitStack() as on_busy:
        for _ in range(6):
            await (await on_busy.enter_async_context(stream(round_robin, [1], 3000))).read()
            await ask(round_robin, [1], 2)
        await until(lambda: busy.metric("requests_running") == 6)
        for _ in range(2):  # 40 steps of a slow node outlast the load-refresh interval
            await nodes(weighted)
        assert Counter(await nodes(weighted))[idle.address] >= 15

    await until(lambda: busy.metric("requests_running") == 0)
    await ask(weighted, [1], 50)  # outlasts the load-refresh interval
    for reason, prompt, key in (
        (pb.ROUTE_REASON_PREFIX, [7] * 40, ""),
        (pb.ROUTE_REASON_ROUTING_KEY, [7], "chat"),
    ):
        first, *rest = [await ask(weighted, prompt, 2, routing_key=key) for _ in range(4)]
        routes = {(answer.route.decode_node, answer.route.reason) for answer in rest}
        assert routes == {(first.route.decode_node, reason)}

    baseline = await ask(round_robin, [1, 2], 150, sampling=SEEDED, local_only=True)
    async with stream(round_robin, [1, 2], 150, sampling=SEEDED) as call:
        before = [await call.read() for _ in range(5)]
        busy.kill()
        answer = Answer(before + await rest_of(call))
    assert answer.tokens == baseline.tokens
    assert (answer.route.failovers, answer.route.decode_node) == (1, idle.address)
    assert set(await nodes(round_robin)) == set(await nodes(weighted)) == {idle.address}

    idle.kill()
    with fails("UNAVAILABLE", "NO_DECODE_NODE", busy.address, idle.address):
        await ask(round_robin, [1])
    assert (round_robin.ready(), round_robin.get("/live")[0], weighted.ready()) == (
        False,
        200,
        True,
    )
    local = await ask(weighted, [1, 2], 150, sampling=SEEDED)
    assert (local.tokens, local.route.reason) == (baseline.tokens, pb.ROUTE_REASON_FALLBACK)

    port = f"--port={busy.address.rpartition(':')[2]}"
    restarted = start("decode", tiny, data_port, port, "--kv-blocks=10")
    all_ready(restarted)
    assert (await ask(round_robin, [1, 2], 150, sampling=SEEDED)).tokens == baseline.tokens
    for server in (round_robin, weighted):  # The default max_tokens fits the live nodes' pools.
        await until(seen_usable(server, restarted))
        answer = await ask(server, [1] * 150, None)
        assert (len(answer.tokens), answer.route.disaggregated) == (10, True)
    assert_pools_empty(round_robin, weighted, restarted)


async def test_a_frozen_node_loses_its_stream_and_a_killed_prefill_server_its_leases(start, tiny):
    decode = start("decode", tiny, fault="slow")
    prefill = start("prefill", tiny, f"--decode={decode.address}", "--fallback")
    await until(seen_usable(prefill, decode))
    baseline = await ask(prefill, [3], 100, local_only=True)
    async with stream(prefill, [3], 100) as call:
        before = [await call.read() for _ in range(3)]
        decode.process.send_signal(signal.SIGSTOP)
        answer = Answer(before + await rest_of(call))
    assert (answer.tokens, answer.route.failovers) == (baseline.tokens, 1)
    await until(lambda: "did not answer" in prefill.log.read_text().rpartition(": usable")[2])
    decode.process.send_signal(signal.SIGCONT)
    await until(seen_usable(prefill, decode))
    assert_pools_empty(prefill, decode)

    prompts = random_prompts(1, [3000] * 8)
    tasks = [asyncio.create_task(ask(prefill, prompt, 1000)) for prompt in prompts]
    await until(lambda: decode.metric("requests_waiting") and decode.metric("requests_running"))
    prefill.kill()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert_pools_empty(decode)


@pytest.mark.skipif(sys.platform != "linux", reason="UCX runs on Linux")
async def test_a_failed_transfer_is_fenced_and_retried_and_auto_splits_only_when_it_pays(
    start, tiny
):
    decode = start("decode", tiny)
    flags = (f"--decode={decode.address}", "--split=auto", "--split-min-tokens=32")
    prefill = start("prefill", tiny, *flags, fault="drop_link")
    all_ready(prefill)
    long, cached, short = [await ask(prefill, [4] * length) for length in (100, 100, 20)]
    assert (long.tokens, long.route.failovers) == (cached.tokens, 1)
    await until(lambda: "fencing data connection" in decode.log.read_text())
    assert [answer.route.reason for answer in (long, cached, short)] == [
        pb.ROUTE_REASON_BALANCED,
        pb.ROUTE_REASON_CACHED_PROMPT,
        pb.ROUTE_REASON_SHORT_PROMPT,
    ]

    baseline = await ask(prefill, [5], 3000, sampling=SEEDED)
    async with stream(prefill, [5], 3000, sampling=SEEDED) as call:
        before = [await call.read()]
        await ask(prefill, [6] * 2000)
        moved = Answer(before + await rest_of(call))
    assert (baseline.route.disaggregated, moved.route.disaggregated) == (False, True)
    assert moved.tokens == baseline.tokens
    assert_pools_empty(prefill, decode)


async def test_a_mismatched_node_is_named_and_a_dead_engine_fails_with_its_cause(start, tiny):
    decode = start("decode", tiny, "--block-size=32", "--dtype=float16")
    prefill = start("prefill", tiny, f"--decode={decode.address}", fault="crash")
    await until(lambda: "fingerprints differ" in prefill.get("/ready")[1])
    with fails("UNAVAILABLE", "NO_DECODE_NODE", "block size (16 on", "dtype (float32 on"):
        await ask(prefill, [1])
    assert decode.metric("transfer_bytes_total") == 0
    with fails("INTERNAL", "INTERNAL", "a planted fault"):
        await ask(prefill, POISON, local_only=True)
    assert prefill.process.wait(30) == 1
    report = prefill.log.read_text().partition("crash report: the engine has died")[2]
    assert '"prompt_tokens": "3"' in report
    assert "thread MainThread" in report
