"""A schema is shown as JSON, unless the output could copy it."""

import json

import pytest

from server.chat.prompt.instructions import format_schema_instruction
from server.chat.prompt.schema_outline import render_outline

STRING = {"type": "string"}
COUNTS = {"type": "object", "additionalProperties": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "is_shown_as_json"),
    [
        ({"type": "object", "properties": {"city": STRING}}, True),
        ({"type": "object", "properties": {"type": {"enum": ["bug"]}}, "additionalProperties": False}, True),
        ({"type": "array", "items": STRING}, True),
        (True, True),
        (COUNTS, False),
        ({"type": "object", "description": "Anything."}, False),
        ({"properties": {"counts": {"anyOf": [COUNTS, {"type": "null"}]}}}, False),
        ({"properties": {"city": STRING}, "additionalProperties": {}}, False),
        ({"title": "Book", "properties": {"title": STRING}}, False),
    ],
)
def test_only_a_copyable_schema_becomes_an_outline(schema, is_shown_as_json):
    instruction = format_schema_instruction(json.dumps(schema), "The purpose.", has_tools=False)
    assert instruction.startswith("The purpose.\nReply with")
    assert (json.dumps(schema) in instruction) == is_shown_as_json
    assert is_shown_as_json or "additionalProperties" not in instruction


def test_outline_has_keys_types_constraints_and_descriptions():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    schema = {
        "type": "object",
        "properties": {
            "title": {"type": "string", "title": "Title", "maxLength": 9, "description": "The heading."},
            "state": {"anyOf": [{"enum": ["open", "shut"]}, {"type": "null"}], "default": None},
            "nodes": {"$defs": {"Node": node}, "type": "array", "items": {"$ref": "#/$defs/Node"}},
            "pair": {"type": "array", "prefixItems": [STRING, {"const": 1}]},
        },
        "required": ["title"],
    }
    assert render_outline(schema).splitlines() == [
        "object with these keys:",
        '- "title" (string, maxLength 9): The heading.',
        '- "state" (one of "open", "shut" or null, optional)',
        '- "nodes" (array of Node object, optional)',
        '  - "next" (same type as Node, optional)',
        '- "pair" (array, optional)',
        "  - item 1 (string)",
        "  - item 2 (1)",
    ]


@pytest.mark.parametrize(
    "keyword",
    ["type", "properties", "required", "$ref", "allOf", "anyOf", "enum", "items", "prefixItems", "title"],
)
def test_outline_accepts_a_malformed_schema(keyword):
    """The prompt is rendered before the converter reports the error."""
    for value in (None, [], {}, 1, "#/x/0", [None, {}], {"a": [1]}):
        schema = {"type": ["object", "array"], "additionalProperties": True, keyword: value}
        assert format_schema_instruction(json.dumps(schema), None, has_tools=False).startswith(
            "Reply with a JSON"
        )


def test_outline_expands_each_definition_once():
    definitions = {
        f"D{index}": {"properties": {key: {"$ref": f"#/$defs/D{index + 1}"} for key in "ab"}}
        for index in range(1000)
    }
    assert len(render_outline({"$ref": "#/$defs/D0", "$defs": definitions})) < 10_000
