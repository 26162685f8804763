"""A chat request's parser config, and the grammar that enforces its tool calls and schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from common.errors import invalid_field
from engine.structured_output.json_schema import JSON_STYLE, strip_annotations
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.template import json_object, offered_tools
from prefill_server.chat.tool_formats import ARGS, END_THINK, THINK, ToolFormat
from prefill_server.chat.tool_parser import ParserConfig
from serving.tokenizer import Tokenizer

PROMPT_TAIL_TOKENS = 8  # searched for a `<think>` or `</think>` that the template added
OPEN_ENDED_KEYWORDS = {
    "additionalProperties",
    "patternProperties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
}


def parser_config_and_grammar(
    message: pb.GenerateRequest, prompt: list[int], tokenizer: Tokenizer, tool_format: ToolFormat
) -> tuple[ParserConfig | None, str]:
    """Returns the output parser's config, and a Lark grammar that replaces the request's own.

    The config is None if there is nothing to parse, and the grammar is empty if none is needed.
    """
    chat, sampling = message.chat, message.sampling
    if not ((tools := offered_tools(chat)) or chat.separate_reasoning):
        return None, ""
    required = bool(chat.required_tool) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if sampling.HasField("regex") or sampling.HasField("grammar") or sampling.one_of:
        if required:
            raise invalid_field("a required tool call cannot go with a regex, grammar or one_of")
        return None, ""
    tail = tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:], keep_special=True).rstrip()
    just_opened = tail.endswith(THINK)
    begun = just_opened or _continues_thinking(chat)
    parser_config = ParserConfig(
        thinking="no" if not chat.separate_reasoning else "begun" if begun else "may",
        tool_format=tool_format if tools else None,
        tool_names={tool.name for tool in tools},
        single_call=chat.single_tool_call or bool(chat.required_tool),
        required=required,
        mid_thought=begun and not just_opened,
    )
    thinks = parser_config.thinking == "begun" or (
        parser_config.thinking == "may"
        and THINK in tokenizer.added
        and not tail.endswith(END_THINK)
    )
    if not (required or (sampling.HasField("json_schema") and (tools or thinks))):
        return parser_config, ""
    lark, bodies = _LarkBuilder(tokenizer.added), []
    if tools:
        bodies.append(
            lark.calls(_callable_tools(chat), tool_format, single=parser_config.single_call)
        )
    if not required:
        bodies.append(lark.json(json_object("sampling.json_schema", sampling.json_schema)))
    reasoning = lark.thinking(begun=parser_config.thinking == "begun") if thinks else ""
    return parser_config, "\n".join([f"start: {reasoning} ({' | '.join(bodies)})", *lark.rules])


def grammar_schemas(message: pb.GenerateRequest) -> Iterator[tuple[str, str]]:
    """The JSON schemas in the request's grammar, each after the field name for its errors."""
    for tool in _callable_tools(message.chat):
        yield f"chat.tools: the parameters of {tool.name[:100]!r}", tool.parameters or "{}"
    if message.sampling.json_schema:
        yield "sampling.json_schema", message.sampling.json_schema


def _callable_tools(chat: pb.Chat) -> list[pb.Tool]:
    return [tool for tool in offered_tools(chat) if chat.required_tool in ("", tool.name)]


def _continues_thinking(chat: pb.Chat) -> bool:
    if chat.ending != pb.CHAT_ENDING_CONTINUE or not chat.messages:
        return False
    last = chat.messages[-1]
    content = last.content + "".join(part.text for part in last.parts)
    return content.lstrip().startswith(THINK) and END_THINK not in content


class _LarkBuilder:
    """Builds a Lark grammar. Each method returns an expression and adds its rules to `rules`."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._added_tokens = added_tokens

    def json(self, schema: dict[str, Any]) -> str:
        text = json.dumps({"x-guidance": JSON_STYLE} | strip_annotations(schema))
        return self._rule(f"%json {text}")

    def thinking(self, begun: bool) -> str:
        if END_THINK in self._added_tokens:
            rest = f"/(?s:.*)/ {self._marker(END_THINK)}"
        else:
            rest = self._rule(f"/(?s:.*)/ {_quote(END_THINK)}", options="[lazy]")
        rest += r" /\n{1,2}/?"
        return rest if begun else f"({self._marker(THINK)} {rest})?"

    def calls(self, tools: Sequence[pb.Tool], tool_format: ToolFormat, single: bool) -> str:
        options, opener = [], self._marker(tool_format.opener)
        for tool in tools:
            arguments = self.json(_closed_schema(json_object("parameters", tool.parameters)))
            if tool_format.prefers_names:
                options.append(f"{_quote(tool.name)} {self._marker(ARGS)} {arguments}")
            else:
                head = f'{{"name": {_quote(tool.name)}, "{tool_format.arguments_key}": '
                options.append(f'{_quote(head)} {arguments} "}}"')
        call = self._rule(" | ".join(options))
        if tool_format.bare:  # Llama's templates accept only one call per message in the history.
            return call
        if tool_format.prefers_names:
            return f"({opener} {call}){'' if single else '+'}"
        if not tool_format.listed:
            call = self._rule(rf'{opener} "\n" {call} "\n" {self._marker(tool_format.closer)}')
        if not single:
            separator = _quote(", " if tool_format.listed else "\n")
            call = f"{call} ({separator} {call})*"
        return f'{opener} " "? "[" {call} "]"' if tool_format.listed else call

    def _marker(self, text: str) -> str:
        return f"<[{self._added_tokens[text]}]>" if text in self._added_tokens else _quote(text)

    def _rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"{(name := f'rule{len(self.rules)}')}{options}: {body}")
        return name


def _closed_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbids additional properties: JSON Schema allows them by default, but functions do not."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    plain = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and not OPEN_ENDED_KEYWORDS & set(schema)
    )
    if (
        plain
        and ("properties" in schema or not schema)
        and all(str(it) in properties for it in required)
    ):
        schema = schema | {"additionalProperties": False}
    return {"type": "object"} | schema


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
