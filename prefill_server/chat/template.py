"""Converts a `Chat` to the messages and tools that chat templates expect, and renders it."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_formats import ToolFormat
from serving.tokenizer import ChatError, Tokenizer

TemplateMessage = dict[str, Any]

MAX_TOOLS = 512


def render(
    chat: pb.Chat, turns: list[TemplateMessage], tokenizer: Tokenizer, tool_format: ToolFormat
) -> str:
    """Applies the chat template to `turns`: the session's history, then the chat's messages."""
    if not chat.messages or not all(turn.role for turn in chat.messages):
        raise invalid_field("chat.messages needs at least one message, each with a role")
    tools, template = _tools(chat), tokenizer.chat_template
    if "developer" not in template:
        turns = [it | {"role": "system"} if it["role"] == "developer" else it for it in turns]
    if "tool_calls" not in template:
        turns = [_calls_as_text(turn, tool_format) for turn in turns]
    if tools and "tools" not in template:
        turns, tools = _with_tools_described(turns, tools=tools, tool_format=tool_format), []
    if tokenizer.content_as_parts:
        turns = [turn | {"content": _parts(turn["content"])} for turn in turns]
    variables = json_object("chat.template_kwargs", chat.template_kwargs)
    try:
        return tokenizer.render_chat(
            turns,
            tools=tools,
            variables=variables,
            add_generation_prompt=chat.ending == pb.CHAT_ENDING_UNSPECIFIED,
            continue_final_message=chat.ending == pb.CHAT_ENDING_CONTINUE,
        )
    except ChatError as error:
        raise invalid_field(f"chat: {error}") from None


def template_messages(chat: pb.Chat) -> list[TemplateMessage]:
    turns = []
    for message in chat.messages:
        optional = {
            "tool_calls": [_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
            "name": message.name,
            "reasoning_content": message.reasoning,
        }
        present = {name: value for name, value in optional.items() if value}
        turns.append({"role": message.role, "content": _content(message), **present})
    return turns


def images_in(turns: Sequence[TemplateMessage]) -> list[bytes]:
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
    """A plain string unless the message has an image, since most templates take only strings."""
    parts = [pb.ContentPart(text=message.content)] * bool(message.content) + list(message.parts)
    if not any(part.HasField("image") for part in parts):
        return "\n".join(part.text for part in parts)
    kinds = [part.WhichOneof("kind") or "text" for part in parts]
    return [
        {"type": kind, kind: getattr(part, kind)} for kind, part in zip(kinds, parts, strict=True)
    ]


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _append_text(content: str | list[dict[str, Any]], text: str, separator: str) -> Any:
    if isinstance(content, str):
        return separator.join(filter(None, [content, text]))
    return content + _parts(separator + text)


def _call(call: pb.ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments or "{}")
    except ValueError:  # The model may have written invalid JSON, and the chat must still go on.
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _calls_as_text(turn: TemplateMessage, tool_format: ToolFormat) -> TemplateMessage:
    if not (calls := [call["function"] for call in turn.get("tool_calls", ())]):
        return turn
    lines = "\n".join(
        _format_call(call["name"], arguments=call["arguments"], tool_format=tool_format)
        for call in calls
    )
    return {"role": turn["role"], "content": _append_text(turn["content"], lines, separator="\n")}


def _with_tools_described(
    turns: list[TemplateMessage], tools: list[Any], tool_format: ToolFormat
) -> list[TemplateMessage]:
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, answer in this form:",
        _format_call("its name", arguments={"a parameter": "its value"}, tool_format=tool_format),
    ]
    system, *rest = turns if turns[0]["role"] == "system" else [{"content": ""}, *turns]
    content = _append_text(system["content"], "\n".join(lines), separator="\n\n")
    return [{"role": "system", "content": content}, *rest]


def _format_call(name: str, arguments: object, tool_format: ToolFormat) -> str:
    call = json.dumps({"name": name, tool_format.arguments_key: arguments}, ensure_ascii=False)
    if tool_format.listed:
        return f"{tool_format.opener}[{call}]"
    return call if tool_format.bare else f"{tool_format.opener}\n{call}\n{tool_format.closer}"
