"""A prefill server that is paused, and clients that do not read their raw logits."""

import asyncio
import contextlib
import hashlib
import signal
import sys

import grpc
import psutil
import pytest

from tests.e2e.servers import (
    SEEDED,
    Answer,
    all_ready,
    ask,
    assert_pools_empty,
    rest_of,
    stream,
    until,
)
from tests.models import save_model

VOCABULARY = 131_072
TOKEN_MIB = 4 * VOCABULARY / 2**20  # of raw logits
RAW_LOGITS = {"raw_logits": True}
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]
BLOCKABLE = (sys.executable, "-m", "tests.e2e.blockable")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), vocab_size=VOCABULARY)


@contextlib.contextmanager
def stopped(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def blocked(server):
    server.process.send_signal(signal.SIGUSR2)
    try:
        yield
    finally:
        server.switch("run")


def resident_mib(server):
    return psutil.Process(server.process.pid).memory_info().rss >> 20


async def read_logits(call):
    """Returns a digest of each token's logits, and the route."""
    digests = []
    while (message := await call.read()) is not grpc.aio.EOF:
        digests += [hashlib.sha1(it.logits).digest() for it in message.logprobs]
        route = message.route
    return digests, route


def assert_blames_no_node(prefill, node):
    assert (prefill.metric("failovers_total"), prefill.metric("retries_total")) == (0, 0)
    log = prefill.log.read_text().partition(f"decode node {node.address}: usable")[2]
    assert f"decode node {node.address}" not in log


async def test_a_node_holds_a_bounded_part_of_a_frozen_server_s_raw_logits(start, wide):
    node = start("decode", wide, "--kv-blocks=64", fault="slow")
    prefill = start("prefill", wide, "--kv-blocks=64", f"--decode={node.address}")
    all_ready(prefill)
    async with stream(prefill, [1], 300, sampling=RAW_LOGITS) as call:
        reading = asyncio.create_task(read_logits(call))
        await until(lambda: node.metric("generated_tokens_total"))
        with stopped(prefill):
            generated = node.metric("generated_tokens_total")
            await until(lambda: not node.metric("kv_blocks_used"))
            unread_mib = (node.metric("generated_tokens_total") - generated) * TOKEN_MIB
        digests, route = await reading
    assert unread_mib < 100
    assert (len(digests), route.evictions > 0, route.failovers) == (300, True, 0)
    assert_blames_no_node(prefill, node)
    async with stream(prefill, [1], 300, sampling=RAW_LOGITS, local_only=True) as call:
        assert digests == (await read_logits(call))[0]
    assert_pools_empty(prefill, node)


@pytest.mark.slow
@pytest.mark.parametrize("local", [False, True])
async def test_slow_clients_together_hold_a_bounded_part_of_their_raw_logits(start, wide, local):
    node = start("decode", wide, "--kv-blocks=512")
    flags = ("--kv-blocks=512", f"--decode={node.address}", "--slow-reader-timeout=600")
    prefill = start("prefill", wide, *flags)
    all_ready(prefill)
    fields = {"sampling": RAW_LOGITS, "local_only": local, "options": SMALL_WINDOW}
    async with stream(prefill, [1], 300, **fields) as call:
        expected, _ = await read_logits(call)
    before_mib = resident_mib(prefill)
    async with contextlib.AsyncExitStack() as calls:
        unread = [
            await calls.enter_async_context(stream(prefill, [1], 300, **fields)) for _ in range(24)
        ]
        await until(lambda: prefill.metric("requests_running") == len(unread))
        await until(lambda: not prefill.metric("kv_blocks_used") + node.metric("kv_blocks_used"))
        assert resident_mib(prefill) - before_mib < 500
        for call in unread[:2]:
            assert (await read_logits(call))[0] == expected
    assert_pools_empty(prefill, node)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pause", "transport", "pause_s"),
    [
        (stopped, "auto", 6),  # outlasts the status timeout and the lease timeout
        (blocked, "auto", 6),
        (blocked, "grpc", 12),  # and the timeout of a KV write
        (stopped, "auto", 55),  # and the node's keepalive
    ],
)
async def test_a_paused_prefill_server_blames_no_node(start, tiny, pause, transport, pause_s):
    node = start("decode", tiny, "--lease-timeout=2", fault="slow")
    flags = (f"--decode={node.address}", f"--transport={transport}", "--max-num-batched-tokens=256")
    prefill = start("prefill", tiny, *flags, within=BLOCKABLE)
    all_ready(prefill)
    expected = await ask(prefill, [1], 600, sampling=SEEDED, local_only=True)
    async with stream(prefill, [1], 600, sampling=SEEDED) as call:
        early = [await call.read() for _ in range(3)]
        prompts = [asyncio.create_task(ask(prefill, [token] * 4000)) for token in range(12)]
        await until(lambda: node.metric("requests_waiting"))
        with stopped(node):  # so that a status check is in flight when the pause begins
            await asyncio.sleep(0.4)
            (paused := contextlib.ExitStack()).enter_context(pause(prefill))
        with paused:
            await asyncio.sleep(pause_s)
        assert Answer(early + await rest_of(call)).tokens == expected.tokens
    assert [len(answer.tokens) for answer in await asyncio.gather(*prompts)] == [8] * 12
    assert_blames_no_node(prefill, node)
    assert node.metric("errors_total", reason="lease_lost")
    assert_pools_empty(prefill, node)
