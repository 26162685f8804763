"""gpt-oss's format: its channels, its calls, stop strings and grammars."""

import json
from functools import partial

import jsonschema
import pytest

from kvrelay.completion import Completion
from kvrelay.v1.inference_pb2 import GenerateRequest, GenerateResponse
from prefill_server.chat import harmony
from prefill_server.chat.tool_formats import HARMONY
from prefill_server.chat.tool_grammar import answer_header
from prefill_server.chat.tool_parser import OutputParser, ParserConfig
from prefill_server.output.stops import AnswerStops
from serving.tokenizer import Tokenizer
from tests.models import byte_tokenizer
from tests.prefill_server.chat.chats import CONVERSATIONS, SCHEMAS, TOOLS, missing_words
from tests.prefill_server.chat.test_template import render
from tests.prefill_server.chat.test_tool_grammar import random_choice

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm. </think>{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = [("now", '{"a": "<b>"}')]
# Like gpt-oss's, it writes one call a message, and drops the text beside it once an answer follows.
TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% if m.content and loop.revindex < 3 %}"
    "<|channel|>analysis<|message|>{{ m.content }}<|end|><|start|>assistant{% endif %}"
    " to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)


def parse(pieces, thinking="may", tool_format=HARMONY):
    parser = OutputParser(ParserConfig(thinking, tool_format, channels=True))
    messages = [GenerateResponse(text=piece) for piece in pieces]
    for message in messages:
        parser.split(message, last=message is messages[-1])
    (choice,) = Completion.of(messages).choices
    return choice.reasoning, choice.text, [(it.name, it.arguments) for it in choice.tool_calls]


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"{THOUGHT}{FINAL}Use <tool_call>.\n", "Hm. </think>", "Use <tool_call>.\n", []),
        (f"{FINAL}Hi<|return|>", "", "Hi", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        (f"{THOUGHT}{THOUGHT}<|channel|>fin", "Hm. </think>\nHm. </think>", "", []),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.now <|constrain|>json<|message|>"
            '{"a": "<b>"}',
            "Hm. </think>",
            "",
            CALL,
        ),
        (
            ' to=functions.now<|channel|>commentary json<|message|>{"a": "<b>"}<|call|>',
            "",
            "",
            CALL,
        ),
        (
            f"<|channel|>commentary<|message|>One moment.{NEXT}"
            '<|channel|>analysis to=functions.now code<|message|>{"a": "<b>"}',
            "",
            "One moment.",
            CALL,
        ),
        ("<|channel|>analysis to=python<|message|>1 + 1", "1 + 1", "", []),
        (f"{FINAL}Hi<|return|> again", "", "Hi again", []),
        (" and so it goes on.", "", " and so it goes on.", []),
    ],
)
def test_channels_are_parsed_wherever_the_chunks_end(output, reasoning, text, calls):
    halves = [[output[:at], output[at:]] for at in range(len(output) + 1)]
    for pieces in (list(output), *halves):
        assert parse(pieces) == (reasoning, text, calls), pieces


def test_reasoning_that_is_not_separated_is_a_think_section():
    output = f"<|channel|>analysis<|message|>Hm.{NEXT}{FINAL}Yes."
    assert parse(list(output), thinking="no") == ("", "<think>Hm.</think>Yes.", [])


def test_without_tools_a_call_stays_in_the_text():
    output = "<|channel|>commentary to=functions.now<|message|>{}"
    assert parse([output], tool_format=None) == ("", "{}", [])


@pytest.mark.parametrize("stop", [".", "a", ">"])
def test_a_stop_string_applies_only_to_the_final_message(stop):
    stops, sent = AnswerStops([stop], channels=True), ""
    for character in f"{THOUGHT}{FINAL}Yes{stop} No":
        sent += "" if stops.matched else stops.add(character)
    assert sent == f"{THOUGHT}{FINAL}Yes"


def test_no_stop_string_cuts_a_call():
    stops, call = AnswerStops(["a"], channels=True), " to=functions.a<|channel|>a<|message|>{}"
    assert "".join(map(stops.add, call)) + stops.flush() == call


def test_a_regex_constrains_the_text_of_a_final_message():
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    assert answer_header(GenerateRequest(chat=chat, sampling={"regex": "a"}), HARMONY) == FINAL
    assert not answer_header(GenerateRequest(prompt="hi", sampling={"regex": "a"}), HARMONY)
    assert not answer_header(GenerateRequest(chat=chat), HARMONY)


def test_the_format_is_found_in_the_template_which_then_drops_nothing(chat_template):
    template = chat_template(TEMPLATE)
    assert template.tool_format is HARMONY
    for name, chat in CONVERSATIONS.items():
        assert not missing_words(chat, prompt := render(template, **chat)), name
        assert f"{FINAL}WordText\n<|channel|>" not in prompt


def test_any_output_that_the_grammar_allows_is_a_valid_call_or_answer(tmp_path):
    (library := byte_tokenizer()).add_tokens(harmony.MARKERS, special_tokens=True)
    library.save_pretrained(tmp_path)
    sample = partial(random_choice, Tokenizer(tmp_path), HARMONY, "<|start|>assistant")
    schema, thought = {"enum": ["yes", "no"]}, set()
    for seed in range(12):
        choice = sample(seed, {"tools": TOOLS, "tool_choice": "TOOL_CHOICE_REQUIRED"})
        (call,) = choice.tool_calls
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        assert not choice.text
        choice = sample(seed, {}, json_schema=json.dumps(schema))
        jsonschema.validate(json.loads(choice.text), schema)
        thought.add(bool(choice.reasoning))
        choice = sample(seed, {"separate_reasoning": False}, json_schema=json.dumps(schema))
        jsonschema.validate(json.loads(choice.text), schema)
    assert thought == {False, True}
