"""A server whose template takes one XML call a turn, and knows no developer role."""

import json

import pytest

import kvrelay
from tests.e2e.servers import all_ready
from tests.prefill_server.chat.templates import CALLS, turns

TEMPLATE = turns(
    CALLS["qwen3_coder"],
    check="m.role == 'developer' or (m.tool_calls and m.tool_calls | length > 1)",
)
SCHEMA = {
    "properties": {"pier": {"enum": ["7", "12"]}, "days": {"enum": [1, 2]}},
    "required": ["pier", "days"],
}
ASK = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "High tide?"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
CALL = "<tool_call>\n<function=tide>\n<parameter=pier>\n%s\n</parameter>\n</function>\n</tool_call>"
DICTATE = """
def dictate(logits, rows):
    for index, row in enumerate(rows):
        logits[index, int(row.argument.split()[len(row.output)])] = 1e9
"""


@pytest.fixture(scope="module")
def server(start_shared, tiny, tmp_path_factory):
    (file := tmp_path_factory.mktemp("processor") / "dictate.py").write_text(DICTATE)
    flags = [f"--chat-template={TEMPLATE}", f"--logits-processor=dictate={file}:dictate"]
    all_ready(server := start_shared("prefill", tiny, "--local-only", "--kv-blocks=256", *flags))
    return server


def test_a_required_call_has_typed_arguments(server):
    named = {"type": "function", "function": {"name": "tide"}}
    body = {"messages": ASK, "tools": TOOLS, "tool_choice": named}
    status, answer = server.post("/v1/chat/completions", body)
    assert status == 200, answer
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert arguments["pier"] in ("7", "12") and arguments["days"] in (1, 2)
    assert "parsed as qwen3_coder" in server.log.read_text()


def test_two_calls_from_one_answer_can_be_sent_back(server):
    written = f"{CALL % 7}\n{CALL % 12}</s>"
    _, tokens = server.post("/tokenize", {"prompt": written, "add_special_tokens": False})
    dictation = {"name": "dictate", "argument": " ".join(map(str, tokens["tokens"]))}
    chat = {"messages": ASK, "tools": [{"name": "tide", "parameters": json.dumps(SCHEMA)}]}
    sampling = {"processors": [dictation], "temperature": 0}
    with kvrelay.Client(server.address) as client:
        (choice,) = client.complete(chat=chat, sampling=sampling).choices
    assert [it.arguments for it in choice.tool_calls] == ['{"pier": "7"}', '{"pier": "12"}']
    assert not choice.text

    calls = [
        {"id": it.id, "function": {"name": it.name, "arguments": it.arguments}}
        for it in choice.tool_calls
    ]
    results = [{"role": "tool", "tool_call_id": it["id"], "content": it["id"]} for it in calls]
    messages = [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    _, tokens = server.post("/tokenize", {"messages": messages, "tools": TOOLS})
    _, text = server.post("/detokenize", {"tokens": tokens["tokens"]})
    for pier, call in zip((7, 12), calls, strict=True):
        assert f"<assistant>{CALL % pier}</><tool>{call['id']}</>" in text["prompt"]
    assert "<system>Be brief.</>" in text["prompt"]


@pytest.mark.slow
def test_a_template_that_cannot_render_stops_the_start(start, tiny):
    server = start("prefill", tiny, "--local-only", "--kv-blocks=16", "--chat-template={% for %}")
    assert server.process.wait(120) != 0
    assert "--chat-template: the chat template failed" in server.log.read_text()
