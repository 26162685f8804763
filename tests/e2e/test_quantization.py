"""Quantised weights and KV change nothing between a local answer and a split one."""

import pytest

from tests.e2e.servers import all_ready, ask, assert_pools_empty, fails, until
from tests.engine.steps import random_prompts
from tests.models import TINY, save_lora

(PROMPT,) = random_prompts(0, [64])


def logprobs(answer):
    return [it.logprob for message in answer.messages for it in message.logprobs]


@pytest.mark.parametrize(
    ("weights", "kv", "transport"), [("int4", "int8", "ucx"), ("fp8", "fp8", "grpc")]
)
async def test_a_split_answer_has_the_local_bits_and_sends_a_byte_a_value(
    start, tiny, tmp_path, weights, kv, transport
):
    flags = [f"--quantization={weights}", f"--kv-cache-dtype={kv}", f"--transport={transport}"]
    flags.append(f"--lora=a={save_lora(tmp_path / 'lora', tiny)}")
    decode = start("decode", tiny, *flags)
    prefill = start("prefill", tiny, f"--decode={decode.address}", "--transfer-checksum", *flags)
    all_ready(decode, prefill)
    for adapter in ("", "a"):
        fields = {"sampling": {"logprobs": 0}, "adapter": adapter}
        split = await ask(prefill, PROMPT, 20, **fields)
        local = await ask(prefill, PROMPT, 20, local_only=True, **fields)
        assert (split.route.disaggregated, split.route.transport) == (True, transport)
        assert (split.tokens, logprobs(split)) == (local.tokens, logprobs(local))
    vectors = 2 * len(PROMPT) * TINY["num_hidden_layers"] * 2 * TINY["num_key_value_heads"]
    assert decode.metric("transfer_bytes_total") == vectors * (TINY["head_dim"] + 2)
    assert_pools_empty(prefill, decode)


async def test_servers_whose_quantisation_differs_name_the_difference(start, tiny):
    decode = start("decode", tiny, "--kv-cache-dtype=fp8")
    prefill = start("prefill", tiny, f"--decode={decode.address}", "--quantization=int8")
    await until(lambda: "fingerprints differ" in prefill.get("/ready")[1])
    weights = "quantization (int8 on the prefill server, none on the decode node)"
    kv = "kv cache dtype (auto on the prefill server, fp8 on the decode node)"
    with fails("UNAVAILABLE", "NO_DECODE_NODE", weights, kv):
        await ask(prefill, [1])
