"""Tool-call grammars, with markers that are plain text, added tokens or special tokens."""

import json
import random
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from common.errors import RequestFailure
from engine.structured_output.matcher import GrammarCompiler
from kvrelay.completion import Completion
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_grammar import parser_config_and_grammar
from prefill_server.chat.tool_parser import OutputParser
from serving.tokenizer import Tokenizer
from tests.models import EOS, byte_tokenizer
from tests.prefill_server.chat.chats import ASK, SCHEMAS, TOOLS
from tests.prefill_server.chat.templates import FORMATS

MARKERS = ["<think>", "</think>", *sorted({it for form in FORMATS.values() for it in form.markers})]
EVERY_KIND = {
    "properties": {
        "text": {"type": "string", "description": "any"},
        "short": {"type": "string", "minLength": 2, "maxLength": 3},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
        "digit": {"enum": ["1", "", "a b"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "either": {"type": ["string", "integer"], "maxLength": 4, "minimum": 0, "maximum": 9},
        "count": {"type": "integer", "minimum": 1, "maximum": 20},
        "point": {"$ref": "#/$defs/point"},
        "same": {"$ref": "#/properties/count"},
    },
    "required": ["text", "short", "digit", "code", "either", "point"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"$ref": "#/properties/digit"}, "maxItems": 2}},
}


@pytest.fixture(scope="module", params=["text", "added", "special"])
def folder(request, tmp_path_factory):
    library = byte_tokenizer()
    if request.param != "text":
        library.add_tokens(MARKERS, special_tokens=request.param == "special")
    library.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def allows(matcher, output, tokens):
    ahead = matcher.fork()
    return all(ahead.allowed(output + tokens[:at])[token] for at, token in enumerate(tokens))


def random_choice(tokenizer, form, prompt, seed, chat, **sampling):
    """Samples a random output that the grammar allows, and parses it as a client would get it."""
    chat = {"messages": ASK, "separate_reasoning": True} | chat
    message = pb.GenerateRequest(chat=chat, sampling=sampling)
    parser_config, lark = parser_config_and_grammar(
        message, tokenizer.encode(prompt), tokenizer, form
    )
    grammars = GrammarCompiler(tokenizer.to_json(), 256 + len(tokenizer.added), [EOS])
    matcher, source, output = grammars.compile(lark).fork(), random.Random(seed), []
    script = tokenizer.encode("Hm.</think>", False) if parser_config.thinking == "begun" else []
    while EOS not in output:
        allowed = np.flatnonzero(matcher.allowed(output)).tolist()
        markers = [token for token in allowed if token >= EOS]
        if tags := form and form.tags:  # Chance alone would never end a value that is free text.
            closer = tokenizer.encode(tags.after_value.rstrip(), False)
            if not script and len(allowed) > 150 and source.random() < 0.1:
                script = closer * bool(allows(matcher, output, closer))
        output.append(script.pop(0) if script else source.choice(markers * 30 + allowed))
        assert output[-1] in allowed
    response = pb.GenerateResponse(text=tokenizer.decoder_keeping(parser_config.markers)(output))
    OutputParser(parser_config).split(response, last=True)
    return Completion.of([response]).choices[0]


@pytest.mark.parametrize("name", [*FORMATS, "unknown"])
def test_any_output_that_the_grammar_allows_parses_as_valid_calls(folder, name):
    tokenizer, form, seen = Tokenizer(folder), FORMATS.get(name), set()
    for seed in range(12):
        prompt, named = ["[assistant]", "<think>\n"][seed % 2], "set_light" * (seed % 3 == 0)
        chat = {"tools": TOOLS, "tool_choice": "TOOL_CHOICE_REQUIRED", "required_tool": named}
        choice = random_choice(tokenizer, form, prompt=prompt, seed=seed, chat=chat)
        assert choice.tool_calls and not choice.text
        assert choice.reasoning == "Hm." or seed % 2 == 0
        assert not named or [call.name for call in choice.tool_calls] == [named]
        for call in choice.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            seen.add(call.name)
    assert seen == set(SCHEMAS)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47"])
def test_arguments_between_tags_follow_their_schema(folder, name):
    tokenizer = Tokenizer(folder)
    chat = {
        "tools": [{"name": "a:b", "parameters": json.dumps(EVERY_KIND)}],
        "required_tool": "a:b",
    }
    for seed in range(8):
        choice = random_choice(tokenizer, FORMATS[name], prompt="</think>", seed=seed, chat=chat)
        (call,) = choice.tool_calls
        jsonschema.validate(json.loads(call.arguments), EVERY_KIND)
        assert (call.name, choice.text) == ("a:b", "")


@pytest.mark.parametrize(
    ("name", "schema", "words"),
    [
        ("a<b", {}, "cannot express its name"),
        ("f", {"properties": {"a>b": {}}}, "cannot express the parameter name 'a>b'"),
        ("f", {"anyOf": [{"required": ["a"]}]}, "cannot express 'anyOf'"),
        ("f", {"properties": {f"p{it}": {"$ref": "#"} for it in range(3000)}}, "must be under"),
    ],
)
def test_a_call_that_tags_cannot_enforce_is_refused(tiny, name, schema, words):
    chat = {"tools": [{"name": name, "parameters": json.dumps(schema)}], "required_tool": name}
    with pytest.raises(RequestFailure, match=words):
        random_choice(Tokenizer(Path(tiny)), FORMATS["qwen3_coder"], prompt="", seed=0, chat=chat)


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"properties": {"x": {"type": "string"}}}, {"x": '<b>\n"é" </par\n'}),
        ({"type": "object"}, {"any": 1, "other": [2]}),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"x": {"type": "null"}}}}},
            {"x": None},
        ),
    ],
)
def test_the_grammar_allows_a_call_as_templates_write_it(folder, schema, written):
    tokenizer = Tokenizer(folder)
    chat = {"tools": [{"name": "f", "parameters": json.dumps(schema)}], "required_tool": "f"}
    grammars = GrammarCompiler(tokenizer.to_json(), 256 + len(tokenizer.added), [EOS])
    for form in FORMATS.values():
        _, lark = parser_config_and_grammar(
            pb.GenerateRequest(chat=chat), prompt=[], tokenizer=tokenizer, tool_format=form
        )
        tokens = tokenizer.encode(form.write([{"name": "f", "arguments": written}]), False)
        assert allows(grammars.compile(lark), [], [*tokens, EOS]), form.name


def test_a_schema_constrains_only_the_output_after_the_reasoning(folder):
    schema = '{"enum": [17]}'
    choice = random_choice(
        Tokenizer(folder), FORMATS["hermes"], prompt="<think>", seed=0, chat={}, json_schema=schema
    )
    assert (choice.reasoning, choice.text) == ("Hm.", "17")


@pytest.mark.parametrize(
    ("content", "thinking"), [("<think>So", "begun"), ("<think></think>", "may")]
)
def test_a_continued_message_resumes_its_unfinished_reasoning(tiny, content, thinking):
    messages = [*ASK, {"role": "assistant", "content": content}]
    chat = {"messages": messages, "ending": "CHAT_ENDING_CONTINUE", "separate_reasoning": True}
    parser_config, _ = parser_config_and_grammar(
        pb.GenerateRequest(chat=chat),
        prompt=[],
        tokenizer=Tokenizer(Path(tiny)),
        tool_format=FORMATS["hermes"],
    )
    assert parser_config.thinking == thinking
