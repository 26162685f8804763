"""What can be proved about the subschemas of a schema. When in doubt, nothing is."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# "fraction" stands for the numbers that are not integers, so that no two types overlap.
TYPES = frozenset(("null", "boolean", "integer", "fraction", "string", "array", "object"))
TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "deprecated"}
MAX_DEPTH = 6  # of nested unions and properties, which may be recursive


@dataclass(frozen=True)
class Node:
    """A subschema, and the root that its JSON pointers start from. `schema` is None if unknown."""

    schema: Any
    root: Schema

    def child(self, schema: Any) -> "Node":
        has_id = isinstance(schema, dict) and isinstance(schema.get("$id"), str)
        return Node(schema, schema if has_id else self.root)

    def resolve(self, reference: str) -> "Node":
        fragment, *path = unquote(reference).split("/")
        node = Node(self.root if fragment == "#" else None, self.root)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for escaped in path:
                name = escaped.replace("~1", "/").replace("~0", "~")
                node = node.child(node.schema[int(name) if isinstance(node.schema, list) else name])
            return node
        return Node(None, self.root)

    def conjuncts(self) -> list["Node"]:
        """This schema, and all that its `$ref` and `allOf` bring in."""
        found, seen = [self], {id(self.schema)}
        for node in found:
            if isinstance(schema := node.schema, dict):
                parts = [node.child(it) for it in schema.get("allOf", ())]
                parts += [node.resolve(schema["$ref"])] if "$ref" in schema else []
                found += [it for it in parts if id(it.schema) not in seen]
                seen.update(id(it.schema) for it in parts)
        return found


class Summary:
    """Conditions that every value of a schema meets. The schema may have more."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.types = set(TYPES)
        self.values: dict[Hashable, Any] | None = None  # by their `_key`, if it lists them
        self.required: set[str] = set()
        self.keywords: set[str] = set()  # "" for a part that is unknown
        self._parts: list[Node] = []
        for part in node.conjuncts():
            if isinstance(part.schema, dict):
                self._add(part)
            elif part.schema is False:
                self.types.clear()
            elif part.schema is not True:
                self.keywords.add("")
        self.keywords -= ANNOTATIONS | {"$ref", "allOf"}
        if self.values is not None:
            self.values = {key: it for key, it in self.values.items() if _type(it) in self.types}
            self.types = {_type(it) for it in self.values.values()}

    def listed_values(self, depth: int = MAX_DEPTH) -> list[Any] | None:
        """All the values that match, if the schema does nothing but list them."""
        if self.keywords <= {"type", "enum", "const"}:
            if self.values is not None:
                return list(self.values.values())
            if self.types <= {"boolean", "null"}:
                return [it for it in (False, True, None) if _type(it) in self.types]
        elif self.keywords <= {"type", "anyOf"} and len(self.all_of("anyOf")) == 1 and depth:
            (union,) = (part for part in self._parts if "anyOf" in part.schema)
            values = {}
            for branch in union.schema["anyOf"]:
                if (listed := Summary(union.child(branch)).listed_values(depth - 1)) is None:
                    return None
                values.update({_key(it): it for it in listed if _type(it) in self.types})
            return list(values.values())
        return None

    def all_of(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self._parts if keyword in part.schema]

    def is_disjoint(self, other: "Summary", depth: int = MAX_DEPTH) -> bool:
        """True only if no value matches both."""
        if not (shared_types := self.types & other.types):
            return True
        if self.values is not None and other.values is not None:
            return self.values.keys().isdisjoint(other.values)
        if not depth:
            return False
        if shared_types == {"object"} and any(
            self._property(name).is_disjoint(other._property(name), depth - 1)
            for name in sorted(self.required | other.required)
        ):
            return True
        return any(
            all(Summary(part.child(it)).is_disjoint(rest, depth - 1) for it in part.schema[keyword])
            for union, rest in ((self, other), (other, self))
            for part in union._parts
            for keyword in ("anyOf", "oneOf")
            if keyword in part.schema
        )

    def _add(self, part: Node) -> None:
        self._parts.append(part)
        self.keywords.update(schema := part.schema)
        self.required.update(schema.get("required", ()))
        if "type" in schema:
            self.types &= type_set(schema["type"])
        lists = [schema["enum"]] if "enum" in schema else []
        for listed in [*lists, [schema["const"]]] if "const" in schema else lists:
            values, known = {_key(it): it for it in listed}, self.values
            self.values = {key: it for key, it in values.items() if known is None or key in known}

    def _property(self, name: str) -> "Summary":
        for part in self._parts:
            if name in part.schema.get("properties", ()):
                return Summary(part.child(part.schema["properties"][name]))
            if "additionalProperties" in part.schema and "patternProperties" not in part.schema:
                return Summary(part.child(part.schema["additionalProperties"]))
        return Summary(self.node.child(True))


def type_set(names: str | list[str]) -> set[str]:
    types = {names} if isinstance(names, str) else set(names)
    return (types - {"number"}) | {"integer", "fraction"} if "number" in types else types


def _type(value: Any) -> str:
    return TYPE_NAMES.get(type(value)) or ("fraction" if value % 1 else "integer")


def _key(value: Any) -> Hashable:
    """Equal for values that are equal in JSON, where 1 is 1.0 but is not true."""
    if isinstance(value, list):
        return "array", tuple(map(_key, value))
    if isinstance(value, dict):
        return "object", frozenset((name, _key(it)) for name, it in value.items())
    return _type(value), value
