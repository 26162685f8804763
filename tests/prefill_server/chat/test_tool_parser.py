import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.completion import Completion
from kvrelay.v1.inference_pb2 import GenerateResponse
from prefill_server.chat.tool_parser import OutputParser, ParserConfig
from tests.prefill_server.chat.templates import FORMATS, deepseek

AWKWARD = json.dumps({"q": 'a } " \\ </tool_call> é', "deep": {"list": [1, {}]}})
F, G = f'{{"name": "f", "arguments": {AWKWARD}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", AWKWARD), ("g", "{}")]
TYPES = {"q": {"type": "string"}, "n": {"type": "integer"}}
TOOLS = {"f": {"properties": TYPES}, "g": {}}
XML = "<tool_call>\n<function=f>\n<parameter=q>\n%s</function>\n</tool_call>"
GLM = "<tool_call>f\n<arg_key>q</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>"
V3 = deepseek("<call begin>function<sep>%s\n```json\n%s\n```<call end>")
V31 = deepseek("<call begin>%s<sep>%s<call end>")
SECTION = deepseek("<calls begin>%s<calls end>")


def f(**arguments):
    return [("f", json.dumps(arguments))]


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
    ("mistral list", f"[TOOL_CALLS] [{F}, {G}]", "", "", BOTH),
    ("mistral list", f"[TOOL_CALLS][{F}}}, {G}]", "", "", BOTH),
    ("mistral list", f"Hm.[TOOL_CALLS]f[ARGS]{AWKWARD}[TOOL_CALLS]g{{}}", "", "Hm.", BOTH),
    ("mistral list", "[TOOL_CALLS] no call [1]", "", "[TOOL_CALLS] no call [1]", []),
    (
        "mistral call_id",
        f"[TOOL_CALLS]f[CALL_ID]abc123xyz[ARGS]{AWKWARD}[TOOL_CALLS]g[ARGS]{{}}",
        "",
        "",
        BOTH,
    ),
    ("mistral call_id", "[TOOL_CALLS]f[CALL_ID]abc", "", "[TOOL_CALLS]f[CALL_ID]abc", []),
    (
        "qwen3_coder",
        "<think>a</think>b\n\n" + XML % "1\n</parameter>\n" + "\nc",
        "a",
        "b\nc",
        f(q="1"),
    ),
    ("qwen3_coder", XML % "\n a\n\n</parameter>\n", "", "", f(q="\n a\n")),
    ("qwen3_coder", XML % "</parameter>\n", "", "", f(q="")),
    (
        "qwen3_coder",
        XML % "a</parameter> b\n<parameter=z>\n</parameter>",
        "",
        "",
        f(q="a</parameter> b\n<parameter=z>"),
    ),
    ("qwen3_coder", XML % "a\n<parameter=n>\n2\n", "", "", f(q="a", n=2)),
    (
        "qwen3_coder",
        "<function=f><parameter=n>2</parameter></function>\n</tool_call>",
        "",
        "",
        f(n=2),
    ),
    (
        "qwen3_coder",
        "Type <function=sin> or <tool_call> x",
        "",
        "Type <function=sin> or <tool_call> x",
        [],
    ),
    ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=q>\ncut", "", "", [("f", '{"q": "cut')]),
    ("qwen3_coder", "<tool_call><function=f><parameter=q\nx", "", "<parameter=q\nx", [("f", "{")]),
    ("qwen3_coder", f"<tool_call>{G}</tool_call>", "", "", BOTH[1:]),
    (
        "glm45",
        "\n<think>a</think>\n" + GLM % " 1\n" + "\n<tool_call>g\n</tool_call>",
        "a",
        "",
        f(q=" 1\n") + BOTH[1:],
    ),
    ("glm45", GLM % "a</arg_value>b</tool_call>", "", "", f(q="a</arg_value>b</tool_call>")),
    (
        "glm47",
        "<tool_call>g</tool_call><tool_call>f<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>",
        "",
        "",
        BOTH[1:] + f(n=2),
    ),
    ("glm45", "<tool_call>is a tag</tool_call>", "", "<tool_call>is a tag</tool_call>", []),
    ("deepseek_v3", "Hm." + SECTION % "\n".join(V3 % it for it in BOTH), "", "Hm.", BOTH),
    ("deepseek_v31", SECTION % "".join(V31 % it for it in BOTH), "", "", BOTH),
    (
        "deepseek_v31",
        SECTION % (V31 % ("function", "{}") + V31 % ("g", "")),
        "",
        "",
        [("function", "{}"), *BOTH[1:]],
    ),
    ("deepseek_v3", f"<tool_call>\n{G}\n</tool_call>", "", "", BOTH[1:]),
    ("deepseek_v31", SECTION % "nothing", "", SECTION % "nothing", []),
]
FRAGMENTS = [
    "<think>",
    "</think>",
    F,
    G,
    '{"name": "f", "arguments": ',
    "<tool_call>\n<function=f>\n<parameter=q>\n",
    "<tool_call>f<arg_key>n</arg_key><arg_value>",
    deepseek("<calls begin><call begin>f<sep>"),
    "\n<parameter=n>",
    "\n</function>",
    "```json",
    *sorted({marker for form in FORMATS.values() for marker in form.markers}),
    *'{}[]<>",;:\\ \nf',
]


def split(form, pieces, thinking="may", single=False):
    config = ParserConfig(
        thinking=thinking, tool_format=FORMATS[form], tools=TOOLS, single_call=single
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


@settings(max_examples=600, derandomize=True, deadline=None)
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
    assert split("mistral list", [f"[TOOL_CALLS][{F},{G}]"], single=True) == ("", "", BOTH[:1])


@pytest.mark.parametrize("form", FORMATS)
def test_calls_that_a_format_writes_are_read_back(form):
    arguments = {"q": ' 12\n"é" \\ <b>\n', "n": 12, "deep": {"list": [True, None, "}"]}}
    made = [{"name": "f", "arguments": arguments}, {"name": "g", "arguments": {}}]
    _, text, calls = split(form, list(FORMATS[form].write(made)))
    assert (text, [{"name": name, "arguments": json.loads(it)} for name, it in calls]) == ("", made)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": "array"}, "[{1}]", "[{1}]"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"type": {}, "anyOf": 1}, "[1]", [1]),
        ({}, "1.5", 1.5),
    ],
)
def test_a_value_between_tags_gets_its_type_from_the_schema(schema, written, value):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}}
    for form in (FORMATS["qwen3_coder"], FORMATS["glm45"]):
        response = GenerateResponse(text=form.write([{"name": "f", "arguments": {"x": written}}]))
        OutputParser(ParserConfig(tool_format=form, tools=tools)).split(response, last=True)
        assert response.tool_calls[0].arguments == json.dumps({"x": value})


def test_a_string_between_tags_is_sent_before_it_has_ended():
    message = GenerateResponse(text="<tool_call>\n<function=f>\n<parameter=q>\nlo\n</par")
    config = ParserConfig(tool_format=FORMATS["qwen3_coder"], tools=TOOLS)
    OutputParser(config).split(message, last=False)
    assert [(it.name, it.arguments) for it in message.tool_calls] == [("f", '{"q": "lo')]


def test_an_id_that_the_model_wrote_is_kept_unless_it_is_taken():
    ids = ["abc123xyz", "abc123xyz", "earlier00", "odd"]
    message = GenerateResponse(text="".join(f"[TOOL_CALLS]g[CALL_ID]{it}[ARGS]{{}}" for it in ids))
    config = ParserConfig(tool_format=FORMATS["mistral call_id"], earlier_call_ids={"earlier00"})
    OutputParser(config).split(message, last=True)
    first, *others = (call.id for call in message.tool_calls)
    assert first == ids[0] and [len(it) for it in others if it not in ids] == [9, 9, 9]
