"""What the answer to a conversation may hold, and the grammar that holds the model to it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from common.errors import invalid_field
from engine.structured_output.json_schema import JSON_STYLE, without_notes
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.output_parser import ParserConfig
from prefill_server.chat.template import json_object, offered_tools
from prefill_server.chat.tool_formats import ARGS, END_THINK, THINK, ToolFormat
from serving.tokenizer import Tokenizer

LAST_TOKENS = 8  # of a prompt, in which a template may open or close the thinking
OPEN_ENDED = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


def expect(
    message: pb.GenerateRequest, prompt: list[int], tokenizer: Tokenizer, form: ToolFormat
) -> tuple[ParserConfig | None, str]:
    """The markup to look for, and a Lark grammar that replaces the request's own, if any."""
    chat, given = message.chat, message.sampling
    if not ((tools := offered_tools(chat)) or chat.separate_reasoning):
        return None, ""
    required = bool(chat.required_tool) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if given.HasField("regex") or given.HasField("grammar") or given.one_of:
        if required:
            raise invalid_field("a required tool call cannot go with a regex, grammar or one_of")
        return None, ""
    tail = tokenizer.decode(prompt[-LAST_TOKENS:], keep_special=True).rstrip()
    just_opened = tail.endswith(THINK)
    begun = just_opened or _continues_thinking(chat)
    parser_config = ParserConfig(
        "no" if not chat.separate_reasoning else "begun" if begun else "may",
        form if tools else None,
        {tool.name for tool in tools},
        chat.single_tool_call or bool(chat.required_tool),
        required,
        mid_thought=begun and not just_opened,
    )
    thinks = parser_config.thinking == "begun" or (
        parser_config.thinking == "may"
        and THINK in tokenizer.added
        and not tail.endswith(END_THINK)
    )
    if not (required or (given.HasField("json_schema") and (tools or thinks))):
        return parser_config, ""
    lark, bodies = _Lark(tokenizer.added), []
    if tools:
        bodies.append(lark.calls(_callable_tools(chat), form, parser_config.single_call))
    if not required:
        bodies.append(lark.json(json_object("sampling.json_schema", given.json_schema)))
    before = lark.thinking(begun=parser_config.thinking == "begun") if thinks else ""
    return parser_config, "\n".join([f"start: {before} ({' | '.join(bodies)})", *lark.rules])


def schemas_in(message: pb.GenerateRequest) -> Iterator[tuple[str, str]]:
    """Those that `expect` puts in its grammar, each with its name for an error."""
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
    said = last.content + "".join(part.text for part in last.parts)
    return said.lstrip().startswith(THINK) and END_THINK not in said


class _Lark:
    """Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._added = added_tokens

    def json(self, schema: dict[str, Any]) -> str:
        text = json.dumps({"x-guidance": JSON_STYLE} | without_notes(schema))
        return self._rule(f"%json {text}")

    def thinking(self, begun: bool) -> str:
        if END_THINK in self._added:
            rest = f"/(?s:.*)/ {self._marker(END_THINK)}"
        else:
            rest = self._rule(f"/(?s:.*)/ {_quote(END_THINK)}", "[lazy]")
        rest += r" /\n{1,2}/?"
        return rest if begun else f"({self._marker(THINK)} {rest})?"

    def calls(self, tools: Sequence[pb.Tool], form: ToolFormat, single: bool) -> str:
        options, opener = [], self._marker(form.opener)
        for tool in tools:
            arguments = self.json(_closed(json_object("parameters", tool.parameters)))
            if form.prefers_names:
                options.append(f"{_quote(tool.name)} {self._marker(ARGS)} {arguments}")
            else:
                head = f'{{"name": {_quote(tool.name)}, "{form.arguments_key}": '
                options.append(f'{_quote(head)} {arguments} "}}"')
        call = self._rule(" | ".join(options))
        if form.bare:  # Llama's templates take back one call a turn.
            return call
        if form.prefers_names:
            return f"({opener} {call}){'' if single else '+'}"
        if not form.listed:
            call = self._rule(rf'{opener} "\n" {call} "\n" {self._marker(form.closer)}')
        if not single:
            separator = _quote(", " if form.listed else "\n")
            call = f"{call} ({separator} {call})*"
        return f'{opener} " "? "[" {call} "]"' if form.listed else call

    def _marker(self, text: str) -> str:
        return f"<[{self._added[text]}]>" if text in self._added else _quote(text)

    def _rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"{(name := f'rule{len(self.rules)}')}{options}: {body}")
        return name


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema allows any further key unless it says otherwise, but a function takes none."""
    named, needed = schema.get("properties", {}), schema.get("required", [])
    plain = isinstance(named, dict) and isinstance(needed, list) and not OPEN_ENDED & set(schema)
    if plain and ("properties" in schema or not schema) and all(str(it) in named for it in needed):
        schema = schema | {"additionalProperties": False}
    return {"type": "object"} | schema


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
