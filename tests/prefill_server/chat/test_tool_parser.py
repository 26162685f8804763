import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.completion import Completion
from kvrelay.v1.inference_pb2 import GenerateResponse
from prefill_server.chat.tool_formats import FORMATS, choose_tool_format
from prefill_server.chat.tool_parser import OutputParser, ParserConfig

AWKWARD = json.dumps({"q": 'a } " \\ </tool_call> é', "deep": {"list": [1, {}]}})
F, G = f'{{"name": "f", "arguments": {AWKWARD}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", AWKWARD), ("g", "{}")]
CASES = [
    ("hermes", "  Only text. <tool", "", "  Only text. <tool", []),
    ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", "", BOTH),
    ("hermes", f"<think>\na\n</think>\n\nb\n<tool_call>{G}</tool_call> c", "a", "b\nc", BOTH[1:]),
    ("hermes", f"<think>{G}<tool_call> never", f"{G}<tool_call> never", "", []),
    ("hermes", "1 <think>a</think>", "", "1 <think>a</think>", []),
    ("hermes", '<tool_call>{"arguments":{"a":1},"name":"f"}', "", "", [("f", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name":"f","arguments":"{}"}</tool_call>', "", "", [("f", "{}")]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", "", BOTH[1:]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "b', "", "", [("f", '{"a": "b')]),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}</tool_call>!', "", "!", BOTH[1:]),
    ("hermes", "a <tool_call> {no} </tool_call> b", "", "a <tool_call> {no} </tool_call> b", []),
    ("hermes", f"<tool_call>{G}}}</tool_call>", "", "", BOTH[1:]),
    ("hermes", '<tool_call>{"name":"f","args":1}', "", '<tool_call>{"name":"f","args":1}', []),
    ("llama3_json", '{"name":"f","about":"it"}', "", '{"name":"f","about":"it"}', []),
    ("llama3_json", F.replace("arguments", "parameters"), "", "", BOTH[:1]),
    ("llama3_json", f"<|python_tag|>{F}; {G}", "", "", BOTH),
    ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", "", BOTH[1:]),
    ("llama3_json", ' {"name": "Ada", "age": {}} x', "", ' {"name": "Ada", "age": {}} x', []),
    ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", "", BOTH),
    ("mistral", f"[TOOL_CALLS][{F}}}, {G}]", "", "", BOTH),
    ("mistral", f"Hm.[TOOL_CALLS]f[ARGS]{AWKWARD}[TOOL_CALLS]g{{}}", "", "Hm.", BOTH),
    ("mistral", "[TOOL_CALLS] no call [1]", "", "[TOOL_CALLS] no call [1]", []),
]  # fmt: skip
FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    F,
    G,
    "<|python_tag|>",
    '{"name": "f", "arguments": ',
    *'{}[]<>",;:\\ \nf',
]


def split(form, pieces, thinking="may", single=False):
    config = ParserConfig(
        thinking=thinking, tool_format=FORMATS[form], tool_names={"f", "g"}, single_call=single
    )
    parser, messages = OutputParser(config), []
    for number, piece in enumerate(pieces, 1):
        messages.append(GenerateResponse(text=piece))
        parser.split(messages[-1], last=number == len(pieces))
    (choice,) = Completion.of(messages).choices
    assert len({call.id for call in choice.tool_calls if call.id}) == len(choice.tool_calls)
    return choice.reasoning, choice.text, [(it.name, it.arguments) for it in choice.tool_calls]


@pytest.mark.parametrize(("form", "answer", "reasoning", "text", "calls"), CASES)
def test_parsing_does_not_depend_on_chunk_boundaries(form, answer, reasoning, text, calls):
    halves = [[answer[:at], answer[at:]] for at in range(len(answer) + 1)]
    for pieces in ([answer], list(answer), *halves):
        assert split(form, pieces) == (reasoning, text, calls), pieces


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.data())
def test_random_text_parses_the_same_in_any_chunks_and_none_is_lost(form, fragments, data):
    answer = "".join(fragments)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(answer))))), len(answer)]
    whole = split(form, [answer])
    assert split(form, [answer[a:b] for a, b in itertools.pairwise(cuts)]) == whole
    assert split(form, [*answer, ""]) == whole
    if not (whole[2] or answer.lstrip().startswith("<think>")):
        assert whole[1] == answer


def test_arguments_are_sent_before_their_call_has_ended():
    message = GenerateResponse(text='<tool_call>{"name": "f", "arguments": {"a": "lo')
    OutputParser(ParserConfig("no", FORMATS["hermes"])).split(message, last=False)
    assert [(it.name, it.arguments) for it in message.tool_calls] == [("f", '{"a": "lo')]


def test_thinking_that_the_prompt_began_needs_no_opener():
    assert split("hermes", ["a\n</think>\nb"], "begun") == ("a", "b", [])


def test_reasoning_that_the_client_began_keeps_its_leading_space():
    rest = GenerateResponse(text=" is")
    OutputParser(ParserConfig("begun", mid_thought=True)).split(rest, last=True)
    assert rest.reasoning == " is"


def test_a_resumed_answer_may_begin_with_a_later_call():
    parts = [{"index": 1, "id": "c", "name": "f", "arguments": "{"}, {"index": 1, "arguments": "}"}]
    (choice,) = Completion.of(GenerateResponse(tool_calls=[it]) for it in parts).choices
    assert [(it.index, it.name, it.arguments) for it in choice.tool_calls] == [(1, "f", "{}")]


def test_single_call_keeps_only_the_first_call():
    assert split("mistral", [f"[TOOL_CALLS][{F},{G}]"], single=True) == ("", "", BOTH[:1])


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("", "hermes"),
        ("<tool_call>", "hermes"),
        ("ipython", "llama3_json"),
        ("[TOOL_CALLS]", "mistral"),
    ],
)
def test_the_format_follows_the_template(template, name):
    assert choose_tool_format("auto", template) == FORMATS[name]
