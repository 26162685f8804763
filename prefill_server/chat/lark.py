"""Builds the Lark grammar that forces valid tool calls in a model's own format."""

import json
from collections.abc import Mapping
from typing import Any

from common.errors import RequestFailure, invalid_field
from engine.structured_output.json_schema import JSON_STYLE, strip_annotations
from prefill_server.chat import harmony
from prefill_server.chat import tool_formats as formats
from prefill_server.chat.call_reader import KEY_STOPS, MAX_NAME_CHARACTERS, NAME_STOPS, value_ends
from prefill_server.chat.parameters import (
    ANNOTATIONS,
    Parameter,
    listed_parameters,
    object_schema,
    parameter_schema,
)
from prefill_server.chat.tool_formats import END_THINK, THINK, ToolFormat
from prefill_server.input.validation import MAX_GRAMMAR_BYTES

COMBINATORS = {"allOf", "anyOf", "oneOf"}
OPEN_ENDED_KEYWORDS = COMBINATORS | {"additionalProperties", "patternProperties", "$ref"}
# These constrain the arguments together, which a grammar for one argument at a time cannot do.
JOINT_KEYWORDS = COMBINATORS | {
    "$ref",
    "const",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "enum",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "patternProperties",
    "propertyNames",
}
BESIDE_ROOT_REFERENCE = ANNOTATIONS | {"$ref", "$defs", "definitions", "type"}
ANY_TEXT = "/(?s:.*)/"


class LarkBuilder:
    """Each method returns an expression, and adds the rules that it needs to `rules`."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._added_tokens, self._size = added_tokens, 0

    def json(self, schema: dict[str, Any]) -> str:
        text = json.dumps({"x-guidance": JSON_STYLE} | strip_annotations(schema))
        return self._rule(f"%json {text}")

    def thinking(self, begun: bool) -> str:
        rest = self._text_through(END_THINK) + r" /\n{1,2}/?"
        return rest if begun else f"({self._markup(THINK)} {rest})?"

    def analysis(self) -> str:
        """Harmony's reasoning, if there is any, up to the next message's channel."""
        header, after = harmony.ANALYSIS + harmony.MESSAGE, f"{harmony.START}assistant"
        return f"({self._markup(header)} {self._text_through(harmony.END)} {self._markup(after)})?"

    def final_header(self) -> str:
        return self._markup(harmony.FINAL + harmony.MESSAGE)

    def calls(
        self, tools: Mapping[str, dict[str, Any]], tool_format: ToolFormat, single: bool
    ) -> str:
        options = [self._call(name, schema, form=tool_format) for name, schema in tools.items()]
        call = self._rule(" | ".join(options))
        # Llama and gpt-oss are trained to make one call a turn.
        if not (single or tool_format.bare or tool_format.has_channels):
            call = f"{call} ({self._markup(tool_format.separator)} {call})*"
        begin = self._markup(tool_format.begin)
        if tool_format == formats.MISTRAL_LIST:
            begin = f'{self._markup(tool_format.opener)} " "? "["'
        return f"{begin} {call} {self._markup(tool_format.end)}"

    def _call(self, name: str, schema: dict[str, Any], *, form: ToolFormat) -> str:
        if (spelled := form.spell_name(name)) == name and not _can_stand_bare(name, NAME_STOPS):
            raise _unwritable(name, "its name", form)
        after_name = self._markup(form.after_name)
        if form == formats.MISTRAL_CALL_ID:
            call_id = f"({self._markup(formats.CALL_ID)} /{formats.SHORT_ID.pattern}/)?"
            after_name = f"{call_id} {self._markup(formats.ARGS)}"
        if form.tags:
            arguments = self._tagged_arguments(name, schema, form=form)
        else:
            arguments = self.json(_closed_schema(schema))
        return (
            f"{self._markup(form.before_name)} {_quote(spelled)} {after_name} {arguments} "
            f"{self._markup(form.after_arguments)}"
        )

    def _tagged_arguments(self, name: str, schema: dict[str, Any], *, form: ToolFormat) -> str:
        """The listed arguments in their order, or any arguments if the schema lists none."""
        root = strip_annotations(object_schema(schema))
        if "$ref" in schema and not schema.keys() <= BESIDE_ROOT_REFERENCE:
            raise _unwritable(name, "constraints beside a '$ref'", form)
        if joint := JOINT_KEYWORDS & root.keys():
            raise _unwritable(name, f"{min(joint)!r} at the top of its parameters", form)
        required = root.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise invalid_field(f"chat.tools: 'required' of {name[:100]!r} must list names")
        needed, arguments = set(required), []
        for key in listed_parameters(schema) | dict.fromkeys(required):
            if not _can_stand_bare(key, KEY_STOPS):
                raise _unwritable(name, f"the parameter name {key[:100]!r}", form)
            if key in needed or parameter_schema(schema, key) is not False:
                arguments.append(self._argument(schema, key, form=form) + "?" * (key not in needed))
        if not arguments and _closed_schema(root).get("additionalProperties") is not False:
            arguments.append(self._argument(schema, None, form=form) + "*")
        return " ".join(arguments)

    def _argument(self, schema: dict[str, Any], key: str | None, *, form: ToolFormat) -> str:
        assert form.tags
        if (parameter := Parameter.of(schema, key)).is_text:
            value = self._text_value(parameter, form)
        else:
            value = f"{self.json(_standalone(schema, key))} {self._markup(form.tags.after_value)}"
        spelled = "/[A-Za-z0-9_.-]{1,64}/" if key is None else _quote(key)
        return self._rule(
            f"{self._markup(form.tags.before_key)} {spelled} "
            f"{self._markup(form.tags.before_value)} {value}"
        )

    def _text_value(self, parameter: Parameter, form: ToolFormat) -> str:
        """A string without quotes, and its closing tag."""
        assert form.tags
        options = " | ".join(it for branch in parameter.branches for it in _texts(branch))
        ends = " | ".join(map(_quote, dict.fromkeys(value_ends(form))))
        text = f"(({options}) & ~({ANY_TEXT} ({ends}) {ANY_TEXT}))"
        # The lexer never backtracks, so the text and a closing tag that is text are one terminal.
        space, closer, rest = form.tags.after_value.partition(form.tags.after_value.strip())
        if closer in self._added_tokens:
            return (
                f"{self._terminal(f'{text} {self._markup(space)}')} {self._markup(closer + rest)}"
            )
        return f"{self._terminal(f'{text} {_quote(space + closer)}')} {self._markup(rest)}"

    def _text_through(self, marker: str) -> str:
        if marker in self._added_tokens:
            return f"{ANY_TEXT} {self._markup(marker)}"
        return self._rule(f"{ANY_TEXT} {_quote(marker)}", options="[lazy]")

    def _markup(self, text: str) -> str:
        """Literal text, in which each marker that is a token of its own must be that token."""
        pieces, literal = [], ""
        for piece in formats.MARKER.split(text):
            if formats.MARKER.fullmatch(piece) and piece in self._added_tokens:
                pieces += [_quote(literal)] * bool(literal) + [f"<[{self._added_tokens[piece]}]>"]
                literal = ""
            else:
                literal += piece
        return " ".join(pieces + [_quote(literal)] * bool(literal))

    def _terminal(self, body: str) -> str:
        return self._add(f"TEXT{len(self.rules)}", body)

    def _rule(self, body: str, options: str = "") -> str:
        return self._add(f"rule{len(self.rules)}", body, options=options)

    def _add(self, name: str, body: str, options: str = "") -> str:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:  # Stop early: each argument may repeat the whole schema.
            raise invalid_field(
                f"the grammar for chat.tools must be under {MAX_GRAMMAR_BYTES} bytes"
            )
        self.rules.append(f"{name}{options}: {body}")
        return name


def _texts(branch: dict[str, Any]) -> list[str]:
    """The expressions for what one alternative of a text parameter allows."""
    types = Parameter([branch], exact=True).types
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if isinstance(values, list):
        texts = [it for it in values if isinstance(it, str) and "string" in types]
        texts += ["null"] * (None in values and "null" in types)
        return [_quote(text) if text else "/(?:)/" for text in texts]
    least, most = branch.get("minLength", 0), branch.get("maxLength", "")
    if not (type(least) is int and (type(most) is int or most == "")):
        raise invalid_field("chat.tools: minLength and maxLength must be integers")
    return [f"/(?s:.{{{least},{most}}})/"] * ("string" in types) + ['"null"'] * ("null" in types)


def _standalone(tool_schema: dict[str, Any], key: str | None) -> dict[str, Any]:
    """One parameter's schema. If it has references, their target goes along with it."""
    schema = parameter_schema(tool_schema, key)
    text = json.dumps(schema if isinstance(schema, dict) else {"allOf": [schema]})
    if '"$ref": "#' in text:
        text = json.dumps(json.loads(text) | {"$defs": {"tool": tool_schema}})
    standalone: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
    return standalone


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


def _can_stand_bare(name: str, stops: str) -> bool:
    return 0 < len(name) <= MAX_NAME_CHARACTERS and name == name.strip() and not {*name} & {*stops}


def _unwritable(tool: str, what: str, tool_format: ToolFormat) -> RequestFailure:
    return invalid_field(
        f"chat.tools: a call to {tool[:100]!r} cannot be enforced, since the {tool_format.name} "
        f"format cannot express {what}"
    )


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
