"""Finds what a template leaves out, by rendering a conversation whose every part is tagged.

Searching the real prompt would not do: templates trim and escape text, and a short text such as
"42" may be there by chance.
"""

import re
from typing import Any

from prefill_server.chat.messages import Content, Conversation, TemplateMessage
from prefill_server.chat.renderer import ChatError

TAG = re.compile(r"zq\d+qz")
KEPT_CHARACTERS = 200  # of each text, for templates that look at how a message starts
# Some templates take a parameter with one of these names for a keyword of the schema, and skip it.
KEYWORDS = {"description", "enum", "items", "nullable", "properties", "required", "title", "type"}
INDIRECT_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}


class TaggedConversation:
    """Has the original's shape. Each text, call and tool in it carries a tag of its own."""

    def __init__(self, original: Conversation) -> None:
        self._places: list[str] = []
        self._controls: dict[str, str] = {}  # A tag here must appear only if its control does.
        self.conversation = Conversation(
            [self._message(it, f"message {at}") for at, it in enumerate(original.messages)],
            [self._tool(tool, f"tool {at}") for at, tool in enumerate(original.tools or ())],
        )

    def check(self, prompt: str) -> None:
        """Raises an error that names the first part that the rendered `prompt` lacks."""
        found = set(TAG.findall(prompt))
        for number, place in enumerate(self._places):
            control = self._controls.get(tag := f"zq{number}qz")
            if tag not in found and (not control or control in found):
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
        function, of_parameters = tool["function"], f"the parameters of {place}"
        schema = self._keyword_names(function["parameters"], of_parameters)
        if INDIRECT_KEYWORDS & schema.keys():  # Only a template that shows it all shows these.
            schema = schema | {"$comment": self._tag(of_parameters)}
        if isinstance(properties := schema.get("properties"), dict) and properties:
            extra = {self._tag(of_parameters): {"type": "string", "description": ""}}
            schema = schema | {"properties": properties | extra}
        tagged = {
            "name": self._text(function["name"], place),
            "description": self._text(function["description"], f"the description of {place}"),
            "parameters": schema,
        }
        return tool | {"function": tagged}

    def _keyword_names(self, schema: Any, place: str) -> Any:
        """Tags the description of each parameter that is named like a keyword, at any depth.

        A template may show no description there, so an ordinary parameter serves as the control.
        """
        if not isinstance(schema, dict):
            return schema
        if "items" in schema:
            schema = schema | {"items": self._keyword_names(schema["items"], place)}
        if not isinstance(properties := schema.get("properties"), dict):
            return schema
        tagged = {name: self._keyword_names(it, place) for name, it in properties.items()}
        if names := [it for it in tagged if it in KEYWORDS and isinstance(tagged[it], dict)]:
            control = self._tag(place)
            self._controls[control] = control
            tagged[f"control{len(self._places)}"] = {"type": "string", "description": control}
            for name in names:
                self._controls[tag := self._tag(place)] = control
                tagged[name] = tagged[name] | {"description": tag}
        return schema | {"properties": tagged}
