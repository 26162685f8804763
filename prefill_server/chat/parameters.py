"""Reads a tool's schema for the formats that write each argument as bare text between tags.

There `12` is a number or a string, and only the schema tells which.
"""

import ast
import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

# The parser reads schemas on the event loop, so its work on one is bounded.
MAX_BRANCHES = 256  # of `anyOf`, `$ref` and `enum`, for one parameter
MAX_REFERENCE, MAX_PYTHON_LITERAL = 500, 10_000  # characters
JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
TEXT_KEYWORDS = ANNOTATIONS | {"type", "enum", "const", "minLength", "maxLength"}


@dataclass(frozen=True)
class Parameter:
    branches: list[dict[str, Any]]  # the schema's alternatives, without `anyOf` and `$ref`
    exact: bool  # False if the branches allow more than the schema does

    @classmethod
    def of(cls, tool_schema: dict[str, Any], key: str | None) -> "Parameter":
        """With None for `key`, it is any parameter that the schema does not list."""
        pending, exact = [parameter_schema(tool_schema, key)], True
        branches: list[dict[str, Any]] = []
        seen: set[int] = set()
        for _ in range(MAX_BRANCHES):
            if not pending:
                return cls(branches, exact)
            if id(target := pending.pop()) in seen:
                continue
            seen.add(id(target))
            schema = _as_dict(target)
            keyword = next((it for it in ("$ref", "anyOf", "oneOf", "allOf") if it in schema), None)
            if keyword is None or "type" in schema:
                branches.append(schema)
                continue
            alone = all(key == keyword or key in ANNOTATIONS for key in schema)
            exact &= alone and keyword in ("$ref", "anyOf")
            options = (
                [_follow(tool_schema, schema["$ref"])] if keyword == "$ref" else schema[keyword]
            )
            pending += options[:MAX_BRANCHES] if isinstance(options, list) else [None]
        return cls([{}], exact=False)

    @property
    def types(self) -> set[str]:
        return {name for branch in self.branches for name in _types(branch)}

    @property
    def is_text(self) -> bool:
        """Whether a grammar can spell it without quotes. It spells any other value as JSON."""
        return (
            self.exact
            and self.types - {"null"} == {"string"}
            and all(it.keys() <= TEXT_KEYWORDS for it in self.branches)
        )

    def to_json(self, text: str) -> str:
        """The JSON of a value that the model wrote. If it fits no other type, it is a string."""
        value, types = _literal(text.strip()), self.types
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value)
        if isinstance(value, str) or ("string" in types and not JSON_TYPES[type(value)] & types):
            value = text
        try:
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, TypeError):  # JSON in UTF-8 has no infinity, set or lone surrogate.
            return json.dumps(text, ensure_ascii=False)


def object_schema(tool_schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of the arguments, which Zod and Pydantic may put behind a `$ref`."""
    target = _follow(tool_schema, tool_schema.get("$ref"))
    return target if isinstance(target, dict) else tool_schema


def listed_parameters(tool_schema: dict[str, Any]) -> dict[str, Any]:
    return _as_dict(object_schema(tool_schema).get("properties"))


def parameter_schema(tool_schema: dict[str, Any], key: str | None) -> Any:
    unlisted = object_schema(tool_schema).get("additionalProperties", {})
    return unlisted if key is None else listed_parameters(tool_schema).get(key, unlisted)


def _types(schema: dict[str, Any]) -> set[str]:
    if "type" in schema:
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        return {name for name in names[:MAX_BRANCHES] if isinstance(name, str)}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = set(map(type, values[:MAX_BRANCHES])) if isinstance(values, list) else JSON_TYPES
    return {name for kind in kinds for name in JSON_TYPES[kind]}


def _follow(root: dict[str, Any], reference: object) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in reference[:MAX_REFERENCE].split("/")[1:]:
        target = _as_dict(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def _literal(text: str) -> Any:
    """Reads JSON, or the Python spelling in which some templates show the model its calls."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        is_python = text in ("True", "False", "None") or text.startswith(("[", "{"))
    try:
        value = ast.literal_eval(text) if is_python and len(text) <= MAX_PYTHON_LITERAL else text
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return value if type(value) in JSON_TYPES else text


def _as_dict(schema: object) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {}
