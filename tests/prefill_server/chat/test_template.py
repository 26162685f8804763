"""Templates and grammars, with markers that are plain text, added tokens or special tokens."""

import json
import random

import jsonschema
import numpy as np
import pytest

from common.errors import RequestFailure
from engine.structured_output.matcher import Grammars
from kvrelay.completion import Completion
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.output_parser import OutputParser
from prefill_server.chat.template import render, turns_of
from prefill_server.chat.tool_formats import FORMATS, choose_format
from prefill_server.chat.tool_grammar import expect
from serving.tokenizer import Tokenizer
from tests.models import EOS, byte_tokenizer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
SCHEMAS = {
    "set_light": {
        "properties": {"colour": {"$ref": "#/$defs/colour"}, "on": {"type": "boolean"}},
        "required": ["colour"],
        "$defs": {"colour": {"enum": ["red", "grün"]}},
    },
    "now": {},
}
TOOLS = [{"name": name, "parameters": json.dumps(schema)} for name, schema in SCHEMAS.items()]
ASK = [{"role": "user", "content": "hi"}]
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "tool_calls": [{"id": "c1", "name": "now", "arguments": '{"a":1}'}]},
    {"role": "tool", "tool_call_id": "c1", "content": "noon"},
]


@pytest.fixture(scope="module", params=["text", "added", "special"])
def folder(request, tmp_path_factory):
    library = byte_tokenizer()
    if request.param != "text":
        library.add_tokens(MARKERS, special_tokens=request.param == "special")
    library.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


async def wander(tokenizer, form, prompt, seed, chat, **sampling):
    """A random answer that the grammar allows, as the client gets it."""
    chat = {"messages": ASK, "separate_reasoning": True} | chat
    message = pb.GenerateRequest(chat=chat, sampling=sampling)
    parser_config, lark = expect(message, tokenizer.encode(prompt), tokenizer, form)
    grammars = Grammars(tokenizer.to_json(), 256 + len(tokenizer.added), [EOS])
    matcher, source, output = (await grammars.compile(lark)).fork(), random.Random(seed), []
    script = tokenizer.encode("Hm.</think>", False) if parser_config.thinking == "begun" else []
    while EOS not in output:
        allowed = np.flatnonzero(matcher.allowed(output)).tolist()
        marks = [token for token in allowed if token >= EOS]
        output.append(script.pop(0) if script else source.choice(marks * 30 + allowed))
        assert output[-1] in allowed
    response = pb.GenerateResponse(text=tokenizer.decoder_showing(parser_config.markers)(output))
    OutputParser(parser_config).split(response, last=True)
    return Completion.of([response]).choices[0]


@pytest.mark.parametrize("template", ["", "ipython", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]"])
async def test_whatever_the_grammar_allows_is_read_as_valid_calls(folder, template):
    tokenizer, form, seen = Tokenizer(folder), choose_format("auto", template), set()
    for seed in range(12):
        prompt, named = ["[assistant]", "<think>\n"][seed % 2], "set_light" * (seed % 3 == 0)
        chat = {"tools": TOOLS, "tool_choice": "TOOL_CHOICE_REQUIRED", "required_tool": named}
        choice = await wander(tokenizer, form, prompt, seed, chat)
        assert choice.tool_calls and not choice.text
        assert choice.reasoning == "Hm." or seed % 2 == 0
        assert not named or [call.name for call in choice.tool_calls] == [named]
        for call in choice.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            seen.add(call.name)
    assert seen == set(SCHEMAS)


async def test_a_schema_binds_only_what_follows_the_thinking(folder):
    schema = '{"enum": [17]}'
    choice = await wander(
        Tokenizer(folder), FORMATS["hermes"], "<think>", 0, {}, json_schema=schema
    )
    assert (choice.reasoning, choice.text) == ("Hm.", "17")


@pytest.mark.parametrize(("said", "thinking"), [("<think>So", "begun"), ("<think></think>", "may")])
def test_a_continued_message_goes_on_thinking_if_it_had_not_finished(tiny, said, thinking):
    messages = [*ASK, {"role": "assistant", "content": said}]
    chat = {"messages": messages, "ending": "CHAT_ENDING_CONTINUE", "separate_reasoning": True}
    parser_config, _ = expect(pb.GenerateRequest(chat=chat), [], Tokenizer(tiny), FORMATS["hermes"])
    assert parser_config.thinking == thinking


def rendered(tiny, template, **chat):
    return render(
        message := pb.Chat(**chat), turns_of(message), Tokenizer(tiny, template), FORMATS["hermes"]
    )


def test_a_template_gets_tools_calls_and_variables_as_data(tiny):
    template = (
        "{% if tools %}{{ tools[0].function.parameters.required[0] }} {{ messages[0].role }} "
        "{{ messages[1].tool_calls[0].function.arguments.a }} {{ messages[2].tool_call_id }} "
        "{{ mood }}{% endif %}"
    )
    chat = {"messages": HISTORY, "tools": TOOLS, "template_kwargs": '{"mood": "calm"}'}
    assert rendered(tiny, template, **chat) == "colour system 1 c1 calm"
    assert rendered(tiny, template, **chat, tool_choice="TOOL_CHOICE_NONE") == ""


def test_a_template_without_tools_still_shows_them_and_the_calls(tiny):
    text = rendered(tiny, None, messages=HISTORY, tools=TOOLS)
    assert text.startswith("<s>[system]Be brief.\n\nYou can call") and "grün" in text
    call = '<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>'
    assert text.endswith(f"[assistant]{call}[tool]noon[assistant]")


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        ({"template_kwargs": '{"chat_template": "{{ 1 }}"}'}, "chat_template cannot be set"),
        ({"template_kwargs": "[]"}, "template_kwargs must be a JSON object"),
        ({"tools": TOOLS * 2}, "a name of its own"),
        ({"tools": [{"name": "f", "parameters": "{"}]}, "parameters of the tool 'f'"),
        ({"tools": TOOLS, "required_tool": "other"}, "'other' is not in"),
        ({"tool_choice": "TOOL_CHOICE_REQUIRED"}, "tools is empty"),
    ],
)
def test_a_bad_conversation_is_refused_by_name(tiny, chat, words):
    with pytest.raises(RequestFailure, match=words):
        rendered(tiny, None, messages=ASK, **chat)
