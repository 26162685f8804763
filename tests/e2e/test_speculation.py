"""Speculation through real servers. `test_features.py` runs every feature with each proposer."""

import asyncio
import json

import pytest

from kvrelay import Client
from tests.drafts import save_noisy_copy, save_with_mtp
from tests.e2e.servers import SEEDED, all_ready, ask, assert_pools_empty, wait_for
from tests.engine.steps import random_prompts
from tests.models import save_lora, save_prompt_tuning

FEW_TOKENS = SEEDED | {"logit_bias": {70: 9, 71: 9}}
FIXED = ("--fixed-speculation", "--num-speculative-tokens=3")


def counts(server):
    return [server.metric(f"speculative_{it}_tokens_total") for it in ("proposed", "accepted")]


@pytest.fixture(scope="module")
def flags(tiny, tmp_path_factory):
    lora = save_lora(tmp_path_factory.mktemp("lora"), tiny)
    tuning = save_prompt_tuning(tmp_path_factory.mktemp("tuning"), tiny)
    return f"--lora=lora={lora}", f"--lora=tuning={tuning}"


@pytest.fixture(scope="module")
def plain(start_shared, tiny, flags):
    all_ready(server := start_shared("prefill", tiny, "--local-only", *flags))
    return server


@pytest.fixture(scope="module")
def node(start_shared, tiny, flags):
    return start_shared("decode", tiny, f"--draft-model={tiny}", "--kv-blocks=24", *FIXED, *flags)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
async def test_draft_kv_is_pushed_only_to_a_node_with_the_same_draft(
    start, tiny, tmp_path, plain, node, transport
):
    (prompt,), sent = random_prompts(0, [70]), []
    expected = await ask(plain, prompt, 30)
    for draft in (tiny, save_noisy_copy(tmp_path / "draft", tiny)):
        more = f"--decode={node.address}", f"--transport={transport}", "--transfer-checksum"
        all_ready(node, prefill := start("prefill", tiny, f"--draft-model={draft}", *more))
        before = counts(node)
        answer = await ask(prefill, prompt, 30, cache_salt=draft + transport)
        assert (answer.tokens, answer.route.failovers) == (expected.tokens, 0)
        proposed, accepted = (now - then for now, then in zip(counts(node), before, strict=True))
        # Without pushed KV, the node's draft may take a few steps to catch up.
        assert proposed == accepted >= (21 if draft == tiny else 15)
        assert counts(prefill) == [0, 0]
        sent.append(answer.route.transferred_bytes)
    assert sent[0] == 2 * sent[1]


@pytest.mark.parametrize("split", ["always", "elastic"])
async def test_adapters_preemption_and_elastic_placement_change_no_token(
    start, tiny, plain, node, flags, split
):
    more = f"--decode={node.address}", f"--split={split}", "--kv-blocks=24", *FIXED, *flags
    all_ready(node, prefill := start("prefill", tiny, "--speculative=ngram", *more))
    cases = list(zip(random_prompts(1, [20] * 9), ["", "lora", "tuning"] * 3, strict=True))
    expected, answers = [
        await asyncio.gather(
            *(ask(server, it, 120, sampling=FEW_TOKENS, adapter=name) for it, name in cases)
        )
        for server in (plain, prefill)
    ]
    assert [it.tokens for it in answers] == [it.tokens for it in expected]
    assert any(it.route.evictions for it in answers) and counts(node)[1]
    assert_pools_empty(prefill, node)


def test_the_tokens_that_a_grammar_forces_are_drafts_that_are_never_wrong(start, tiny, plain):
    all_ready(server := start("prefill", tiny, "--local-only", "--speculative=ngram"))
    properties = {f"a_rather_long_name_{n}": {"type": "boolean"} for n in range(4)}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    sampling = {"json_schema": json.dumps(schema | {"additionalProperties": False})}
    sampling |= SEEDED | {"max_tokens": 200, "logprobs": 2}
    with Client(server.address) as client, Client(plain.address) as other:
        answer, expected = (it.complete(prompt="?", sampling=sampling) for it in (client, other))
    assert (
        answer.choices == expected.choices and json.loads(answer.text).keys() == properties.keys()
    )
    proposed, accepted = counts(server)
    assert proposed == accepted > answer.usage.completion_tokens / 2


@pytest.mark.tensor_parallel
@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("proposer", ["mtp", "model"])
async def test_unequal_ranks_speculate_and_give_the_single_rank_tokens(
    start, tmp_path, tiny, kind, proposer
):
    model, _ = save_with_mtp(tmp_path, kind, vocab_size=258)
    flags = ["--speculative=draft", "--kv-blocks=1024", *FIXED]
    flags += [f"--draft-model={tiny}"] * (proposer == "model")
    node = start("decode", model, "--tensor-parallel=2", *flags)
    wait_for(node.ready, timeout_s=180)
    prefill = start("prefill", model, f"--decode={node.address}", *flags)
    all_ready(prefill, plain := start("prefill", model, "--local-only"))
    for prompt in random_prompts(0, [1, 70]):
        answer, expected = [
            await ask(it, prompt, 30, sampling=FEW_TOKENS) for it in (prefill, plain)
        ]
        assert answer.tokens == expected.tokens
    assert counts(node)[0] > counts(node)[1] > 5
    assert_pools_empty(prefill, node)
