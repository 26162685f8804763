"""Tool-call grammars, with markers that are plain text, added tokens or special tokens."""

import json
import random

import jsonschema
import numpy as np
import pytest

from engine.structured_output.matcher import GrammarCompiler
from kvrelay.completion import Completion
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_formats import FORMATS, choose_tool_format
from prefill_server.chat.tool_grammar import parser_config_and_grammar
from prefill_server.chat.tool_parser import OutputParser
from serving.tokenizer import Tokenizer
from tests.models import EOS, byte_tokenizer
from tests.prefill_server.chat.chats import ASK, SCHEMAS, TOOLS

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]


@pytest.fixture(scope="module", params=["text", "added", "special"])
def folder(request, tmp_path_factory):
    library = byte_tokenizer()
    if request.param != "text":
        library.add_tokens(MARKERS, special_tokens=request.param == "special")
    library.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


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
        output.append(script.pop(0) if script else source.choice(markers * 30 + allowed))
        assert output[-1] in allowed
    response = pb.GenerateResponse(text=tokenizer.decoder_keeping(parser_config.markers)(output))
    OutputParser(parser_config).split(response, last=True)
    return Completion.of([response]).choices[0]


@pytest.mark.parametrize("template", ["", "ipython", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]"])
def test_any_output_that_the_grammar_allows_parses_as_valid_calls(folder, template):
    tokenizer, form, seen = Tokenizer(folder), choose_tool_format("auto", template), set()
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
        tokenizer=Tokenizer(tiny),
        tool_format=FORMATS["hermes"],
    )
    assert parser_config.thinking == thinking
