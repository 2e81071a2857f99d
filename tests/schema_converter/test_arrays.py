import random

import pytest

from tests.schema_converter.checks import Text, check_schema
from tests.support.schema_oracle import is_valid_value

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def make_array(**keywords):
    return {"type": "array", **keywords}


def make_unique_array(items, **keywords):
    return make_array(items=items, uniqueItems=True, **keywords)


def test_item_counts_are_enforced():
    check_schema(
        make_array(items=INTEGER, minItems=2, maxItems=3), [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4], [1, "a"]]
    )
    check_schema(make_array(maxItems=0), [[]], [[1]])
    check_schema(make_array(items=False), [[]], [[1]])


def test_both_tuple_syntaxes_are_enforced():
    accepted, rejected = [["a", 1], ["a", 1, True, False]], [["a"], [1, "a"], ["a", 1, 2]]
    check_schema(
        make_array(prefixItems=[STRING, INTEGER], items={"type": "boolean"}, minItems=2), accepted, rejected
    )
    old = make_array(items=[STRING, INTEGER], additionalItems={"type": "boolean"}, minItems=2)
    check_schema({"$schema": "http://json-schema.org/draft-07/schema#", **old}, accepted, rejected)
    check_schema(make_array(prefixItems=[STRING, INTEGER], maxItems=1), [[], ["a"]], [["a", 1]])


def test_contains_is_enforced():
    check_schema(make_array(contains=INTEGER, maxItems=3), [["a", 1], [1, 2, "a"]], [[], ["a"], [1, 1, 1, 1]])
    counted = make_array(contains={"const": 1}, minContains=2, maxContains=3)
    check_schema(counted, [[1, 2, 1], [1, 1, 1, "a"]], [[1], [1, 1, 1, 1], [1, 1, 1, 1.0]])


def test_unevaluated_items_is_enforced():
    schema = make_array(anyOf=[{"prefixItems": [INTEGER]}, {"contains": STRING}], unevaluatedItems=False)
    check_schema(schema, [[1], ["a", "b"], [1, "a"]], [[1, 2], ["a", 1]])


def test_duplicate_strings_are_rejected():
    check_schema(
        make_unique_array(STRING), [[], ["a", "ab", ""]], [["a", "b", "a"], Text(r'["a", "\u0061"]')]
    )


def test_exhausting_finite_unique_values_has_no_dead_end():
    letters = list("abcdefghijklmnop")
    check_schema(
        make_unique_array({"enum": letters}, minItems=2), [letters[::-1]], [["a"], ["a", "b", "a"]], walks=20
    )
    check_schema(
        make_unique_array({"type": "integer", "minimum": 1, "maximum": 3}, minItems=3),
        [[3, 1, 2]],
        [[1, 2, 2]],
    )
    check_schema(
        make_unique_array({"type": "string", "pattern": "^[ab]$"}, minItems=2), [["b", "a"]], [["a", "a"]]
    )


def test_unique_numbers_differ_as_values():
    repeats = ["[1, 1.0]", "[10, 1e1]", "[0, -0]", "[0.1, 0.10000000000000000001]"]
    check_schema(make_unique_array({"type": "number"}), [[1, 1.5, 10]], [*map(Text, repeats)])
    check_schema(
        make_unique_array({"anyOf": [{"const": 1e-7}, {"type": "number"}]}), [], [Text("[1e-07, 0.0000001]")]
    )


def test_unique_objects_ignore_key_order():
    check_schema(
        make_unique_array({}),
        [[{"a": 1}, {"a": 2}, [1], 1, True]],
        [[{"a": 1, "b": 2}, {"b": 2, "a": 1}], [[1], [1]]],
    )
    first_order, second_order = {"properties": {"a": {}, "b": {}}}, {"properties": {"b": {}, "a": {}}}
    check_schema(
        make_unique_array({"type": "object", "anyOf": [first_order, second_order]}),
        [[{"a": 1, "b": 2}, {"a": 2, "b": 1}]],
        [[{"a": 1, "b": 2}, {"b": 2, "a": 1}]],
    )


def test_nested_unique_arrays_are_enforced():
    check_schema(
        make_unique_array(make_unique_array({"enum": [1, 2]})), [[[1, 2], [2, 1]]], [[[1, 1]], [[1], [1]]]
    )
    check_schema(
        make_unique_array(make_unique_array(STRING)), [[["a"], ["b"]]], [[["a", "a"]], [["a"], ["a"]]]
    )


def test_uniqueness_of_tuples_and_its_negation():
    flag = {"type": "boolean"}
    check_schema(make_unique_array(False, prefixItems=[flag, flag]), [[True, False]], [[True, True]])
    check_schema(
        make_array(items=flag, **{"not": {"uniqueItems": True}}), [[True, False, True]], [[True, False], []]
    )


def test_unique_items_combines_with_contains():
    accepted = [["base"], ["base", "a", "b"], ["a", "b", "base"], ["a", "base", "b"]]
    rejected = [[], ["a"], ["base", "base"], ["a", "base", "a"], ["base", "a", "a"]]
    check_schema(make_unique_array(STRING, contains={"const": "base"}), accepted, rejected)
    check_schema(
        make_unique_array({"enum": ["base", *"abcdefghijklmnop"]}, contains={"const": "base"}),
        accepted,
        rejected,
    )


def test_unique_items_combines_with_counted_contains():
    schema = make_unique_array(
        INTEGER, contains={"minimum": 10}, minContains=2, maxContains=3, minItems=3, maxItems=100
    )
    accepted = [[10, 11, 12], [1, 10, 11], [10, 1, 11], [10, 11, *range(-98, 0)], [*range(-98, 0), 10, 11]]
    rejected = [[10, 11], [10, 1, 2], [10, 10, 1], [10, 11, 12, 13], [10, 11, *range(-99, 0)]]
    check_schema(schema, accepted, rejected)


def test_negated_unique_items_over_an_infinite_set():
    def make_non_unique_array(items):
        return make_array(items=items, **{"not": {"uniqueItems": True}})

    check_schema(make_non_unique_array(INTEGER), [[1, 1], [500, 7, 600, 7, 700]], [[], [1], [1, 2]])
    check_schema(make_non_unique_array({"type": "integer", "minimum": 1000}), [[1001, 1001]], [[1000, 1001]])
    check_schema(make_non_unique_array(STRING), [["a", "word", "a"]], [["a", "b"]])
    check_schema(make_non_unique_array({}), [[1, 1], [None, 1, None], [{}, {}]], [[1, True], [0, False]])
    record = {"type": "object", "properties": {"id": INTEGER}, "required": ["id"]}
    check_schema(make_non_unique_array(record), [[{"id": 2}, {"id": 2}]], [[{"id": 1}, {"id": 2}]])


@pytest.mark.parametrize("seed", range(40))
def test_random_unique_arrays_with_contains_are_valid(seed):
    generator = random.Random(seed)
    filters = [
        {"const": 1},
        {"enum": [1, 2, "a"]},
        {"minimum": 3},
        {"maximum": 2},
        INTEGER,
        {"multipleOf": 2},
    ]
    items = generator.choice([INTEGER, {}, {"enum": list(range(14))}, {**INTEGER, "minimum": 0}])
    counts = generator.sample(["minContains", "maxContains", "minItems", "maxItems"], 2)
    schema = make_unique_array(items, contains=generator.choice(filters))
    schema |= {keyword: generator.randrange(3) + 2 * keyword.startswith("max") for keyword in counts}
    if generator.random() < 0.3:
        schema["allOf"] = [{"contains": generator.choice(filters)}]
    arrays = [generator.choices(range(6), k=generator.randrange(5)) for _ in range(40)]
    valid = [value for value in arrays if is_valid_value(schema, value)]
    if valid:
        check_schema(
            schema,
            [value for value in valid if len(value) < 2],
            [candidate for candidate in arrays if candidate not in valid],
        )
