"""A constraint in a request is enforced or rejected, however it is wrapped."""

from typing import get_args

import pytest

from schema_converter import KEY_ORDERS
from server.api.protocols.chat import ChatRequest
from server.constraints.specs import JsonStyle, KeyOrder
from server.errors import RequestError
from tests.support.fake_models import (
    get_fake_model,
)

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {}}, "required": ["a", "b"]}
ENVELOPE = {"name": "answer", "strict": True, "schema": SCHEMA}
FUNCTION = {"name": "f", "parameters": SCHEMA}


def make_spec(**fields):
    return ChatRequest.read({"messages": [{"role": "user", "content": "Hi"}]} | fields).to_spec()


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": ENVELOPE},
        {"json_schema": {"type": "json_schema", "json_schema": ENVELOPE}},
        {"response_format": {"type": "json_object", "schema": ENVELOPE}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": ENVELOPE}}},
        {"nvext": {"guided_json": SCHEMA, "annotations": ["token_ids"]}},
        {"json_schema": SCHEMA, "metadata": {"grammar": "a label"}},
    ],
)
def test_wrapped_schema_is_enforced_with_declared_keys_only(fields):
    texts = ['{"a": 1, "b": 2}', "{}", '{"a": 1, "b": 2, "c": 3}']
    assert [get_fake_model("plain").allows(make_spec(**fields), text) for text in texts] == [
        True,
        False,
        False,
    ]


def test_nvext_choice_is_enforced():
    spec = make_spec(nvext={"guided_choice": ["yes"]})
    assert [get_fake_model("plain").allows(spec, text) for text in ("yes", "no")] == [True, False]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"json_schema": False}, "json_schema"),
        ({"guided_json": []}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"nvext": {"guided_choice": []}}, "nvext.guided_choice"),
        ({"nvext": {"guided_lark": "start: A"}}, "nvext.guided_lark"),
        ({"nvext": {"guided_regex": "a"}, "guided_regex": "b"}, "nvext.guided_regex"),
        ({"json_schema": FUNCTION}, "json_schema"),
        ({"json_schema": ENVELOPE | {"version": 2}}, "json_schema"),
        ({"json_schema": {"type": "object", "city": {"type": "string"}}}, "json_schema"),
        ({"generation_config": {"responseSchema": SCHEMA}}, "generation_config.responseSchema"),
        ({"parameters": {"grammar": {"type": "json", "value": SCHEMA}}}, "parameters.grammar"),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "output_config.format"),
        ({"output_schema": SCHEMA}, "output_schema"),
        ({"tools": [{"function": {"name": "f"}, "parameters": SCHEMA}]}, "tools[0].parameters"),
        ({"tools": [{"type": "custom", **FUNCTION}]}, "tools[0].parameters"),
        ({"tools": [{"name": "f", "format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": [{"name": "f", "input_schema": {"$ref": "#/$defs/A"}}]}, "tools[0].input_schema"),
        ({"key_order": "sorted"}, "key_order"),
    ],
)
def test_unenforceable_constraint_is_rejected(fields, param):
    with pytest.raises(RequestError) as error:
        get_fake_model("plain").start(make_spec(**fields))
    assert error.value.param == param


def test_style_fields_reach_the_spec():
    assert get_args(KeyOrder) == KEY_ORDERS
    assert make_spec().json_style == JsonStyle()
    assert make_spec(whitespace="compact", key_order="any").json_style == JsonStyle("compact", "any")


def test_whitespace_applies_to_tool_arguments():
    spec = make_spec(tools=[FUNCTION], tool_choice="required", whitespace="compact")
    tool_calls = [f'{{"name": "f", "arguments": {text}}}' for text in ('{"a":1,"b":2}', '{"a": 1, "b": 2}')]
    assert [get_fake_model("plain").allows(spec, call) for call in tool_calls] == [True, False]
