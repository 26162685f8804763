"""Requests that wait for a full decode node. `tests/simulation/test_fairness.py` has more cases."""

import asyncio
import contextlib
import itertools

import pytest

from tests.e2e.servers import ask, assert_pools_empty, seen_usable, stream, until
from tests.release.export import as_release, export_release

pytestmark = pytest.mark.slow

CLIENTS = 16  # Each holds 8 to 12 blocks, so together they keep a node of 128 full.
# With the reference kernels on both sides, the release's C kernels need not be built.
FLAGS = ("--kernels=reference", "--kv-blocks=128")


@contextlib.asynccontextmanager
async def short_requests(prefill):
    """Keeps `CLIENTS` requests in flight. Yields the list of their answers."""
    answers, numbers, stopping = [], itertools.count(), False

    async def client():
        while not stopping:
            number = next(numbers)
            answers.append(await ask(prefill, [1] * 120, 10 + number % 53, cache_salt=str(number)))

    async with asyncio.TaskGroup() as group:
        for _ in range(CLIENTS):
            group.create_task(client())
        await until(lambda: len(answers) >= CLIENTS)
        yield answers
        stopping = True


@pytest.mark.parametrize("released", ["neither", "large", "short"])
async def test_a_large_request_is_not_starved_by_another_server_s_short_ones(
    start, tiny, tmp_path_factory, released
):
    release = as_release(export_release(tmp_path_factory.mktemp("release")))
    node = start("decode", tiny, *FLAGS, fault="slow")
    flags = ("--kernels=reference", f"--decode={node.address}", "--max-wait=40")
    short, large = (
        start("prefill", tiny, *flags, **(release if name == released else {}))
        for name in ("short", "large")
    )
    await until(lambda: short.ready() and large.ready())
    async with short_requests(short) as answers:
        for priority in (0, -10):
            answer = await ask(large, [2] * 1400, priority=priority, cache_salt=str(priority))
            assert (answer.route.disaggregated, answer.route.failovers) == (True, 0)
    assert not any(answer.route.failovers for answer in answers)
    assert_pools_empty(short, large, node)


async def test_requests_wait_for_a_node_of_the_release_by_polling(start, tiny, tmp_path_factory):
    release = as_release(export_release(tmp_path_factory.mktemp("release")))
    node = start("decode", tiny, *FLAGS, **release)
    prefill = start("prefill", tiny, "--kernels=reference", f"--decode={node.address}")
    await until(prefill.ready)
    answers = await asyncio.gather(*(ask(prefill, [token] * 1400, 50) for token in range(4)))
    assert [(len(it.tokens), it.route.failovers) for it in answers] == [(50, 0)] * 4
    assert node.metric("errors_total") > 0
    assert_pools_empty(prefill, node)


async def test_a_request_that_waits_for_the_large_node_leaves_the_small_one_to_others(start, tiny):
    large = start("decode", tiny, "--kv-blocks=256", "--max-num-seqs=1", fault="switched")
    small = start("decode", tiny, "--kv-blocks=16")
    prefill = start("prefill", tiny, f"--decode={large.address},{small.address}", "--max-wait=20")
    await until(seen_usable(prefill, large, small))
    async with stream(prefill, [1], 4000) as occupant:
        await occupant.read(), await occupant.read()
        waiting = asyncio.create_task(ask(prefill, [2] * 1400))
        await until(lambda: prefill.metric("requests_waiting"))
        for _ in range(20):
            assert (await ask(prefill, [3] * 20)).route.decode_node == small.address
        assert not waiting.done()
    assert (await waiting).route.decode_node == large.address
    assert_pools_empty(prefill, large, small)
