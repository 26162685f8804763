"""Set KVRELAY_TEST_TEMPLATES to a folder of *.jinja files to try real models' templates too."""

import json
import os
import random
import re
from pathlib import Path

import pytest

from common.errors import RequestFailure
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat import renderer
from prefill_server.chat.messages import template_messages, template_tools
from prefill_server.chat.tool_formats import HERMES, MISTRAL_CALL_ID, QWEN3_CODER
from tests.models import TEMPLATE, byte_tokenizer
from tests.prefill_server.chat.chats import (
    ANSWER,
    ASK,
    CONVERSATIONS,
    TIDES,
    TOOLS,
    USER,
    calls,
    missing_words,
    result,
    say,
)
from tests.prefill_server.chat.templates import CALLS, FORMATS, HABITS, turns

FOLDER = os.environ.get("KVRELAY_TEST_TEMPLATES")
REAL = {str(it): it.read_text() for it in sorted(Path(FOLDER).rglob("*.jinja"))} if FOLDER else {}
SOURCES = HABITS | {name: turns(call) for name, call in CALLS.items()} | REAL
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "tool_calls": [{"id": "c1", "name": "now", "arguments": '{"a":1}'}]},
    {"role": "tool", "tool_call_id": "c1", "content": "noon"},
]


def render(template, **fields):
    chat = pb.Chat(**fields)
    return template.render(chat, template_messages(chat))


@pytest.mark.parametrize("name", SOURCES)
def test_every_part_of_every_conversation_reaches_the_prompt(chat_template, name):
    template = chat_template(SOURCES[name])
    for title, chat in CONVERSATIONS.items():
        assert not missing_words(chat, render(template, **chat)), title


@pytest.mark.parametrize("name", HABITS)
def test_messages_in_any_order_reach_the_prompt(chat_template, name):
    template, source = chat_template(HABITS[name]), random.Random(name)

    def any_message(at):
        spoken = [say(role, at) for role in ("system", "developer", "user", "assistant")]
        two_calls = calls(f"A{at}", f"B{at}", text=f"WordT{at}")
        return source.choice(
            [*spoken, {"role": "user"}, calls(f"A{at}"), two_calls, result(f"A{at - 1}")]
        )

    for _ in range(40):
        messages = [any_message(at) for at in range(source.randint(1, 7))]
        chat = {"messages": messages, "tools": [TIDES] * source.randint(0, 1)}
        assert not missing_words(chat, render(template, **chat)), chat


@pytest.mark.parametrize("name", HABITS)
def test_a_conversation_that_the_template_keeps_is_rendered_as_transformers_does(
    chat_template, name
):
    template, library = chat_template(HABITS[name]), byte_tokenizer()
    library.chat_template = HABITS[name]
    for title, fields in CONVERSATIONS.items():
        chat = pb.Chat(**fields)
        try:
            truth = library.apply_chat_template(
                template_messages(chat),
                tools=template_tools(chat) or None,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception:
            continue
        has_calls = any(turn.tool_calls for turn in chat.messages)
        if "developer" in title or (has_calls and "tool_calls" not in str(HABITS[name])):
            continue  # The next tests cover these.
        if not missing_words(fields, truth) and (not has_calls or truth.count("tide_table") > 1):
            assert render(template, **fields) == truth, title


@pytest.mark.parametrize("text", ["So far", "So far ", ""])
@pytest.mark.parametrize("spelling", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_a_message_is_continued_as_transformers_does(chat_template, text, spelling):
    source, messages = turns(text=spelling), [USER, {"role": "assistant", "content": text}]
    truth = byte_tokenizer().apply_chat_template(
        messages, chat_template=source, continue_final_message=True, tokenize=False
    )
    assert render(chat_template(source), messages=messages, ending="CHAT_ENDING_CONTINUE") == truth


@pytest.mark.parametrize(
    ("habit", "conversation", "expected"),
    [
        ("takes everything", "developer", "<system>D</><user>U</>"),
        ("has no system role", "a dialogue", "<user>S\n\nU</><assistant>A</><user>L</>"),
        (
            "system only first",
            "a late system message",
            "<system>S</><user>U</><assistant>A</><user>T\n\nL</>",
        ),
        ("strict turns", "repeated roles", "<user>U\n\nV</><assistant>A\n\nB</><user>L</>"),
        (
            "strict turns",
            "a question after a result",
            '"P"}}\n</tool_call></><user><tool_response>\nResultP\n</tool_response>\n\nL</>',
        ),
        (
            "strict turns around tool use",
            "a question after a result",
            "<tool>ResultP</><assistant></><user>L</>",
        ),
        (
            "one call a turn",
            "parallel calls",
            '"Q"}}</tool_call></><tool>ResultQ</><assistant><tool_call>{"name": "tide_table", '
            '"arguments": {"port": "P"}}</tool_call></><tool>ResultP</>',
        ),
        ("calls need null content", "a result", 'tide_table{"port": "P"}</><tool>ResultP</>'),
        ("arguments as items", "broken arguments", 'arguments={"port": "P</><tool>ResultP</>'),
        (
            "drops text beside calls",
            "text beside calls",
            '<assistant>Text\n<tool_call>\n{"name": "tide_table", "arguments": {"port": "P"}}\n'
            "</tool_call></><tool>ResultP</><assistant>A</><user>L</>",
        ),
    ],
)
def test_a_conversation_is_changed_no_more_than_needed(
    chat_template, habit, conversation, expected
):
    prompt = render(chat_template(HABITS[habit]), **CONVERSATIONS[conversation])
    assert re.sub(r"Word| is here\.", "", prompt).endswith(expected + "<assistant>")


def test_a_template_that_knows_the_developer_role_gets_it(chat_template):
    source = turns(text="{{ '(rules)' if m.role == 'developer' }}{{ m.content }}")
    assert "<developer>(rules)WordD" in render(chat_template(source), **CONVERSATIONS["developer"])


def test_shortened_ids_still_pair_calls_with_results_and_never_change(chat_template):
    template, chat = chat_template(HABITS["nine-character ids"]), CONVERSATIONS["parallel calls"]
    prompt = render(template, **chat)
    first, second = re.findall(r"(\w{9})<tool_call>", prompt)
    assert first != second and f"{first}WordResultP" in prompt and f"{second}WordResultQ" in prompt
    assert render(template, **chat) == prompt


def test_merged_messages_keep_their_images_in_order(chat_template):
    parts = "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
    source = turns(check="m.role != loop.cycle('user', 'assistant')", text=parts)
    picture = {"role": "user", "parts": [{"image": b"1"}, {"text": "this"}]}
    messages = [{"role": "system", "content": "Look"}, picture, picture]
    prompt = render(chat_template(source), messages=messages)
    assert prompt == "<user>Look\n\n<image>this\n\n<image>this</><assistant>"


def test_a_template_gets_tools_calls_and_variables_as_data(chat_template):
    call = "{{ c.function.name }}{{ c.function.arguments | items | list }}"
    template = chat_template(turns(call, text="{{ m.content }}{{ m.tool_call_id }}") + "{{ mood }}")
    chat = {"messages": HISTORY, "tools": TOOLS, "template_kwargs": '{"mood": "calm"}'}
    rest = "<system>Be brief.</><assistant>now[('a', 1)]</><tool>noonc1</><assistant>calm"
    tools, _, after = render(template, **chat).removeprefix("<tools>").partition("</>")
    assert (json.loads(tools)[0]["function"]["parameters"]["required"], after) == (["colour"], rest)
    assert render(template, **chat, tool_choice="TOOL_CHOICE_NONE") == rest


def test_a_variable_can_turn_on_a_templates_own_tool_support(chat_template):
    template = chat_template(turns(head="{{ tools | tojson if agent }}"))
    assert render(template, messages=ASK, tools=TOOLS, template_kwargs='{"agent": 1}')[:2] == "[{"


@pytest.mark.parametrize(("flag", "name"), [("auto", "hermes"), ("deepseek_v31", "deepseek_v31")])
def test_deepseek_is_asked_for_its_own_markers_only_under_the_flag(chat_template, flag, name):
    template = chat_template(turns(CALLS["deepseek_v31"], head=""), flag)
    assert f"in this form:\n{FORMATS[name].opener}" in render(template, messages=ASK, tools=TOOLS)


def test_a_template_without_tools_still_shows_them_and_the_calls(chat_template):
    text = render(chat_template(TEMPLATE), messages=HISTORY, tools=TOOLS)
    assert text.startswith("<s>[system]Be brief.\n\nYou can call") and "grün" in text
    call = '<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>'
    assert text.endswith(f"[assistant]{call}[tool]noon[assistant]")


def test_a_message_that_cannot_be_kept_is_named_though_its_text_is_in_the_prompt(chat_template):
    messages = [USER, USER | {"role": "narrator"}]
    with pytest.raises(RequestFailure, match=r"leaves out the text of message 1 \(role 'narrator"):
        render(chat_template(HABITS["drops other roles"]), messages=messages)


def test_a_template_that_rescans_the_conversation_is_stopped(chat_template, monkeypatch):
    rescan = (
        "{% for a in messages %}{% for b in messages if b.role == a.role %}{% endfor %}{% endfor %}"
    )
    template = chat_template(turns(text=rescan + "{{ m.content }}"))
    monkeypatch.setattr(renderer, "MAX_RENDER_S", 0.01)
    with pytest.raises(RequestFailure, match="takes over"):
        render(template, messages=[USER, ANSWER] * 500)  # a billion steps


def test_a_template_that_repeats_the_tools_is_stopped(chat_template):
    template = chat_template(turns(text="{{ tools[0].function if tools }}{{ m.content }}"))
    with pytest.raises(RequestFailure, match="writes over 20,000,000 characters"):
        render(
            template, messages=[say("user", "U")] * 50, tools=[TIDES | {"description": "x" * 10**6}]
        )


@pytest.mark.parametrize("name", CALLS)
def test_the_format_is_the_one_in_which_the_template_writes_calls(chat_template, name):
    misleading = "{# <tool_call> [TOOL_CALLS] ipython #}"
    assert chat_template(misleading + turns(CALLS[name])).tool_format == FORMATS[name]


def test_the_format_may_show_only_in_the_instructions(chat_template):
    head = "{% if tools %}{{ tools }} Write <tool_call>\n<function=NAME>{% endif %}"
    assert chat_template(turns("", head=head)).tool_format == QWEN3_CODER


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{{ c.function.name }}({{ c.function.arguments }})",
        "<use>{{ c.function | tojson }}",
    ],
)
def test_an_unknown_format_is_named_and_not_taken_for_hermes(chat_template, caplog, call):
    assert chat_template(turns(call)).tool_format is None
    assert "format is unknown" in caplog.text and f"as '{call[:5]}" in caplog.text


def test_the_flag_overrides_the_format_but_keeps_the_templates_variant(chat_template):
    source = turns(CALLS["mistral call_id"])
    assert chat_template(source, "hermes").tool_format == HERMES
    assert chat_template(source, "mistral").tool_format == MISTRAL_CALL_ID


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
def test_a_bad_conversation_is_refused_by_name(chat_template, chat, words):
    with pytest.raises(RequestFailure, match=words):
        render(chat_template(TEMPLATE), messages=ASK, **chat)


def with_tool(template, schema):
    return render(template, messages=ASK, tools=[{"name": "f", "parameters": json.dumps(schema)}])


def test_a_parameter_named_like_a_keyword_reaches_the_prompt(chat_template):
    skips_type = (
        "{% for tool in tools or [] %}Own: {{ tool.function.name }} {{ tool.function.description }}"
        "{% for name, it in tool.function.parameters.properties.items() if name != 'type' %}"
        " {{ name }} {{ it.description }}{% endfor %}{% endfor %}"
    )
    template, described = chat_template(skips_type + turns()), {"description": "WordKind"}
    assert "Own: f" in with_tool(template, {"properties": {"title": described}})
    assert "WordKind" in with_tool(template, {"properties": {"type": described}})


def test_walking_a_schema_counts_towards_the_render_time(chat_template, monkeypatch):
    template = chat_template(
        "{% macro walk(it) %}{% if it %}{% set _ = walk(it.inner) ~ walk(it.inner) %}{% endif %}"
        "{% endmacro %}{% for tool in tools or [] %}{{ tool | tojson }}"
        "{{ walk(tool.function.parameters) }}{% endfor %}" + turns()
    )
    monkeypatch.setattr(renderer, "MAX_RENDER_S", 0.05)
    with pytest.raises(RequestFailure, match="takes over"):
        with_tool(template, json.loads('{"inner":' * 40 + "{}" + "}" * 40))
