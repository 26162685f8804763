"""What llguidance accepts for a rewritten schema, against what `jsonschema` accepts."""

import datetime
import enum
import itertools
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher

from engine.sampling.params import SamplingError
from engine.structured_output.json_schema import JSON_STYLE, name_pattern_keyword
from engine.structured_output.matcher import GrammarCompiler
from engine.structured_output.rewriting.patterns import FORMAT_PATTERNS, split_lookaheads
from engine.structured_output.rewriting.rewriter import rewrite_json_rules, rewrite_schema
from tests.models import EOS, byte_tokenizer

TOKENIZER = byte_tokenizer().backend_tokenizer
COMPILER = GrammarCompiler(TOKENIZER.to_str(), EOS + 1, [EOS])


class Side(enum.Enum):
    A = "a"
    B = "b"


class Leaf(pydantic.BaseModel):
    k: Literal["a"] = "a"


class Branch(pydantic.BaseModel):
    k: Literal["b"] = "b"
    a: Annotated["Leaf | Branch", pydantic.Field(discriminator="k", deprecated=True)] = Leaf()


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def record(keys, **more):
    return {"type": "object", "propertyNames": keys, "additionalProperties": NUMBER, **more}


def tagged(value, required=("k",)):
    return {"type": "object", "properties": {"k": {"const": value}}, "required": list(required)}


def has(name):
    return {"type": "object", "properties": {name: NUMBER}}


NUMBER, A_OR_B = {"type": "number"}, {"anyOf": [{"const": "a"}, {"const": "b"}]}
SCALARS = [None, True, False, 0, 1, 2, 1.5, -1, "", "a", "b", "ab", "a.b", "a..b", ".a", "a]", "é"]
VALUES = [
    *SCALARS,
    *([], ["a"], ["b", "a"], ["a", "a"], ["a", "c"], [True, False], [True, True], {}),
    *({name: it} for name in ("a", "b", "c", "ab", "k") for it in (1, 2, 3, "a", "b", True)),
    *({"a": 1, name: 2} for name in "bc"),
    *({"a": {"a": 1}, "b": it} for it in (1, "a")),
]
REWRITTEN = {
    "zod 3 optional": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    "zod 3 undefined": {"type": "object", "properties": {"a": {"not": {}}}},
    "zod 3 reuse": {
        "type": "object",
        "properties": {
            "a": record({"enum": ["a"]}),
            "b": {"$ref": "#/properties/a/additionalProperties"},
        },
    },
    "not null": {"not": {"type": "null"}},
    "not a number": {"not": NUMBER},
    "not these": {"not": {"enum": ["ab", "a]", "", 1, -1, False]}},
    "enum keys": record({"type": "string", "enum": ["a", "b"]}, required=["a"]),
    "union keys": record(A_OR_B),
    "pattern keys": record({"type": "string", "pattern": "^a"}),
    "pydantic enum keys": of(dict[Side, int]),
    "pydantic long keys": of(dict[Annotated[str, pydantic.Field(min_length=2)], int]),
    "pydantic set": of(set[Side]),
    "pydantic set of booleans": of(set[bool]),
    "no set": {"type": "array", "uniqueItems": False},
    "numeric tags": {"oneOf": [tagged(1), tagged(2)]},
    "tags behind references": {
        "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
        "$defs": {"a": tagged("a"), "b": tagged("b")},
    },
    "a pointer into oneOf": {
        "type": "object",
        "properties": {
            "a": {"oneOf": [{"const": 1}, {"const": 2}]},
            "b": {"$id": "inner", "oneOf": [{"const": 2}, {"const": 3}]},
            "c": {"$ref": "#/properties/a/oneOf/1"},
        },
    },
    "intersection": {"allOf": [has("a"), has("b")], "unevaluatedProperties": False},
    "dependent": {
        "type": "object",
        "properties": {"a": NUMBER, "b": NUMBER},
        "dependentRequired": {"a": ["b"]},
    },
    "lookaheads": {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)(?=.*b)[a-z.]+$"},
}


def grammar_of(schema):
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), JSON_STYLE)


def accepts(start, value):
    tokens = TOKENIZER.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False).ids
    try:
        return bool(start.fork().allowed(tokens)[EOS])
    except SamplingError:
        return False


@pytest.mark.parametrize("schema", REWRITTEN.values(), ids=REWRITTEN)
def test_a_rewritten_schema_accepts_the_same_values(schema):
    assert LLMatcher.validate_grammar(grammar_of(schema))
    start = COMPILER.compile(grammar_of(rewrite_schema(schema)))
    expected = list(filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
    assert expected
    assert json.dumps([it for it in VALUES if accepts(start, it)]) == json.dumps(expected)


def test_a_recursive_discriminated_union_needs_its_tag_as_in_pydantic():
    start = COMPILER.compile(grammar_of(rewrite_schema(of(Branch))))
    assert accepts(start, {"a": {"k": "b", "a": {"k": "a"}}})
    for inner in ({}, {"k": "c"}, {"k": "b", "a": {}}):
        assert not accepts(start, {"a": inner})
        with pytest.raises(pydantic.ValidationError):
            Branch.model_validate({"a": inner})


def test_keys_keep_their_format():
    start = COMPILER.compile(grammar_of(rewrite_schema(of(dict[uuid.UUID, int]))))
    assert accepts(start, {str(uuid.UUID(int=7)): 1}) and not accepts(start, {"7": 1})
    for year, month, day in itertools.product((1900, 2000, 2023, 2024), range(14), range(33)):
        try:
            is_date = bool(datetime.date(year, month, day))
        except ValueError:
            is_date = False
        assert bool(re.match(FORMAT_PATTERNS["date"], f"{year}-{month:02}-{day:02}")) == is_date


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {"minLength": 2}}, "not"),
        ({"not": {"type": "integer"}}, "not"),
        ({"not": {"enum": [1, 1.5]}}, "not"),
        (of(set[str]), "uniqueItems"),
        ({"oneOf": [NUMBER, {"type": "integer"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
        ({"oneOf": [tagged(1, required=()), tagged(2, required=())]}, "oneOf"),
        (record({"pattern": "^a", "minLength": 2}), "propertyNames"),
        ({"anyOf": [has("a"), has("b")], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"type": "string", "pattern": "a(?!b)"}, "pattern: "),
        ({"patternProperties": {"(?<=a)b": NUMBER}}, "patternProperties: "),
        ({"properties": 3, "not": {}}, "not"),
    ],
)
def test_what_has_no_exact_rewrite_is_refused_by_name(schema, keyword):
    grammar = grammar_of(rewrite_schema(schema))
    assert keyword in name_pattern_keyword(LLMatcher.validate_grammar(grammar), grammar)


@pytest.mark.parametrize(
    "pattern",
    [r"^(?!\.)(?!.*\.\.)", r"^(?!^[-.]*$)-?\d*\.?\d*$", r"^(?!$)(?!.*-)", r"^(?=.*1|-)(?!\d).*"],
)
def test_split_lookaheads_match_the_same_strings(pattern):
    parts = split_lookaheads(pattern)
    assert not any("(?=" in part or "(?!" in part for part in parts)

    def search(regex, text):
        return bool(re.search(regex.replace("$", r"\Z"), text))

    for length in range(6):
        for text in map("".join, itertools.product(".-1\n", repeat=length)):
            assert all(search(part, text) for part in parts) == search(pattern, text), text


@pytest.mark.parametrize("pattern", ["^(?=a)b|c", "^(?=a)?b", "^(?!ab)", "^(?=a"])
def test_other_lookaheads_are_left_alone(pattern):
    assert split_lookaheads(pattern) == [pattern]


def test_schemas_in_a_lark_grammar_are_rewritten():
    lark = f'start: "1" rule0\nrule0: %json {json.dumps(REWRITTEN["not these"])}'
    start = COMPILER.compile(rewrite_json_rules(lark))
    assert accepts(start, 12) and not accepts(start, 11)
