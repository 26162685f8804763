"""JSON schemas, as the grammar compiler gets them."""

from typing import Any

# With free white space, a model may write nothing else. A schema can ask for it back.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
HOLD_DATA = ("const", "enum", "default", "examples")


def without_notes(schema: Any) -> Any:
    """Drops what constrains nothing, yet would be refused. Pydantic and Zod write such things."""
    if isinstance(schema, list):
        return list(map(without_notes, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in HOLD_NAMES and isinstance(value, dict):
            kept[key] = {name: without_notes(it) for name, it in value.items()}
        elif not _is_note(key, value):
            kept[key] = value if key in HOLD_DATA else without_notes(value)
    return kept


def _is_note(key: str, value: Any) -> bool:
    if key == "format":
        return isinstance(value, str) and value not in ENFORCED_FORMATS
    return key == "propertyNames" and value in ({"type": "string"}, {})
