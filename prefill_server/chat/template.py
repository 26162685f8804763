"""A `Chat`, as the data that chat templates expect."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_formats import ToolFormat
from serving.tokenizer import ChatError, Tokenizer

Turn = dict[str, Any]

MAX_TOOLS = 512


def render(chat: pb.Chat, turns: list[Turn], tokenizer: Tokenizer, form: ToolFormat) -> str:
    """`turns` are the chat's own, after any of its session's."""
    if not chat.messages or not all(turn.role for turn in chat.messages):
        raise invalid_field("chat.messages needs at least one message, each with a role")
    tools, template = _tools(chat), tokenizer.chat_template
    if "developer" not in template:
        turns = [it | {"role": "system"} if it["role"] == "developer" else it for it in turns]
    if "tool_calls" not in template:
        turns = [_calls_as_text(turn, form) for turn in turns]
    if tools and "tools" not in template:
        turns, tools = _with_tools_described(turns, tools, form), []
    if tokenizer.wants_parts:
        turns = [turn | {"content": _parts(turn["content"])} for turn in turns]
    variables = json_object("chat.template_kwargs", chat.template_kwargs)
    try:
        return tokenizer.render_chat(
            turns,
            tools,
            variables,
            new_turn=chat.ending == pb.CHAT_ENDING_UNSPECIFIED,
            continued=chat.ending == pb.CHAT_ENDING_CONTINUE,
        )
    except ChatError as error:
        raise invalid_field(f"chat: {error}") from None


def turns_of(chat: pb.Chat) -> list[Turn]:
    turns = []
    for message in chat.messages:
        optional = {
            "tool_calls": [_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
            "name": message.name,
            "reasoning_content": message.reasoning,
        }
        given = {name: value for name, value in optional.items() if value}
        turns.append({"role": message.role, "content": _content(message), **given})
    return turns


def images_in(turns: Sequence[Turn]) -> list[bytes]:
    return [part["image"] for turn in turns for part in _parts(turn["content"]) if "image" in part]


def json_object(field: str, text: str) -> dict[str, Any]:
    try:
        if isinstance(value := from_json(text or "{}", allow_inf_nan=False), dict):
            return value
    except ValueError as error:
        raise invalid_field(f"{field} must be a JSON object: {error}") from None
    raise invalid_field(f"{field} must be a JSON object")


def offered_tools(chat: pb.Chat) -> Sequence[pb.Tool]:
    return () if chat.tool_choice == pb.TOOL_CHOICE_NONE and not chat.required_tool else chat.tools


def _tools(chat: pb.Chat) -> list[dict[str, Any]]:
    names = {tool.name for tool in chat.tools if tool.name}
    if not len(names) == len(chat.tools) <= MAX_TOOLS:
        raise invalid_field(f"chat.tools must be at most {MAX_TOOLS}, each with a name of its own")
    if chat.required_tool and chat.required_tool not in names:
        raise invalid_field(f"the required tool {chat.required_tool[:100]!r} is not in chat.tools")
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not names:
        raise invalid_field("a tool call is required, but chat.tools is empty")
    tools = []
    for tool in offered_tools(chat):
        schema = json_object(f"the parameters of the tool {tool.name[:100]!r}", tool.parameters)
        function = {
            "name": tool.name,
            "description": tool.description,
            "parameters": schema or {"type": "object", "properties": {}},
        }
        tools.append({"type": "function", "function": function})
    return tools


def _content(message: pb.ChatMessage) -> str | list[dict[str, Any]]:
    """Plain text unless it has an image, since most templates take nothing else."""
    parts = [pb.ContentPart(text=message.content)] * bool(message.content) + list(message.parts)
    if not any(part.HasField("image") for part in parts):
        return "\n".join(part.text for part in parts)
    kinds = [part.WhichOneof("kind") or "text" for part in parts]
    return [
        {"type": kind, kind: getattr(part, kind)} for kind, part in zip(kinds, parts, strict=True)
    ]


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _followed_by(content: str | list[dict[str, Any]], text: str, gap: str) -> Any:
    if isinstance(content, str):
        return gap.join(filter(None, [content, text]))
    return content + _parts(gap + text)


def _call(call: pb.ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments or "{}")
    except ValueError:  # The model wrote them so, and the conversation must be able to go on.
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _calls_as_text(turn: Turn, form: ToolFormat) -> Turn:
    if not (calls := [call["function"] for call in turn.get("tool_calls", ())]):
        return turn
    lines = "\n".join(_written(call["name"], call["arguments"], form) for call in calls)
    return {"role": turn["role"], "content": _followed_by(turn["content"], lines, "\n")}


def _with_tools_described(turns: list[Turn], tools: list[Any], form: ToolFormat) -> list[Turn]:
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, answer in this form:",
        _written("its name", {"a parameter": "its value"}, form),
    ]
    before, *rest = turns if turns[0]["role"] == "system" else [{"content": ""}, *turns]
    content = _followed_by(before["content"], "\n".join(lines), "\n\n")
    return [{"role": "system", "content": content}, *rest]


def _written(name: str, arguments: object, form: ToolFormat) -> str:
    call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
    if form.listed:
        return f"{form.opener}[{call}]"
    return call if form.bare else f"{form.opener}\n{call}\n{form.closer}"
