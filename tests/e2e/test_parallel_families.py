"""The families whose layers TP ranks divide in ways of their own, on servers of unequal TP size."""

import asyncio
import os

import pytest

from tests.e2e.servers import all_ready, ask, assert_pools_empty, wait_for
from tests.engine.steps import random_prompts
from tests.models import save_family, true_logits

pytestmark = pytest.mark.tensor_parallel


@pytest.mark.parametrize(
    ("kind", "prefill_flags", "decode_flags"),
    [
        ("gemma3_text", "--tensor-parallel=2", ""),
        ("gpt_oss", "--tensor-parallel=2", "--tensor-parallel=2 --expert-parallel"),
        ("deepseek_v3", "--tensor-parallel=2 --expert-parallel", "--tensor-parallel=3"),
        ("minimax_m2", "", "--tensor-parallel=3"),
        ("qwen3_next", "--tensor-parallel=2 --expert-parallel", "--tensor-parallel=3"),
        ("qwen3_5_text", "--tensor-parallel=3", ""),
        ("phi3", "", "--tensor-parallel=2"),
    ],
)
async def test_they_give_the_single_rank_tokens_cold_and_on_a_second_turn(
    start, tmp_path, kind, prefill_flags, decode_flags
):
    model, shared = save_family(tmp_path, kind), ["--kv-blocks=128", "--max-num-batched-tokens=32"]
    (nodes := tmp_path / "nodes").write_text("")
    prefill_flags += f" --decode=file:{nodes} --transfer-checksum"
    prefill = start("prefill", model, *shared, *prefill_flags.split())
    decode = start("decode", model, *shared, *decode_flags.split())
    wait_for(decode.ready, timeout_s=180)
    nodes.write_text(decode.address)
    all_ready(prefill)
    prompts, salt = random_prompts(0, [1, 33, 150]), os.urandom(4).hex()
    for _ in ("cold", "second turn"):
        answers = await asyncio.gather(*(ask(prefill, it, 6, cache_salt=salt) for it in prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = true_logits(model, prompt + answer.tokens)[len(prompt) - 1 : -1]
            assert answer.tokens == logits.argmax(1).tolist()
            assert (answer.route.decode_node, answer.route.failovers) == (decode.address, 0)
            prompt += [*answer.tokens, 7]
    assert answer.usage.cached_tokens == 144
    assert_pools_empty(prefill, decode)
