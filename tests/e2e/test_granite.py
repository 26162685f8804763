"""A real mixture of experts, split."""

import pytest
from transformers import AutoTokenizer

from tests.e2e.servers import all_ready, ask
from tests.models import GRANITE_MOE, true_greedy

pytestmark = pytest.mark.weights


async def test_granite_moe_gives_transformers_greedy_answer(start):
    decode = start("decode", GRANITE_MOE, "--kv-blocks=64")
    all_ready(
        prefill := start("prefill", GRANITE_MOE, "--kv-blocks=64", f"--decode={decode.address}")
    )
    tokenizer = AutoTokenizer.from_pretrained(GRANITE_MOE)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = await ask(prefill, prompt, 40)
    assert answer.route.disaggregated and "scatter" in tokenizer.decode(answer.tokens)
    assert answer.tokens == true_greedy(GRANITE_MOE, prompt, 40)
