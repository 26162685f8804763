"""Walks a schema, applies the rewrites, and keeps its `$ref`s pointing at the right subschemas."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from engine.structured_output.json_schema import SCHEMA_MAP_KEYWORDS, strip_annotations
from engine.structured_output.rewriting.analysis import Node, Schema, Summary
from engine.structured_output.rewriting.keywords import REWRITES

# Keywords that llguidance enforces, and whose value is a schema or a list of schemas.
SUBSCHEMA_KEYWORDS = (
    "allOf",
    "anyOf",
    "oneOf",
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
)
# A rewrite may move or remove what is under these.
MOVED_KEYWORDS = {
    "oneOf",
    "not",
    "propertyNames",
    "additionalProperties",
    "unevaluatedProperties",
    "contentSchema",
}
JSON_RULE = re.compile(r"^(\w+ *: *%json +)(\{.*\})$", re.MULTILINE)


def rewrite_schema(schema: Any) -> Any:
    schema = strip_annotations(schema)
    # A keyword's value has the wrong type. llguidance will say which.
    with contextlib.suppress(TypeError, AttributeError):
        return _ResourceRewriter(schema).rewrite() if isinstance(schema, dict) else schema
    return schema


def rewrite_json_rules(lark: str) -> str:
    """Rewrites the schema of each one-line `%json` rule, which is how tools' parameters come."""

    def rewrite(rule: re.Match[str]) -> str:
        try:
            return rule[1] + json.dumps(rewrite_schema(json.loads(rule[2])))
        except json.JSONDecodeError:  # More of the rule follows the schema.
            return rule[0]

    return JSON_RULE.sub(rewrite, lark)


class _ResourceRewriter:
    """Rewrites the root schema, or a subschema with an `$id`, at which JSON pointers start anew."""

    def __init__(self, root: Schema) -> None:
        self._root = Node(root, root)
        self._names: dict[tuple[str, str], str] = {}  # of new definitions, by (pointer, tag)
        self._new_definitions: list[tuple[str, Any]] = []

    def rewrite(self) -> Schema:
        result = self._rewrite_keywords(self._root)
        for name, schema in self._new_definitions:  # The list may grow meanwhile.
            result["$defs"] = result.get("$defs", {}) | {name: self._subschema(schema)}
        return result

    def _subschema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self._subschema(it) for it in schema]
        if not isinstance(schema, dict):
            return schema
        if (node := self._root.child(schema)).root is schema:
            return _ResourceRewriter(schema).rewrite()
        return self._rewrite_keywords(node)

    def _rewrite_keywords(self, node: Node) -> Schema:
        schema = self._rewrite_one_of(node)
        for rewrite in REWRITES:
            rewrite(schema, node)
        for key, value in schema.items():
            if key in SUBSCHEMA_KEYWORDS:
                schema[key] = self._subschema(value)
            elif key in SCHEMA_MAP_KEYWORDS:
                schema[key] = {name: self._subschema(it) for name, it in value.items()}
            elif key == "$ref" and not MOVED_KEYWORDS.isdisjoint(value.split("/")):
                schema[key] = self._define(value)
        return schema

    def _rewrite_one_of(self, node: Node) -> Schema:
        """Returns a copy, with `anyOf` for `oneOf` if no value can match two branches.

        llguidance does so too, but it follows no `$ref`, and compares only string constants.
        """
        schema = node.schema
        if "oneOf" not in schema or "anyOf" in schema:
            return dict(schema)
        branches = schema["oneOf"]
        if not _are_disjoint(map(node.child, branches)):
            # Pydantic leaves a tag with a default out of `required`, but a discriminator needs it.
            discriminator = schema.get("discriminator")
            tag = isinstance(discriminator, dict) and discriminator.get("propertyName")
            if not tag or not _are_disjoint(node.child(_requiring(it, tag)) for it in branches):
                return dict(schema)
            branches = [self._tagged(branch, tag) for branch in branches]
        return dict(("anyOf", branches) if it[0] == "oneOf" else it for it in schema.items())

    def _tagged(self, branch: Schema, tag: str) -> Schema:
        # llguidance refuses a recursive `$ref` that has other keywords beside it.
        pointer = branch.get("$ref")
        if len(branch) == 1 and pointer and (copy := self._define(pointer, tag)) != pointer:
            return {"$ref": copy}
        return _requiring(branch, tag)

    def _define(self, pointer: str, tag: str = "") -> str:
        """Copies a pointer's target to `$defs`, if it is in this resource. Returns its pointer."""
        target = self._root.resolve(pointer)
        if target.schema is None or target.root is not self._root.root:
            return pointer
        if (pointer, tag) not in self._names:
            taken = {*self._root.schema.get("$defs", ()), *self._names.values()}
            names = (f"copy{n}" for n in itertools.count(len(self._names)))
            name = self._names[pointer, tag] = next(it for it in names if it not in taken)
            schema = _requiring(target.schema, tag) if tag else target.schema
            self._new_definitions.append((name, schema))
        return f"#/$defs/{self._names[pointer, tag]}"


def _requiring(schema: Schema, name: str) -> Schema:
    return schema | {"required": list(dict.fromkeys([*schema.get("required", ()), name]))}


def _are_disjoint(branches: Iterable[Node]) -> bool:
    pairs = itertools.combinations(map(Summary, branches), 2)
    return all(first.is_disjoint(second) for first, second in pairs)
