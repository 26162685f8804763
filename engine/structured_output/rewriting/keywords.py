"""The exact rewrite of each keyword. A function changes `schema` only if it knows one.

`node` is the subschema as the client wrote it, and `schema` is a shallow copy to edit.
"""

import itertools
from typing import Any

from engine.structured_output.rewriting.analysis import TYPES, Node, Schema, Summary
from engine.structured_output.rewriting.patterns import (
    FORMAT_PATTERNS,
    all_strings_but,
    split_lookaheads,
)

MAX_EXACT_INTEGER = 2**53
MAX_UNIQUE_VALUES = 5  # Five values make 326 arrays.
# With these, or with a part that is unknown, the value decides which properties are evaluated.
CONDITIONAL = {"anyOf", "oneOf", "if", "dependentSchemas", "$dynamicRef", "$recursiveRef", ""}


def refuse_rounded_constants(schema: Schema, node: Node) -> None:
    """llguidance holds a number as a double, and would silently force the nearest one."""
    values = [schema.get("const"), schema.get("enum")]
    for value in values:  # The list grows by the items of arrays and objects.
        if isinstance(value, (list, dict)):
            values += value.values() if isinstance(value, dict) else value
        elif type(value) is int and abs(value) > MAX_EXACT_INTEGER:
            raise ValueError("const and enum cannot hold an integer beyond 2^53: make it a string")


def drop_annotations(schema: Schema, node: Node) -> None:
    for keyword in ("deprecated", "contentSchema", "discriminator"):
        schema.pop(keyword, None)
    # llguidance ignores a vendor's extension, except beside a recursive `$ref`.
    if "$ref" in schema and node.schema is not node.root:
        for keyword in [it for it in schema if it.startswith("x-")]:
            del schema[keyword]


def rewrite_not(schema: Schema, node: Node) -> None:
    """`not` of everything, of some types, or of some scalar values."""
    if "not" not in schema:
        return
    excluded, rest = Summary(node.child(schema["not"])), Summary(node)
    left = TYPES - excluded.types
    if excluded.keywords <= {"type"} and ("integer" in left or "fraction" not in left):
        names = sorted(left - {"integer", "fraction"} | {"number"} if "fraction" in left else left)
        _require(schema, {"type": names} if names else False)
    elif not excluded.is_disjoint(rest):
        values = excluded.listed_values()
        # No float either: llguidance takes 1 to lie strictly between 1 and 1.5.
        if values is None or any(isinstance(it, (list, dict, float)) for it in values):
            return
        _require(schema, _all_but(values))
    del schema["not"]


def _all_but(values: list[Any]) -> Schema:
    numbers = sorted(it for it in values if type(it) is int)
    above = [{}, *({"exclusiveMinimum": it} for it in numbers)]
    below = [*({"exclusiveMaximum": it} for it in numbers), {}]
    strings = [it for it in values if isinstance(it, str)]
    return {
        "anyOf": [
            {"type": ["array", "object"]},
            *({"const": it} for it in (False, True, None) if not any(it is v for v in values)),
            *({"type": "number"} | low | high for low, high in zip(above, below, strict=True)),
            {"type": "string", "pattern": all_strings_but(strings)},
        ]
    }


def rewrite_property_names(schema: Schema, node: Node) -> None:
    """A map whose keys are an enum, or strings of some pattern or length."""
    if "propertyNames" not in schema:
        return
    keys = Summary(node.child(schema["propertyNames"]))
    if "string" in keys.types and keys.keywords <= {"type"}:
        del schema["propertyNames"]
        return
    if "patternProperties" in schema:
        return
    declared, value = schema.get("properties", {}), schema.get("additionalProperties", True)
    if (listed := keys.listed_values()) is not None:
        names = {name: value for name in listed if isinstance(name, str)}
        properties = {name: it for name, it in declared.items() if name in names}
        schema["properties"] = properties | {it: value for it in names if it not in declared}
    elif (pattern := _key_pattern(keys)) and not declared:
        schema["patternProperties"] = {pattern: value}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def _key_pattern(keys: Summary) -> str:
    """The one pattern that says all that `keys` does, or ""."""
    patterns, formats = keys.all_of("pattern"), keys.all_of("format")
    known = {"type", "pattern", "format", "minLength", "maxLength"}
    if "string" not in keys.types or keys.keywords - known:
        return ""
    if not patterns:  # Beside a pattern, `format` is only an annotation that describes it.
        patterns += [FORMAT_PATTERNS.get(name, "") for name in formats]
    if keys.keywords & {"minLength", "maxLength"}:
        low = max(keys.all_of("minLength"), default=0)
        patterns.append(rf"^[\s\S]{{{low},{min(keys.all_of('maxLength'), default='')}}}$")
    return patterns[0] if len(patterns) == 1 else ""


def rewrite_unevaluated_properties(schema: Schema, node: Node) -> None:
    """An intersection of objects, which allows no property that none of them declares."""
    if "unevaluatedProperties" not in schema:
        return
    whole = Summary(node)
    if not whole.all_of("additionalProperties") and len(whole.all_of("unevaluatedProperties")) == 1:
        if whole.keywords & (CONDITIONAL | {"patternProperties", "propertyNames"}):
            return
        declared = schema.get("properties", {})
        names = itertools.chain(*whole.all_of("properties"))
        schema["properties"] = declared | {name: True for name in names if name not in declared}
        schema["additionalProperties"] = schema["unevaluatedProperties"]
    del schema["unevaluatedProperties"]


def rewrite_unique_items(schema: Schema, node: Node) -> None:
    """A set of at most one item, or of the members of a small enum."""
    if "uniqueItems" not in schema:
        return
    if schema["uniqueItems"] is not False and schema.get("maxItems", 2) > 1:
        values = Summary(node.child(schema.get("items"))).listed_values()
        is_list = schema.get("type") == "array" and "prefixItems" not in schema
        if not is_list or values is None or len(values) > MAX_UNIQUE_VALUES:
            return
        lengths = range(len(values) + 1)
        arrays = [list(it) for length in lengths for it in itertools.permutations(values, length)]
        _require(schema, {"enum": arrays})
    del schema["uniqueItems"]


def rewrite_dependent_required(schema: Schema, node: Node) -> None:
    for name, others in schema.pop("dependentRequired", {}).items():
        _require(schema, {"anyOf": [{"properties": {name: False}}, {"required": [name, *others]}]})


def rewrite_pattern(schema: Schema, node: Node) -> None:
    if "pattern" in schema:
        schema["pattern"], *others = split_lookaheads(schema["pattern"])
        for pattern in others:
            _require(schema, {"pattern": pattern})


def _require(schema: Schema, condition: Any) -> None:
    """Appends to `allOf`, last, so that pointers and the order of properties stay as they are."""
    schema["allOf"] = [*schema.get("allOf", ()), condition]


REWRITES = (
    refuse_rounded_constants,
    drop_annotations,
    rewrite_not,
    rewrite_property_names,
    rewrite_unevaluated_properties,
    rewrite_unique_items,
    rewrite_dependent_required,
    rewrite_pattern,
)
