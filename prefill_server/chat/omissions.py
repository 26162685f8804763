"""Finds what a template leaves out, by rendering a conversation whose every part is tagged.

Searching the real prompt would not do: templates trim and escape text, and a short text such as
"42" may be there by chance.
"""

import re
from typing import Any

from prefill_server.chat.messages import Content, Conversation, TemplateMessage
from prefill_server.chat.renderer import ChatError

TAG = re.compile(r"zq(\d+)qz")
KEPT_CHARACTERS = 200  # of each text, for templates that look at how a message starts


class TaggedConversation:
    """Has the original's shape. Each text, call and tool in it carries a tag of its own."""

    def __init__(self, original: Conversation) -> None:
        self._places: list[str] = []
        self.conversation = Conversation(
            [self._message(it, f"message {at}") for at, it in enumerate(original.messages)],
            [self._tool(tool, f"tool {at}") for at, tool in enumerate(original.tools or ())],
        )

    def check(self, prompt: str) -> None:
        """Raises an error that names the first part that the rendered `prompt` lacks."""
        found = set(TAG.findall(prompt))
        for number, place in enumerate(self._places):
            if str(number) not in found:
                raise ChatError(f"the chat template leaves out {place}")

    def _tag(self, place: str) -> str:
        self._places.append(place)
        return f"zq{len(self._places) - 1}qz"

    def _text(self, text: str, place: str) -> str:
        return text[:KEPT_CHARACTERS] + self._tag(place) if text.strip() else text

    def _message(self, message: TemplateMessage, place: str) -> TemplateMessage:
        place = f"{place} (role {message['role'][:100]!r})"
        tagged = message | {"content": self._content(message["content"], f"the text of {place}")}
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._call(it, f"a tool call of {place}") for it in calls]
        return tagged

    def _content(self, content: Content, place: str) -> Content:
        if isinstance(content, str):
            return self._text(content, place)
        return [
            it | {"text": self._text(it["text"], place)} if "text" in it else it for it in content
        ]

    def _call(self, call: dict[str, Any], place: str) -> dict[str, Any]:
        name, arguments = self._text(call["function"]["name"], place), call["function"]["arguments"]
        if isinstance(arguments, dict):
            arguments = arguments and arguments | {self._tag(place): self._tag(place)}
        elif isinstance(arguments, list):
            arguments = [self._tag(place)]
        else:
            arguments = self._tag(place)
        return call | {"function": {"name": name, "arguments": arguments}}

    def _tool(self, tool: dict[str, Any], place: str) -> dict[str, Any]:
        function, schema = tool["function"], tool["function"]["parameters"]
        if isinstance(properties := schema.get("properties"), dict) and properties:
            extra = {self._tag(f"the parameters of {place}"): {"type": "string", "description": ""}}
            schema = schema | {"properties": properties | extra}
        tagged = {
            "name": self._text(function["name"], place),
            "description": self._text(function["description"], f"the description of {place}"),
            "parameters": schema,
        }
        return tool | {"function": tagged}
