"""Preemption and queueing, with KV pools that hold about two requests."""

import asyncio

import pytest

from tests.e2e.servers import all_ready, ask, assert_pools_empty, fails, stream
from tests.engine.steps import random_prompts


@pytest.fixture(scope="module")
def servers(start_shared, tiny):
    decode = start_shared("decode", tiny, "--kv-blocks=12")
    prefill = start_shared("prefill", tiny, "--kv-blocks=14", f"--decode={decode.address}")
    all_ready(prefill, decode)
    return prefill, decode


@pytest.mark.parametrize("local", [False, True])
async def test_twenty_requests_give_their_solo_output_despite_preemption(servers, local):
    def request(seed, prompt):
        sampling = {"temperature": 1, "seed": seed}
        return ask(servers[0], prompt, 100, sampling=sampling, local_only=local)

    prompts = list(enumerate(random_prompts(0, range(30, 70, 2))))
    batch = await asyncio.gather(*(request(*item) for item in prompts))
    for item, answer in zip(prompts, batch, strict=True):
        assert answer.tokens == (await request(*item)).tokens
        assert (answer.route.disaggregated, answer.route.failovers) == (not local, 0)
    assert any(answer.route.evictions for answer in batch)
    assert servers[1].metric("prompt_tokens_computed_total") == 0
    assert_pools_empty(*servers)


async def test_a_request_may_fill_a_pool_and_a_larger_one_is_refused(servers):
    prefill, prompt = servers[0], [5] * 100
    assert len((await ask(prefill, prompt, None)).tokens) == 12 * 16 - 100
    assert len((await ask(prefill, prompt, None, local_only=True)).tokens) == 14 * 16 - 100
    with fails("INVALID_ARGUMENT", "TOO_LONG", "decode node", "192"):
        await ask(prefill, prompt, 93)
    with fails("INVALID_ARGUMENT", "TOO_LONG", "KV pool", "224"):
        await ask(prefill, prompt, 125, local_only=True)


async def test_a_queued_request_fails_after_max_wait(start, tiny):
    decode = start("decode", tiny, "--max-num-seqs=1", fault="slow")
    prefill = start("prefill", tiny, f"--decode={decode.address}", "--max-wait=1")
    all_ready(prefill)
    async with stream(prefill, [1], 3000) as call:
        await call.read()
        with fails("RESOURCE_EXHAUSTED", "WAITED_TOO_LONG", "--max-wait"):
            await ask(prefill, [2])
    assert (await ask(prefill, [2])).route.disaggregated
    assert_pools_empty(prefill, decode)
