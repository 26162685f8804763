import pytest
from google.protobuf.json_format import MessageToDict

from cli.generate.requests import Defaults, parse_request
from kvrelay.v1.inference_pb2 import GenerateRequest

HI = [{"role": "user", "content": "Hi"}]
NO_DEFAULTS = Defaults({})


@pytest.mark.parametrize("snake_case", [False, True])
def test_proto_json_is_read_as_it_is(snake_case):
    request = GenerateRequest(
        chat={"messages": HI, "tools": [{"name": "f"}], "tool_choice": "TOOL_CHOICE_NONE"},
        sampling={"seed": 2**62, "logit_bias": {5: -1}, "prompt_logprobs": {}, "stop": ["a"]},
        cache_retention=[{"priority": 9}],
        timeout_ms=5,
    )
    line = MessageToDict(request, preserving_proto_field_name=snake_case)
    assert parse_request(line, NO_DEFAULTS) == request


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ({"prompt": "a", "max_tokens": 8.0}, {"prompt": "a", "sampling": {"max_tokens": 8}}),
        ({"prompt": "", "stop": "ab"}, {"prompt": "", "sampling": {"stop": ["ab"]}}),
        ({"token_ids": [1, 2]}, {"token_ids": {"ids": [1, 2]}}),
        ({"token_ids": {"ids": [1]}}, {"token_ids": {"ids": [1]}}),
        ({"prompt": [1, 2]}, {"token_ids": {"ids": [1, 2]}}),
        ({"messages": []}, {"chat": {}}),
        ({"chat": HI}, {"chat": {"messages": HI}}),
        ({"messages": HI, "prompt": None, "sampling": {"n": None}}, {"chat": {"messages": HI}}),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
            {"chat": {"messages": HI}},
        ),
        (
            {"id": 1, "prompt": "a", "json_schema": {"const": None}, "logprobs": True},
            {"prompt": "a", "sampling": {"json_schema": '{"const": null}', "logprobs": 0}},
        ),
        (
            {"url": "/", "body": {"model": "m", "messages": HI, "max_completion_tokens": 3}},
            {"chat": {"messages": HI}, "sampling": {"max_tokens": 3}},
        ),
        (
            {
                "messages": HI,
                "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
                "tool_choice": "auto",
            },
            {"chat": {"messages": HI, "tools": [{"name": "f", "parameters": "{}"}]}},
        ),
        (
            {"messages": HI, "tool_choice": {"type": "function", "function": {"name": "f"}}},
            {"chat": {"messages": HI, "tool_choice": "TOOL_CHOICE_REQUIRED", "required_tool": "f"}},
        ),
        (
            {"prompt": "a", "response_format": {"type": "json_object"}},
            {"prompt": "a", "sampling": {"json_schema": '{"type": "object"}'}},
        ),
        (
            {
                "prompt": "a",
                "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
            },
            {"prompt": "a", "sampling": {"json_schema": "{}"}},
        ),
        ({"prompt": "a", "logprobs": False, "top_logprobs": 0}, {"prompt": "a"}),
        (
            {"messages": [HI[0] | {"annotations": []}], "parallel_tool_calls": False},
            {"chat": {"messages": HI, "single_tool_call": True}},
        ),
    ],
)
def test_the_usual_flat_forms_are_taken(line, fields):
    assert parse_request(line, NO_DEFAULTS) == GenerateRequest(**{"sampling": {}} | fields)


def test_a_line_wins_over_the_defaults_field_by_field():
    defaults = Defaults({"sampling": {"seed": 1, "top_k": 2, "stop": ["a"]}, "adapter": "x"}, "Be")
    line = {"messages": HI, "sampling": {"seed": 0}, "top_k": None, "stop": [], "adapter": ""}
    request = parse_request(line, defaults)
    assert request == GenerateRequest(
        chat={"messages": [{"role": "system", "content": "Be"}, *HI]},
        sampling={"seed": 0, "top_k": 2},
    )
    own = [{"role": "system", "content": "Mine"}, *HI]
    assert len(parse_request({"messages": own}, defaults).chat.messages) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"max_tokens": 1}, "it needs one of prompt"),
        ({"promt": "a"}, "unknown field promt; did you mean prompt?"),
        ({"sampling": {"temprature": 1}}, "sampling.temprature; did you mean temperature?"),
        ({"messages": [{"contnt": ""}]}, "messages[0].contnt; did you mean content?"),
        ({"prompt": "a", "messages": HI}, "messages cannot go with prompt"),
        ({"messages": HI, "token_ids": [1]}, "token_ids cannot go with chat"),
        ({"n": 1, "sampling": {"n": 2}}, "n and sampling.n are the same field"),
        ({"max_tokens": 1.5}, "max_tokens must be a whole number"),
        ({"max_tokens": 2**40}, "of 32 bits"),
        ({"temperature": True}, "temperature must be a number, not true"),
        ({"temperature": 10**400}, "temperature must be a number"),
        ({"prompt": ["a", "b"]}, "prompt must be valid text"),
        ({"prompt": "\ud800"}, "prompt must be valid text"),
        ({"token_ids": [1, None]}, "token_ids must be a list"),
        ({"messages": "Hi"}, "messages[0] must be an object"),
        ({"sampling": 3}, "sampling must be an object"),
        ({"logit_bias": {"word": 1}}, "from token ids to numbers"),
        ({"tool_choice": {}}, "must name a function"),
        ({"tool_choice": "any"}, "one of TOOL_CHOICE_"),
        ({"logprobs": False, "top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "a json_schema with a schema"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "keep one"),
    ],
)
def test_a_mistake_names_its_field(line, message):
    with pytest.raises(ValueError) as caught:
        parse_request(line, NO_DEFAULTS)
    assert message in str(caught.value)


def test_a_field_of_http_s_changes_how_no_other_is_read():
    turns = [{"role": "system", "parts": [{"text": "Be brief."}]}]
    line = {"messages": turns, "logprobs": 3, "tools": [{"name": "f"}], "max_new_tokens": 5}
    expected = parse_request(line, defaults := Defaults({"sampling": {"stop": ["."]}}, None))
    expected.sampling.keep_special_tokens = True
    request = parse_request(line | {"skip_special_tokens": False}, defaults)
    assert request == expected
