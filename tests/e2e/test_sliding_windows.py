"""A model with several cache groups, on real servers."""

import pytest

from tests.e2e.servers import (
    SEEDED,
    all_ready,
    ask,
    assert_pools_empty,
    seen_usable,
    stream,
    wait_for,
)
from tests.engine.steps import random_prompts
from tests.models import save_family, true_greedy

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sliding_windows")]
WINDOW, POOL_BLOCKS = 64, 40
LAYER_BLOCK_BYTES = 2 * 2 * 16 * 22 * 4  # two heads' keys and values, in float32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two sliding layers, and one of full attention."""
    return save_family(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", sliding_window=WINDOW)


@pytest.fixture(scope="module")
def servers(start_shared, model):
    flags = [f"--kv-blocks={POOL_BLOCKS}", "--max-num-batched-tokens=64"]
    nodes = [start_shared("decode", model, *flags, fault="switched") for _ in range(2)]
    flags += [f"--decode={nodes[0].address},{nodes[1].address}", "--transfer-checksum"]
    all_ready(prefill := start_shared("prefill", model, *flags))
    wait_for(seen_usable(prefill, *nodes))
    return prefill, *nodes


async def test_a_prompt_of_eight_windows_sends_one_for_each_sliding_layer(servers, model):
    (prompt,), prefill = random_prompts(0, [8 * WINDOW]), servers[0]
    before = prefill.metric("transfer_bytes_total")
    assert (await ask(prefill, prompt, 6)).tokens == true_greedy(model, prompt, 6)
    sent = prefill.metric("transfer_bytes_total") - before
    assert sent == (8 + 1 + 1) * WINDOW // 16 * LAYER_BLOCK_BYTES


async def test_a_request_may_be_longer_than_the_pool_would_allow_without_windows(servers, model):
    (prompt,) = random_prompts(1, [2 * POOL_BLOCKS * 16])
    assert (await ask(servers[0], prompt, 6)).tokens == true_greedy(model, prompt, 6)
    assert_pools_empty(*servers)


async def test_choices_that_have_left_the_prompts_window_behind_survive_a_failover(servers):
    (prompt,), (prefill, *nodes) = random_prompts(2, [150]), servers

    async def outputs(*, local_only):
        tokens, sampling = {0: [], 1: []}, SEEDED | {"n": 2}
        async with stream(prefill, prompt, 220, sampling=sampling, local_only=local_only) as call:
            async for message in call:
                was_short = len(tokens[0]) < 90
                tokens[message.index] += message.token_ids
                if was_short and len(tokens[0]) >= 90 and not local_only:
                    next(it for it in nodes if it.metric("requests_running")).switch("hang")
        return tokens, message.route.failovers

    baseline, _ = await outputs(local_only=True)
    for node in nodes:
        node.switch("slow")
    assert await outputs(local_only=False) == (baseline, 1)
    for node in nodes:
        node.switch("")
    assert_pools_empty(*servers)
