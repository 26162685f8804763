from llguidance import LLMatcher

from engine.structured_output.json_schema import ENFORCED_FORMATS, strip_annotations


def test_only_annotations_that_constrain_nothing_are_dropped():
    def schema(**annotations):
        path = {"type": "string", **annotations}
        named = {"format": {"const": {"format": "x"}}, "default": {"anyOf": [path]}}
        return {"properties": named, "$defs": {"day": {"format": "date"}}}

    assert strip_annotations(schema(format="path", propertyNames={"type": "string"})) == schema()
    assert strip_annotations(kept := schema(propertyNames={"maxLength": 2})) == kept


def test_the_compiler_knows_the_formats_that_are_kept():
    for name in ENFORCED_FORMATS:
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", "format": name})
        assert not LLMatcher.validate_grammar(grammar)
