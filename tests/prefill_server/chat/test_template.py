import pytest

from common.errors import RequestFailure
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.template import render, template_messages
from prefill_server.chat.tool_formats import FORMATS
from serving.tokenizer import Tokenizer
from tests.prefill_server.chat.chats import ASK, TOOLS

HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "tool_calls": [{"id": "c1", "name": "now", "arguments": '{"a":1}'}]},
    {"role": "tool", "tool_call_id": "c1", "content": "noon"},
]


def rendered(tiny, template, **chat):
    message, tokenizer = pb.Chat(**chat), Tokenizer(tiny, template)
    return render(
        message,
        turns=template_messages(message),
        tokenizer=tokenizer,
        tool_format=FORMATS["hermes"],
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
