"""Keywords that a schema's draft does not define, and keywords that are serialized but unset."""

import json
import random

import pytest

from schema_converter import SchemaError, schema_to_grammar
from tests.schema_converter.checks import check_schema, check_walks
from tests.support.random_schemas import generate_schema, generate_value
from tests.support.schema_oracle import is_valid_value

URIS = {
    **{draft: f"http://json-schema.org/draft-0{draft}/schema#" for draft in (4, 6, 7)},
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
INTEGER = {"type": "integer"}

# The drafts that lack a keyword, a subschema with it, and a value that only that keyword rejects.
FOREIGN_KEYWORDS = [
    ([4], {"const": 1}, 2),
    ([4], {"contains": INTEGER}, []),
    ([4], {"propertyNames": {"maxLength": 0}}, {"a": 1}),
    ([4], {"exclusiveMinimum": 5}, 2),
    ([4, 6], {"if": INTEGER, "then": {"minimum": 5}}, 2),
    ([4, 6], {"format": "date"}, "x"),
    ([4, 6, 7], {"format": "uuid"}, "x"),
    ([4, 6, 7], {"contains": INTEGER, "minContains": 2}, [1]),
    ([4, 6, 7], {"contains": INTEGER, "maxContains": 1}, [1, 2]),
    ([4, 6, 7], {"dependentRequired": {"a": ["b"]}}, {"a": 1}),
    ([4, 6, 7], {"dependentSchemas": {"a": {"required": ["b"]}}}, {"a": 1}),
    ([4, 6, 7], {"unevaluatedProperties": False}, {"a": 1}),
    ([4, 6, 7], {"unevaluatedItems": False}, [1]),
    ([4, 6, 7, 2019], {"prefixItems": [INTEGER]}, ["x"]),
    ([4, 6, 7, 2019], {"$dynamicRef": "#/definitions/integer"}, "x"),
    ([4, 6, 7, 2020], {"$recursiveRef": "#/definitions/integer"}, "x"),
    ([2019, 2020], {"dependencies": {"a": ["b"]}}, {"a": 1}),
    ([4, 6, 7, 2019, 2020], {"format": "uuid4"}, "x"),
]


def accepts(draft, schema, value):
    try:
        grammar = schema_to_grammar({"$schema": URIS[draft], **schema})
    except SchemaError as error:
        assert error.reason == "no value satisfies the schema"
        return False
    return grammar.accepts(json.dumps(value))


@pytest.mark.parametrize(
    ("drafts", "subschema", "value"), FOREIGN_KEYWORDS, ids=lambda value: f"{value}"[:40]
)
def test_foreign_keyword_narrows_and_never_widens(drafts, subschema, value):
    reference = {"$ref": "#/definitions/subject"}
    definitions = {"definitions": {"subject": subschema, "integer": INTEGER}}
    for draft in drafts:
        assert not accepts(draft, {**definitions, "allOf": [reference]}, value)
        assert not accepts(draft, {**definitions, "not": reference}, value)
        assert not accepts(draft, {**definitions, "oneOf": [{}, reference]}, value)
        if draft >= 7:
            assert not accepts(draft, {**definitions, "if": reference, "then": False}, value)
        if draft >= 2019:
            at_most_none = {"contains": reference, "minContains": 0, "maxContains": 0}
            assert not accepts(draft, {**definitions, **at_most_none}, [value])


@pytest.mark.parametrize(
    ("draft", "schema", "accepted", "rejected"),
    [
        (7, {"contains": {"const": 1}, "minContains": 0}, [[1]], [[]]),
        (7, {"prefixItems": [{"minimum": 5}], "items": INTEGER}, [[5, 1]], [["a"], [1]]),
        (7, {"prefixItems": [{"minimum": 5}], "items": [INTEGER]}, [[5, "a"]], [["a"], [1]]),
        (7, {"prefixItems": [INTEGER], "unevaluatedItems": False}, [[1]], [[1, 2]]),
        (7, {"type": "string", "nullable": True}, ["a"], [None]),
        (7, {"oneOf": [{"type": "null"}, {"dependentRequired": {"a": ["b"]}}]}, [{}], [None, {"a": 1}]),
        (2019, {"prefixItems": [INTEGER], "unevaluatedItems": False}, [[]], [[1]]),
        (2019, {"contains": INTEGER, "unevaluatedItems": {"const": 1}}, [[1]], [[2]]),
        (
            2020,
            {"dependencies": {"a": {"properties": {"a": {}}}}, "unevaluatedProperties": False},
            [{}],
            [{"a": 1}],
        ),
    ],
)
def test_foreign_keyword_does_not_relax_its_siblings(draft, schema, accepted, rejected):
    check_schema({"$schema": URIS[draft], **schema}, accepted, rejected)


@pytest.mark.parametrize("draft", [6, 7])
def test_random_schemas_are_valid_under_the_declared_draft(draft):
    for seed in range(60):
        generator = random.Random(f"{draft} {seed}")
        schema = {"$schema": URIS[draft], "allOf": [generate_schema(generator, depth=2)]}
        try:
            grammar = schema_to_grammar(schema)
        except SchemaError:
            continue
        for value in (generate_value(generator) for _ in range(20)):
            assert not grammar.accepts(json.dumps(value)) or is_valid_value(schema, value), (
                schema,
                value,
            )
        check_walks(schema, grammar, generator, 3)


@pytest.mark.parametrize("unset", [None, [], {}])
def test_unset_keywords_constrain_nothing(unset):
    keywords = ["type", "required", "properties", "anyOf", "oneOf", "allOf", "$ref", "pattern", "format"]
    keywords += ["minimum", "maxLength", "items", "additionalProperties", "dependencies", "$schema", "$defs"]
    check_schema(
        {**dict.fromkeys(keywords, unset), "minProperties": 1}, [{"a": 1}, [1], "x", 2], [{}], walks=0
    )


def test_empty_values_with_a_meaning_are_kept():
    for constant in (None, [], {}):
        check_schema({"const": constant, "default": None}, [constant], [1])
    properties = {"a": {"enum": []}, "b": {"not": {}}, "c": {"enum": None, "not": None}, "d": []}
    check_schema({"properties": properties}, [{"c": 1, "d": 1}], [{"a": 1}, {"b": 1}], walks=0)
