import random

import pytest

from schema_converter import SchemaError, schema_to_grammar
from tests.schema_converter.checks import Text, check_schema, check_walks
from tests.support.random_schemas import generate_schema, generate_value, list_key_orders
from tests.support.schema_oracle import is_valid_value

INTEGER = {"type": "integer"}


def test_all_of_intersects_each_property():
    first = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 2}}, "required": ["n"]}
    second = {"properties": {"n": {"maximum": 4}, "ok": {"type": "boolean"}}, "required": ["ok"]}
    check_schema({"allOf": [first, second]}, [{"n": 3, "ok": True}], [{"n": 5, "ok": True}, {"n": 3}])


def test_one_of_is_exact():
    check_schema({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, [1, 2.5], [2, 3.0, 1.5])
    exclusive = {"type": "object", "oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}]}
    check_schema(exclusive, [{"a": 1, "b": 1}, {"c": 1, "a": 1}], [{"a": 1, "b": 1, "c": 1}, {"a": 1}])


def test_duplicate_key_cannot_bypass_negation():
    schema = {"type": "object", "not": {"additionalProperties": INTEGER}}
    check_schema(schema, [{"a": "x"}], [{}, {"a": 1}, Text('{"a": "x", "a": 1}')])


def test_if_then_else_is_enforced():
    schema = {
        "properties": {"kind": {"enum": ["n", "s"]}, "value": {}},
        "if": {"properties": {"kind": {"const": "n"}}, "required": ["kind"]},
        "then": {"properties": {"value": INTEGER}},
        "else": {"properties": {"value": {"type": "string"}}},
    }
    check_schema(
        schema, [{"kind": "n", "value": 1}, {"value": ""}], [{"kind": "s", "value": 1}, {"value": 1}]
    )


def test_enum_supports_every_type():
    values = ['5" disk', "n\0l", 1, None, {"k": [True]}, []]
    check_schema({"enum": values}, values, ["1", True, {"k": [1]}, {"k": [True], "x": 1}, [None]])


def test_nullable_admits_null():
    grammar = schema_to_grammar({"type": "string", "enum": ["a"], "nullable": True})
    assert [grammar.accepts(text) for text in ("null", '"a"', '"b"')] == [True, True, False]


def test_recursive_schemas_can_be_intersected_and_negated():
    def make_nested_array(name, **keywords):
        return {"type": "array", "items": {"$ref": f"#/$defs/{name}"}, **keywords}

    schema = {
        "$defs": {
            "pairs": make_nested_array("pairs", maxItems=2),
            "chains": make_nested_array("chains", maxItems=1),
        },
        "$ref": "#/$defs/pairs",
        "not": {"$ref": "#/$defs/chains"},
    }
    check_schema(schema, [[[], []], [[[[], []]]]], [[[[]]], [[], [], []]])


def _may_be_restricted(value):
    """Several extra keys, and arrays inside unique items, are not always allowed."""
    if isinstance(value, dict):
        return len(value) > 1 or any(map(_may_be_restricted, value.values()))
    inner = value if isinstance(value, list) else ()
    return any((isinstance(item, list) and len(item) > 1) or _may_be_restricted(item) for item in inner)


@pytest.mark.parametrize("batch", range(6))
def test_random_schemas_agree_with_jsonschema(batch):
    for seed in range(batch * 50, batch * 50 + 50):
        generator = random.Random(seed)
        schema = generate_schema(generator, depth=2)
        try:
            grammar = schema_to_grammar(schema)
        except SchemaError as error:
            if "uniqueItems" in error.reason:
                continue
            assert error.reason == "no value satisfies the schema"
            grammar = None
        for value in (generate_value(generator) for _ in range(20)):
            accepted = grammar is not None and any(map(grammar.accepts, list_key_orders(value)))
            is_valid = is_valid_value(schema, value)
            assert is_valid or not accepted, (schema, value)
            assert accepted or not is_valid or _may_be_restricted(value), (schema, value)
        if grammar:
            check_walks(schema, grammar, generator, 4)
