"""A real model on the transformers backend."""

import asyncio

import pytest
from transformers import AutoTokenizer

from tests.e2e.servers import all_ready, ask, ask_across, seen_usable, wait_for
from tests.models import true_greedy

pytestmark = pytest.mark.weights
GPT2 = "openai-community/gpt2"
TEXTS = ["Hello", "The lighthouse keeper climbed the stairs every evening, and " * 4]


async def test_gpt2_gives_transformers_tokens_split_cached_and_across_a_failover(start):
    flags = [GPT2, "--kv-blocks=128", "--max-num-batched-tokens=24"]
    nodes = [start("decode", *flags) for _ in range(2)]
    prefill = start("prefill", *flags, f"--decode={nodes[0].address},{nodes[1].address}")
    all_ready(prefill, *nodes)
    wait_for(seen_usable(prefill, *nodes))
    prompts = AutoTokenizer.from_pretrained(GPT2)(TEXTS).input_ids
    for _ in ("cold", "cached"):
        answers = await asyncio.gather(*(ask(prefill, text, 12) for text in TEXTS))
        assert [it.tokens for it in answers] == [true_greedy(GPT2, it, 12) for it in prompts]
        assert all(it.route.disaggregated for it in answers)
    assert answers[1].usage.cached_tokens == 32

    def kill():
        next(node for node in nodes if node.metric("requests_running")).kill()

    wait_for(lambda: not any(node.metric("requests_running") for node in nodes))
    answer = await ask_across(kill, prefill, TEXTS[1], 60)
    assert answer.tokens == true_greedy(GPT2, prompts[1], 60)
