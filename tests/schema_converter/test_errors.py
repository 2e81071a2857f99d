import pickle

import pytest

from grammar_engine import GrammarError
from schema_converter import SchemaError, schema_to_grammar


def nest_schema(depth, wrap):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def make_required_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("schema", "reason", "pointer"),
    [
        ({"properties": {"a/b": {"type": "str"}}}, "type 'str' is not one of", "#/properties/a~1b/type"),
        ({"properties": {"a": "string"}}, "must be an object or a boolean", "#/properties/a"),
        ({"properties": ["a"]}, "must be an object", "#/properties"),
        ({"required": True}, "must list property names", "#/required"),
        ({"anyOf": [{}, {"minLength": -1}]}, "non-negative integer", "#/anyOf/1/minLength"),
        ({"anyOf": {"type": "null"}}, "must be an array", "#/anyOf"),
        ({"maximum": "3"}, "must be a number", "#/maximum"),
        ({"maximum": float("nan")}, "must be a number", "#/maximum"),
        ({"multipleOf": 0}, "greater than 0", "#/multipleOf"),
        ({"uniqueItems": 1}, "true or false", "#/uniqueItems"),
        ({"const": {1, 2}}, "not a JSON value", "#/const"),
        ({"items": {"pattern": "^(a"}}, "unclosed '(' at position 1", "#/items/pattern"),
        ({"patternProperties": {r"(a)\1": {}}}, "backreferences", r"#/patternProperties/(a)\1"),
        ({"$ref": "#/$defs/missing"}, "names no schema", "#/$ref"),
        ({"$ref": "https://example.invalid/schema.json"}, "nothing is fetched", "#/$ref"),
        ({"$ref": "http://json-schema.org/draft-07/schema#/missing"}, "names no schema", "#/$ref"),
        (
            {"$ref": "#/$defs/X", "properties": {name: {"$defs": {"X": {}}} for name in "ab"}},
            "is ambiguous",
            "#/$ref",
        ),
        ({"items": {"format": "uri", "minLength": 100_000}}, "minimum length of 100000", "#"),
        ({"$ref": "#"}, "refers to itself", "#"),
        ({"items": {"anyOf": [{"$ref": "#/items"}, False]}}, "refers to itself", "#/items"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "drafts before 4", "#/$schema"),
        (False, "no value satisfies", "#"),
        (
            make_required_object(a={"type": "integer", "minimum": 9, "maximum": 3}),
            "no value satisfies",
            "#/properties/a",
        ),
        (
            make_required_object(a=make_required_object(b={"type": "string", "const": 1})),
            "no value satisfies",
            "#/properties/a/properties/b",
        ),
        (make_required_object(a={"$ref": "#"}), "no value satisfies", "#"),
        (
            {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 3},
            "no value satisfies",
            "#",
        ),
        (
            {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "minProperties": 3},
            "no value satisfies",
            "#",
        ),
        ({"items": {"prefixItems": [{}, {}], "uniqueItems": True}}, "uniqueItems", "#/items/uniqueItems"),
        ({"items": {"multipleOf": 0.123456789}}, "multipleOf cannot be enforced", "#/items"),
        ({"items": {"pattern": "a.{40}b+", "maxLength": 99}}, "pattern cannot be enforced", "#/items"),
        ({"contains": {"const": 1}, "minContains": 10**6}, "contains needs more than", "#"),
        ({"const": nest_schema(500, lambda inner: [inner])}, "nests deeper", "#/const"),
        ('{"type": ', "not valid JSON", "#"),
        ("[" * 100_000, "not valid JSON", "#"),
        ([], "must be an object or a boolean", "#"),
    ],
    ids=lambda value: f"{value!r:.40}",
)
def test_error_reports_reason_and_pointer(schema, reason, pointer):
    with pytest.raises(SchemaError) as caught:
        schema_to_grammar(schema)
    assert reason in caught.value.reason
    assert caught.value.pointer == pointer
    assert str(caught.value).endswith(f"(at {pointer})")


def test_dynamic_reference_with_several_targets_is_rejected():
    other = {"$id": "other", "$dynamicAnchor": "node"}
    schema = {"$dynamicAnchor": "node", "items": {"$dynamicRef": "#node"}, "$defs": {"other": other}}
    with pytest.raises(SchemaError, match="several possible targets"):
        schema_to_grammar(schema)


@pytest.mark.parametrize("keyword", ["allOf", "anyOf", "oneOf"])
def test_deep_applicators_are_rejected(keyword):
    with pytest.raises(SchemaError, match="nest deeper"):
        schema_to_grammar(nest_schema(2000, lambda inner: {keyword: [inner, {"minimum": 1}]}))


def test_deep_required_items_under_one_of_are_within_the_limit():
    def wrap_in_one_of(inner):
        return {
            "oneOf": [
                {"type": "array", "items": inner, "minItems": 1},
                {"type": "array", "maxItems": 1, "items": {"type": "null"}},
            ]
        }

    assert schema_to_grammar(nest_schema(500, wrap_in_one_of)).accepts("[[]]")


def test_exponential_alternatives_are_rejected():
    choices = [{"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]} for index in range(40)]
    with pytest.raises(SchemaError, match="more than"):
        schema_to_grammar({"allOf": choices})


def test_errors_pickle():
    error = pickle.loads(pickle.dumps(SchemaError("bad", "#/a")))
    assert isinstance(error, GrammarError)
    assert (error.reason, error.pointer, str(error)) == ("bad", "#/a", "bad (at #/a)")
