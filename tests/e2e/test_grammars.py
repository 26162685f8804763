"""Costly grammars and rewritten schemas, on a model whose tokenizer outgrows its vocabulary."""

import json
import re

import pytest

from tests.e2e.servers import all_ready, seen_usable, wait_for
from tests.models import byte_tokenizer, save_model

AMBIGUOUS = 'start: e\ne: e "+" e | e "*" e | /[0-9]/'
OPTIONAL = {"anyOf": [{"not": {}}, {"type": "boolean"}]}
WET = {"type": "object", "properties": {"wet": OPTIONAL}, "required": ["wet"]}
QUESTION = {"messages": [{"role": "user", "content": "Is it raining?"}], "max_tokens": 99}


@pytest.fixture(scope="module")
def pair(start_shared, tmp_path_factory):
    """Like Gemma 3 1B, the model has no logit for its tokenizer's last token."""
    model = save_model(tmp_path_factory.mktemp("model"))
    (tokenizer := byte_tokenizer()).add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    node = start_shared("decode", model, "--kv-blocks=1024")
    prefill = start_shared("prefill", model, "--kv-blocks=1024", f"--decode={node.address}")
    all_ready(node, prefill)
    wait_for(seen_usable(prefill, node))
    return prefill, node


def test_a_zod_optional_works_in_a_schema_and_in_a_tool(pair):
    schema = {"name": "x", "schema": WET | {"additionalProperties": False}}
    body = QUESTION | {"response_format": {"type": "json_schema", "json_schema": schema}}
    _, answer = pair[0].post("/v1/chat/completions", body)
    assert re.fullmatch(r'\{"wet": (true|false)\}', answer["choices"][0]["message"]["content"])
    tool = {"type": "function", "function": {"name": "report", "parameters": WET}}
    body = QUESTION | {
        "tools": [tool],
        "tool_choice": {"type": "function", "function": {"name": "report"}},
    }
    _, answer = pair[0].post("/v1/chat/completions", body)
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert re.fullmatch(r'\{"wet": (true|false)\}', call["function"]["arguments"])


def test_a_costly_grammar_is_resumed_beside_another_request(client):
    earlier = byte_tokenizer().encode("1+" * 300, add_special_tokens=False)
    sampling = {"grammar": AMBIGUOUS, "min_tokens": 603, "max_tokens": 603, "seed": 1}
    resumed = client.submit(prompt="a", sampling=sampling, resume=[{"token_ids": earlier}])
    assert client.complete(prompt="a", sampling={"regex": "yes"}).text == "yes"
    answer = resumed.result()
    assert re.fullmatch("[0-9][+*][0-9]", answer.text) and answer.route.disaggregated


def test_128_choices_follow_a_schema_alike_split_and_local(client):
    schema = {"type": "array", "items": {"enum": [1, "a", None]}, "minItems": 2, "maxItems": 3}
    sampling = {"json_schema": json.dumps(schema), "n": 128, "seed": 1, "temperature": 9}
    split, local = (
        [it.text for it in client.complete(prompt="a", sampling=sampling, local_only=only).choices]
        for only in (False, True)
    )
    assert split == local and len(set(split)) > 20
    assert {item for text in split for item in json.loads(text)} == {1, "a", None}
