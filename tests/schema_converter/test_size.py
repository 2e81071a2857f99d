"""Large schemas convert with work that is linear in their size, counted in calls rather than time."""

import cProfile
import json
import pstats

import pytest

from schema_converter import schema_to_grammar

INTEGER = {"type": "integer"}


def make_closed_object(properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def make_tagged_tools(size):
    tools = [
        make_closed_object({"name": {"const": f"t{n}"}, "input": make_closed_object({"x": INTEGER})})
        for n in range(size)
    ]
    return {"oneOf": tools}, {"name": "t7", "input": {"x": 1}}


def make_keyed_tools(size):
    return {"oneOf": [make_closed_object({f"t{n}": INTEGER}) for n in range(size)]}, {"t7": 1}


def make_optional_properties(size):
    return {"properties": {f"p{n}": INTEGER for n in range(size)}}, {"p7": 1, f"p{size - 1}": 1, "extra": 1}


def make_counted_properties(size):
    return {**make_optional_properties(size)[0], "maxProperties": 2}, {"p7": 1, "p9": 1}


def make_enumeration(size):
    return {"type": "string", "enum": [f"v{n}" for n in range(size)]}, "v7"


def make_titled_constants(size):
    return {"oneOf": [{"const": f"v{n}", "title": str(n)} for n in range(size)]}, "v7"


def make_deep_objects(size):
    schema = INTEGER
    for _ in range(size):
        schema = {"properties": {"inner": schema}}
    return schema, {"inner": {"inner": {}}}


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (make_tagged_tools, 500),
        (make_keyed_tools, 500),
        (make_optional_properties, 1000),
        (make_counted_properties, 1000),
        (make_enumeration, 10_000),
        (make_titled_constants, 2000),
        (make_deep_objects, 2000),
    ],
)
def test_work_is_linear(make, size):
    calls = []
    for schema, value in (make(size // 10), make(size)):
        profile = cProfile.Profile()
        grammar = profile.runcall(schema_to_grammar, schema)
        assert grammar.accepts(json.dumps(value))
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 11 * calls[0]
