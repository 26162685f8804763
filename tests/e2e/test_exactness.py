"""The real model in float32, against transformers."""

import pytest
from transformers import AutoTokenizer

from tests.e2e.servers import all_ready, ask, assert_pools_empty
from tests.kv_transfer.pairs import TRANSPORTS
from tests.models import SMOL_135M, true_greedy

FLAGS = (SMOL_135M, "--dtype=float32", "--kv-blocks=128")
BLOCK_BYTES = 30 * 3 * 2 * 16 * 64 * 4
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote in his log "
    "which ships had passed, where they were bound, and how the weather had turned since noon."
)
BLOCK_EDGE_LENGTHS = [1, 15, 16, 17, 31, 32, 33]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL_135M)


@pytest.fixture(scope="module")
def servers(start_shared):
    decode = start_shared("decode", *FLAGS)
    shared = (*FLAGS, f"--decode={decode.address}")
    servers = {
        "decode": decode,
        "ucx": start_shared("prefill", *shared),
        "grpc": start_shared("prefill", *shared, "--transport=grpc", "--max-num-batched-tokens=20"),
    }
    all_ready(*servers.values())
    return servers


@pytest.mark.parametrize("length", BLOCK_EDGE_LENGTHS)
@pytest.mark.parametrize("way", [*TRANSPORTS, "local"])
async def test_greedy_equals_transformers_cold_and_cached(servers, tokenizer, way, length):
    prompt, local = tokenizer.encode(TEXT)[:length], way == "local"
    server, fields = servers.get(way, servers["ucx"]), {"cache_salt": f"{way}{length}"}
    cold = await ask(server, prompt, 6, local_only=local, **fields)
    cached = await ask(server, prompt, 6, local_only=local, **fields)
    assert cold.tokens == cached.tokens == true_greedy(SMOL_135M, prompt, 6)
    assert (cold.usage.cached_tokens, cached.usage.cached_tokens) == (0, (length - 1) // 16 * 16)
    assert cold.route.transport == ("" if local else way)
    assert cold.route.disaggregated != local
    if not local:
        assert cold.route.transferred_bytes == -(-length // 16) * BLOCK_BYTES
        assert cached.route.transferred_bytes == (BLOCK_BYTES if length % 16 else 0)
    assert servers["decode"].metric("prompt_tokens_computed_total") == 0


async def test_a_prefix_cached_on_one_side_only_or_in_part(servers, tokenizer):
    prompt = tokenizer.encode(TEXT)[:33]

    async def check(way, salt, cached_tokens, blocks_moved):
        answer = await ask(servers[way], prompt, 6, cache_salt=salt)
        assert answer.tokens == true_greedy(SMOL_135M, prompt, 6)
        assert answer.usage.cached_tokens == cached_tokens
        assert answer.route.transferred_bytes == blocks_moved * BLOCK_BYTES

    await ask(servers["ucx"], prompt, 1, cache_salt="prefill side")
    await check("ucx", "prefill side", cached_tokens=32, blocks_moved=3)
    await check("grpc", "prefill side", cached_tokens=32, blocks_moved=1)  # 32 from the node
    await ask(servers["ucx"], prompt[:20], 2, cache_salt="part")
    await check("ucx", "part", cached_tokens=16, blocks_moved=2)


async def test_a_chat_stops_at_eos(servers, tokenizer):
    messages = [{"role": "user", "content": "Say hello."}]
    sampling = {"ignore_eos": False, "max_tokens": 100}
    answer = await ask(servers["ucx"], None, chat={"messages": messages}, sampling=sampling)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert answer.tokens == true_greedy(SMOL_135M, prompt, len(answer.tokens))
    assert answer.tokens[-1] == tokenizer.eos_token_id
    assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)


@pytest.mark.parametrize("count", range(3, 7))
async def test_text_comes_in_whole_characters_wherever_the_output_ends(servers, tokenizer, count):
    answer = await ask(servers["ucx"], "你好🙂" * 6, count)
    assert answer.text == tokenizer.decode(answer.tokens).rstrip("\ufffd")
    assert not answer.text.isascii()
    assert "\ufffd" not in answer.text


@pytest.mark.parametrize("local", [False, True])
async def test_stop_strings_work_across_the_hand_off(servers, tokenizer, local):
    prompt = tokenizer.encode(TEXT)[:17]
    first, second = (tokenizer.decode(token) for token in true_greedy(SMOL_135M, prompt, 6)[:2])
    spanning = {"stop": ["never", first[-1] + second[:2]]}
    answer = await ask(servers["ucx"], prompt, sampling=spanning, local_only=local)
    assert (answer.text, len(answer.tokens)) == (first[:-1], 2)
    answer = await ask(servers["ucx"], prompt, sampling={"stop": [first]}, local_only=local)
    assert (answer.text, len(answer.tokens)) == ("", 1)
    answer = await ask(
        servers["ucx"], prompt, 2, sampling={"stop": [second + "!"]}, local_only=local
    )
    assert answer.text == first + second
    assert_pools_empty(*servers.values())


async def test_one_corrupted_block_fails_the_comparison(servers, tokenizer, start):
    prefill = start("prefill", *FLAGS, f"--decode={servers['decode'].address}", fault="corrupt")
    all_ready(prefill)
    prompt = tokenizer.encode(TEXT)[:33]
    answer, expected = await ask(prefill, prompt, 6), true_greedy(SMOL_135M, prompt, 6)
    assert answer.tokens[0] == expected[0]
    assert answer.tokens != expected
