"""Stop strings on special tokens and after reasoning. A logits processor dictates the output."""

import json
from types import SimpleNamespace

import pytest

from kvrelay.v1 import inference_pb2 as pb
from tests.e2e.servers import HTTP, all_ready, ask, ask_across, seen_usable, wait_for
from tests.models import byte_tokenizer

PROCESSOR = """
def dictate(logits, rows):
    for index, row in enumerate(rows):
        logits[index, int(row.argument.split()[len(row.output)])] += 1000
"""
CHAT = {"messages": [{"role": "user", "content": "Count."}]}
THOUGHT = f"<think>\n{'4, 5, 6. ' * 8}\n</think>\n\n"


def encode(text):
    return byte_tokenizer().encode(text, add_special_tokens=False)


def writes(text):
    tokens = encode(text)
    call = {"name": "dictate", "argument": " ".join(map(str, tokens))}
    return {"processors": [call], "max_tokens": len(tokens)}


@pytest.fixture(scope="module")
def cluster(start_shared, tiny, tmp_path_factory):
    (file := tmp_path_factory.mktemp("processor") / "dictate.py").write_text(PROCESSOR)
    flags = ["--kv-blocks=256", f"--logits-processor=dictate={file}:dictate"]
    nodes = [start_shared("decode", tiny, *flags, fault="slow") for _ in range(2)]
    decode = f"--decode={nodes[0].address},{nodes[1].address}"
    prefill = start_shared("prefill", tiny, *flags, decode)
    all_ready(prefill, *nodes)
    wait_for(seen_usable(prefill, *nodes))
    return SimpleNamespace(prefill=prefill, nodes=nodes)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("output", "sampling", "text", "count"),
    [
        ("<s>a", {"stop": ["<s>"]}, "", 1),
        ("a<s>b\n<s>cd", {"stop": ["\n<s>c"]}, "ab", 6),
        ("a<s>b\n<s>cd", {"stop": ["\n<s>c"], "keep_special_tokens": True}, "a<s>b", 6),
        ("a<s>b", {"stop": ["<s>"], "keep_stop": True}, "a<s>", 2),
        ("<s>a<s>b", {"stop": ["<s>"], "min_tokens": 1}, "a", 3),
        ("a\n</s>b", {"stop": ["\n</s>"], "ignore_eos": False}, "a", 3),
        ("xa<s>bc", {"stop": ["s", "ab"]}, "x", 4),
    ],
)
async def test_a_stop_string_matches_special_tokens(cluster, whole, output, sampling, text, count):
    answer = await ask(cluster.prefill, "Hi", sampling=writes(output) | sampling, whole=whole)
    assert (answer.text, len(answer.tokens)) == (text, count)
    assert answer.finish_reason == pb.FINISH_REASON_STOP


@pytest.mark.parametrize("stream", [False, True])
def test_over_http_each_choice_reasons_past_a_stop_string(cluster, stream):
    started = [*CHAT["messages"], {"role": "assistant", "content": "<think>\nCounting:"}]
    body = {"messages": started, "continue_final_message": True, "add_generation_prompt": False}
    body |= {"stop": ["5"], "n": 2, "stream": stream, "max_tokens": 3}
    body |= {"logit_bias": {encode("5")[0]: 100}}
    url = f"http://{cluster.prefill.http}/v1/chat/completions"
    with HTTP.open(url, json.dumps(body).encode(), 60) as response:
        lines = [line.removeprefix(b"data: ") for line in response if b"{" in line]
    choices = [choice for line in lines for choice in json.loads(line)["choices"]]
    for index in range(2):
        own = [it for it in choices if it["index"] == index]
        parts = [it["delta" if stream else "message"] for it in own]
        assert "".join(it.get("reasoning_content") or "" for it in parts) == "555"
        assert own[-1]["finish_reason"] == "length"


@pytest.mark.parametrize("received", [2, 20, len(THOUGHT) - 1, len(THOUGHT) + 4])
async def test_a_resumed_choice_stops_where_the_whole_one_does(cluster, received):
    output = f"{THOUGHT}4, \n<s>5"
    answer = await ask(
        cluster.prefill,
        None,
        sampling=writes(output) | {"stop": ["5", "\n\n", "\n<s>"]},
        chat=CHAT | {"separate_reasoning": True},
        resume=[{"token_ids": encode(output)[:received]}],
    )
    assert answer.tokens == encode(output)[received:-1]
    assert answer.text == ("4, " if received < len(THOUGHT) else "")


async def test_the_answer_is_cut_after_a_failover_in_the_reasoning(cluster):
    def kill():
        next(node for node in cluster.nodes if node.metric("requests_running")).kill()

    sampling = writes(f"{THOUGHT}4, 5, 6") | {"stop": ["5", "\n"]}
    chat = CHAT | {"separate_reasoning": True}
    answer = await ask_across(kill, cluster.prefill, None, sampling=sampling, chat=chat)
    assert "".join(it.reasoning for it in answer.messages) == ("4, 5, 6. " * 8).strip()
    assert (answer.text, answer.finish_reason) == ("4, ", pb.FINISH_REASON_STOP)
