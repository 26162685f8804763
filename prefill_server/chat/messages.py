"""Converts a `Chat` to the messages and tools that chat templates expect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb

TemplateMessage = dict[str, Any]
Content = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[TemplateMessage]
    tools: Sequence[dict[str, Any]] | None = None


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


def template_tools(chat: pb.Chat) -> list[dict[str, Any]]:
    names = {tool.name for tool in chat.tools if tool.name}
    if len(names) < len(chat.tools):
        raise invalid_field("each of chat.tools must have a name of its own")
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


def offered_tools(chat: pb.Chat) -> Sequence[pb.Tool]:
    return () if chat.tool_choice == pb.TOOL_CHOICE_NONE and not chat.required_tool else chat.tools


def images_in(turns: Sequence[TemplateMessage]) -> list[bytes]:
    return [it["image"] for turn in turns for it in as_parts(turn["content"]) if "image" in it]


def as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def json_object(field: str, text: str) -> dict[str, Any]:
    try:
        if isinstance(value := from_json(text or "{}", allow_inf_nan=False), dict):
            return value
    except ValueError as error:
        raise invalid_field(f"{field} must be a JSON object: {error}") from None
    raise invalid_field(f"{field} must be a JSON object")


def _content(message: pb.ChatMessage) -> Content:
    """A plain string unless the message has an image, since most templates take only strings."""
    parts = [pb.ContentPart(text=message.content)] * bool(message.content) + list(message.parts)
    if not any(part.HasField("image") for part in parts):
        return "\n".join(part.text for part in parts)
    kinds = [part.WhichOneof("kind") or "text" for part in parts]
    return [
        {"type": kind, kind: getattr(part, kind)} for kind, part in zip(kinds, parts, strict=True)
    ]


def _call(call: pb.ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments or "{}")
    except ValueError:  # The model may have written invalid JSON, and the chat must still go on.
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
