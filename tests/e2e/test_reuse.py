"""KV that the fleet holds is not computed again: it comes back from decode nodes."""

import asyncio
import os

import pytest

from tests.e2e.servers import SEEDED, all_ready, ask, assert_pools_empty, seen_usable, wait_for
from tests.engine.steps import random_prompts
from tests.models import save_family

BLOCK = 16
FLAGS = ("--kv-blocks=256",)


def start_prefill(start, model, nodes, *flags):
    listed = ",".join(node.address for node in nodes)
    all_ready(prefill := start("prefill", model, *FLAGS, f"--decode={listed}", *flags))
    wait_for(seen_usable(prefill, *nodes))
    return prefill


async def turn(server, prompt, *, new_tokens, count=40, **fields):
    """Checks that little more than `new_tokens` is computed, and that a cold run agrees."""
    before = server.metric("prompt_tokens_computed_total")
    answer = await ask(server, prompt, count, sampling=SEEDED, **fields)
    computed = server.metric("prompt_tokens_computed_total") - before
    assert computed <= len(prompt) - answer.usage.cached_tokens <= new_tokens + BLOCK
    cold = {"cache_salt": os.urandom(4).hex(), "local_only": True}
    assert answer.tokens == (await ask(server, prompt, count, sampling=SEEDED, **cold)).tokens
    return answer


@pytest.fixture(scope="module")
def nodes(start_shared, tiny):
    return [start_shared("decode", tiny, *FLAGS, fault="switched") for _ in range(2)]


@pytest.fixture(scope="module")
def fronts(start_shared, tiny, nodes):
    """One takes KV by UCX where it can, and the other by gRPC."""
    return [
        start_prefill(start_shared, tiny, nodes, flag)
        for flag in ("--transfer-checksum", "--transport=grpc")
    ]


@pytest.mark.parametrize("routing_key", ["", "chat 7"])
async def test_turns_across_two_prefill_servers_compute_only_what_is_new(
    fronts, nodes, routing_key
):
    prompt, *messages = random_prompts(len(routing_key), [200, 30, 5, 300, 1, 70])
    answer = await turn(fronts[0], prompt, new_tokens=len(prompt), routing_key=routing_key)
    home = answer.route.decode_node
    for number, message in enumerate(messages, 1):
        prompt, front = prompt + answer.tokens + message, fronts[number % 2]
        before = front.metric("kv_loaded_tokens_total", source="decode_node")
        answer = await turn(front, prompt, new_tokens=len(message), routing_key=routing_key)
        assert answer.route.decode_node == home
        assert [it.name for it in answer.stages][:4] == ["tokenize", "queue", "fetch", "allocate"]
        assert front.metric("kv_loaded_tokens_total", source="decode_node") >= before + 2 * BLOCK
    edited = [*prompt[:250], 7, *prompt[250:]]
    await turn(fronts[0], edited, new_tokens=len(edited) - 250, routing_key=routing_key)
    await turn(fronts[1], [*edited[:400], 9], new_tokens=1, routing_key=routing_key)
    assert_pools_empty(*fronts, *nodes)


async def test_a_prefill_server_that_has_just_started_finds_each_conversation(
    start, tiny, fronts, nodes
):
    prompts = random_prompts(20, [100] * 6)
    answers = await asyncio.gather(*(ask(fronts[0], it, 20) for it in prompts))
    assert len({it.route.decode_node for it in answers}) == 2
    restarted = start_prefill(start, tiny, nodes)
    for prompt, answer in zip(prompts, answers, strict=True):
        later = await turn(restarted, [*prompt, *answer.tokens, 3], new_tokens=1)
        assert later.route.decode_node == answer.route.decode_node


async def test_another_salt_and_a_local_request_take_nothing_from_a_node(fronts):
    (prompt,) = random_prompts(21, [100])
    await ask(fronts[0], prompt, cache_salt="ours")
    for fields in ({"cache_salt": "theirs"}, {"cache_salt": "ours", "local_only": True}):
        assert (await ask(fronts[1], prompt, **fields)).usage.cached_tokens == 0


async def test_under_elastic_the_node_that_holds_a_conversation_computes_its_next_turn(
    start, tiny, fronts, nodes
):
    (prompt,) = random_prompts(22, [300])
    first = await ask(fronts[0], prompt, 20)
    elastic = start_prefill(
        start, tiny, nodes, "--split=elastic", "--target-ttft=9", "--target-itl=2"
    )
    second = await turn(elastic, [*prompt, *first.tokens, 1, 2], new_tokens=2)
    assert second.route.decode_node == first.route.decode_node
    assert elastic.metric("placements_total", placement="node") == 1
    assert elastic.metric("kv_loaded_tokens_total") == 0


async def test_a_node_whose_engine_hangs_costs_only_the_reuse(fronts, nodes):
    (prompt,) = random_prompts(23, [100])
    first = await ask(fronts[0], prompt, 2)
    holder = next(node for node in nodes if node.address == first.route.decode_node)
    assert_pools_empty(holder)  # or the wait below could see the first request
    holder.switch("hang")
    hanging = asyncio.create_task(ask(fronts[0], prompt, 9))
    await asyncio.to_thread(wait_for, lambda: holder.metric("requests_running"))
    second = await ask(fronts[1], prompt, 1)
    assert (second.tokens, second.usage.cached_tokens) == (first.tokens[:1], 0)
    holder.switch("")
    await hanging
    assert_pools_empty(*fronts, *nodes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3", "qwen3_next"])
async def test_every_kind_of_cache_comes_back_from_a_node_and_from_a_store(start, tmp_path, kind):
    model, store = save_family(tmp_path / kind, kind), f"--kv-store=file:{tmp_path}"
    node = start("decode", model, *FLAGS, store)
    first, second = (start_prefill(start, model, [node], "--transfer-checksum") for _ in "ab")
    (prompt,) = random_prompts(0, [150])
    prompt += [*(await ask(first, prompt, 40)).tokens, 5]
    prompt += [*(await turn(second, prompt, new_tokens=1)).tokens, 6]
    assert_pools_empty(first, second, node)
    all_ready(alone := start("prefill", model, *FLAGS, store, "--local-only"))
    await turn(alone, prompt, new_tokens=1)


@pytest.mark.tensor_parallel
@pytest.mark.parametrize(
    ("prefill_ranks", "decode_ranks", "transport"), [(3, 1, "auto"), (2, 3, "grpc")]
)
async def test_ranks_take_their_own_heads_from_a_node_and_from_its_store(
    start, tmp_path, prefill_ranks, decode_ranks, transport
):
    model = save_family(tmp_path / "model", "qwen3_5_text")
    node = start(
        "decode",
        model,
        *FLAGS,
        f"--tensor-parallel={decode_ranks}",
        f"--kv-store=file:{tmp_path}/node",
    )
    wait_for(node.ready, timeout_s=180)
    flags = [
        f"--tensor-parallel={prefill_ranks}",
        f"--transport={transport}",
        "--transfer-checksum",
    ]
    prefill = start_prefill(start, model, [node], *flags)
    (prompt,) = random_prompts(0, [150])
    for flushed in ([], [prefill], [prefill]):
        for server in flushed:
            server.admin("FlushCache")
        if len(prompt) > 200:  # Only the node's store has it now.
            for other in random_prompts(1, [2000] * 6):
                await ask(prefill, other, 2)
        answer = await ask(prefill, prompt, 40)
        assert answer.usage.cached_tokens == (len(prompt) - 2) // BLOCK * BLOCK * bool(flushed)
        assert answer.tokens == (await ask(prefill, prompt, 40, cache_salt=str(len(prompt)))).tokens
        prompt += [*answer.tokens, 5]
    assert node.metric("kv_loaded_tokens_total", source="file")
    assert_pools_empty(prefill, node)
