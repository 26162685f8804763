"""Prepares JSON schemas for llguidance, the grammar compiler."""

import contextlib
import json
from typing import Any

from llguidance import LLMatcher

# Given flexible whitespace, a model may emit whitespace forever. A schema's `x-guidance` key can
# turn it back on.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ENFORCED_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
# Keywords whose value maps the user's own names to schemas.
SCHEMA_MAP_KEYWORDS = (
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependentSchemas",
)
# Keywords whose value is data, not a schema.
DATA_KEYWORDS = ("const", "enum", "default", "examples")


def strip_annotations(schema: Any) -> Any:
    """Drops annotations that constrain nothing but that llguidance rejects.

    Pydantic and Zod emit them: an unknown `format`, or a trivial `propertyNames`.
    """
    if isinstance(schema, list):
        return list(map(strip_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            kept[key] = {name: strip_annotations(it) for name, it in value.items()}
        elif not _is_annotation(key, value):
            kept[key] = value if key in DATA_KEYWORDS else strip_annotations(value)
    return kept


def _is_annotation(key: str, value: Any) -> bool:
    if key == "format":
        return isinstance(value, str) and value not in ENFORCED_FORMATS
    return key == "propertyNames" and value in ({"type": "string"}, {})


def name_pattern_keyword(error: str, grammar: str) -> str:
    """llguidance's error for a schema's regex does not name the keyword. This adds it."""
    keywords: dict[str, str] = {}  # by regex

    def collect(schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(schema.get("pattern"), str):
            keywords[schema["pattern"]] = "pattern"
        if isinstance(schema.get("patternProperties"), dict):
            keywords.update(dict.fromkeys(schema["patternProperties"], "patternProperties"))
        return schema

    with contextlib.suppress(json.JSONDecodeError):  # A Lark grammar is not JSON.
        json.loads(grammar, object_hook=collect)
    for regex, keyword in keywords.items():
        alone = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": regex})
        if (cause := LLMatcher.validate_grammar(alone)) and cause in error:
            return f"{keyword}: {error}"
    return error
