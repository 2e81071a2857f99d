"""What the grammar lets a model write when it has tools, and what the parser makes of it."""

import json

import pytest

from server.constraints.specs import Constraint, JsonStyle, OneOf, Tool
from server.errors import RequestError
from tests.support.fake_models import (
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_function_tool,
    make_schema_constraint,
)

WEATHER = make_function_tool("weather", make_closed_object(city={"type": "string"}))
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
TOOLS = [WEATHER, make_function_tool("now")]
OSLO = '{"city": "Osl\\"}é"}'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
FIRST, SECOND = f'{{"name": "weather", "arguments": {OSLO}}}', '{"name": "now", "arguments": {}}'
TWO_CALLS = {
    "plain": f"{FIRST}\n{SECOND}",
    "qwen": f"<tool_call>\n{FIRST}\n</tool_call>\n{NOW}",
    "llama": f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters"),
    "mistral-list": f"[TOOL_CALLS] [{FIRST}, {SECOND}]",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}",
    "granite": f"<|tool_call|>[{FIRST}, {SECOND}]",
}


def format_hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(("family", "text"), TWO_CALLS.items())
def test_each_family_calls_in_its_own_format(family, text):
    output = get_fake_model(family).parse_output(make_chat_spec(tools=TOOLS), f"Wait.\n{text}")
    assert (output.text, output.finish_reason) == ("Wait.", "tool_calls")
    assert output.tool_calls == [("weather", OSLO), ("now", "{}")]
    for invalid in (text.replace("city", "town"), text.replace("weather", "made_up")):
        assert not get_fake_model(family).allows(make_chat_spec(tools=TOOLS), f"Wait. {invalid}")
    assert not get_fake_model(family).allows(make_chat_spec(tools=TOOLS, mode="none"), text)
    assert not get_fake_model(family).allows(make_chat_spec(tools=TOOLS, parallel=False), text)
    assert (
        get_fake_model(family)
        .parse_output(make_chat_spec(make_schema_constraint(make_closed_object()), TOOLS), text)
        .tool_calls
        == output.tool_calls
    )


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, {"text", "content", "weather", "now"}),
        ({"mode": "none"}, {"text", "content"}),
        ({"mode": "required"}, {"weather", "now"}),
        ({"mode": "required", "allowed": ("now",)}, {"now"}),
        ({"allowed": ("weather",)}, {"text", "content", "weather"}),
        ({"constraint": make_schema_constraint(make_closed_object())}, {"content", "weather", "now"}),
        ({"constraint": make_schema_constraint(make_closed_object()), "mode": "none"}, {"content"}),
        (
            {"constraint": make_schema_constraint(make_closed_object()), "mode": "required"},
            {"weather", "now"},
        ),
        ({"constraint": OneOf(("Hi <tool",), "choice")}, {"text", "weather", "now"}),
    ],
)
def test_tool_choice(options, allowed):
    texts = {"text": "Hi <tool", "content": "{}", "weather": format_hermes_call("weather", OSLO), "now": NOW}
    spec = make_chat_spec(tools=TOOLS, **options)
    assert {name for name, text in texts.items() if get_fake_model("qwen").allows(spec, text)} == allowed


def test_constraint_that_admits_any_text_cannot_start_an_unchecked_call():
    spec = make_chat_spec(Constraint("gbnf", "root ::= root . | ", "grammar"), TOOLS)
    assert not get_fake_model("qwen").allows(spec, format_hermes_call("made_up", "{}"))
    assert get_fake_model("qwen").parse_output(spec, NOW).tool_calls == [("now", "{}")]
    assert get_fake_model("qwen").parse_output(spec, "<tool").text == "<tool"
    with pytest.raises(RequestError, match=r"`grammar` combined with `tools`.*could be any text"):
        get_fake_model("qwen").start(make_chat_spec(Constraint("gbnf", "root ::= !<[5]>+", "grammar"), TOOLS))


@pytest.mark.parametrize(
    "content_schema",
    [
        {"type": "object"},
        {"properties": {"name": {"type": "string"}, "parameters": {}}},
        True,
        {
            "$schema": DRAFT_7,
            "$ref": "#/definitions/A",
            "definitions": {"A": {}},
        },
    ],
)
def test_content_may_look_like_a_call_that_has_no_marker(content_schema):
    llama, spec = get_fake_model("llama"), make_chat_spec(make_schema_constraint(content_schema), TOOLS)
    for content in ('{"name": "weather"}', '{"name": "Ann", "parameters": 1}'):
        assert llama.parse_output(spec, content).text == content
    assert not llama.allows(spec, '{"name": "weather", "parameters": 1}')
    assert llama.parse_output(spec, '{"name": "now", "parameters": {}}').tool_calls == [("now", "{}")]


def test_truncated_tool_call_finishes_with_length():
    output = get_fake_model("qwen").parse_output(
        make_chat_spec(tools=TOOLS), '<tool_call>\n{"name": "weather", "arguments": {"ci', "length"
    )
    assert (output.text, output.tool_calls, output.finish_reason) == ("", [("weather", '{"ci')], "length")
    output = get_fake_model("qwen").parse_output(
        make_chat_spec(tools=TOOLS), '<tool_call>\n{"name": "wea', "length"
    )
    assert (output.text, output.tool_calls, output.finish_reason) == ("", [], "length")


def test_stop_strings_end_the_text_and_never_a_call():
    spec = make_chat_spec(tools=TOOLS, spec_fields={"stop_strings": ("now", "Hmm")})
    assert get_fake_model("qwen").parse_output(spec, f"Hm{NOW}").finish_reason == "tool_calls"
    output = get_fake_model("qwen").parse_output(spec, f"Not now.{NOW}")
    assert (output.text, output.tool_calls, output.finish_reason, output.stopped_by) == (
        "Not ",
        [],
        "stop",
        "now",
    )


def test_each_tool_has_its_own_definitions():
    tools = [
        make_function_tool(
            name, make_closed_object(x={"$ref": "#/$defs/X"}) | {"$defs": {"X": {"const": name}}}
        )
        for name in "ab"
    ]
    allowed = [
        get_fake_model("qwen").allows(make_chat_spec(tools=tools), format_hermes_call(name, '{"x": "b"}'))
        for name in "ab"
    ]
    assert allowed == [False, True]


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"type": ["object", "string"]},
        {"type": "object", "nullable": True},
        {"$schema": DRAFT_7, "type": "object", "$ref": "#/definitions/A", "definitions": {"A": {}}},
    ],
)
def test_arguments_are_an_object_whatever_else_the_schema_admits(parameters):
    spec = make_chat_spec(tools=[make_function_tool("f", parameters)])
    assert get_fake_model("qwen").allows(spec, format_hermes_call("f", '{"a": [{}]}'))
    assert not any(
        get_fake_model("qwen").allows(spec, format_hermes_call("f", value))
        for value in ('"a"', "null", "null}")
    )


A, B = ({"properties": {key: {}}} for key in "ab")


@pytest.mark.parametrize(
    ("parameters", "allowed"),
    [
        (A, ["", "a"]),
        ({"type": "object", "properties": {}, "title": "f"}, [""]),
        ({"allOf": [A, {"$ref": "#/$defs/B"}], "$defs": {"B": B}}, ["", "a", "ab"]),
        (A | {"required": ["b"]}, ["ab"]),
        (A | {"minProperties": 2}, ["ab", "ac"]),
        (A | {"additionalProperties": True}, ["", "a", "ab", "ac"]),
        ({"allOf": [A, {"additionalProperties": {}}]}, ["", "a", "ab", "ac"]),
        ({"type": "object"}, ["", "a", "ab", "ac"]),
    ],
)
def test_arguments_have_undeclared_keys_only_where_the_schema_asks(parameters, allowed):
    spec = make_chat_spec(tools=[make_function_tool("f", parameters)])
    tool_calls = {
        keys: format_hermes_call("f", json.dumps(dict.fromkeys(keys, 1))) for keys in ("", "a", "ab", "ac")
    }
    assert [keys for keys, call in tool_calls.items() if get_fake_model("qwen").allows(spec, call)] == allowed


@pytest.mark.parametrize("name", ['a" | "b', "<tool_call>", "a\\\n", "[ARGS]"])
def test_name_is_only_text(name):
    spec = make_chat_spec(tools=[make_function_tool(name)], mode="required")
    assert get_fake_model("qwen").parse_output(spec, format_hermes_call(name, "{}")).tool_calls == [
        (name, "{}")
    ]


def test_custom_tools_give_their_input_unescaped():
    tools = [Tool("run", "", is_custom=True), Tool("dial", "", is_custom=True, pattern=r'"\d+"')]
    text = 'print("é🙂\\")\n'
    assert get_fake_model("qwen").parse_output(
        make_chat_spec(tools=tools), format_hermes_call("run", json.dumps({"input": text}))
    ).tool_calls == [("run", text)]
    assert get_fake_model("qwen").parse_output(
        make_chat_spec(tools=tools), format_hermes_call("dial", '{"input": "\\"12\\""}')
    ).tool_calls == [("dial", '"12"')]
    assert not get_fake_model("qwen").allows(
        make_chat_spec(tools=tools), format_hermes_call("dial", '{"input": "12"}')
    )


def test_hundreds_of_tools():
    tools = [
        make_function_tool(f"tool_{n}", make_closed_object(**{f"at_{n}": {"format": "email"}}))
        for n in range(500)
    ]
    text = '{"name": "tool_49", "parameters": {"at_49": "a@b.cd"}}'
    assert get_fake_model("llama").parse_output(
        make_chat_spec(OneOf(("{}",), ""), tools), text
    ).tool_calls == [("tool_49", '{"at_49": "a@b.cd"}')]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"tools": [WEATHER, make_function_tool("f", make_closed_object(x={"type": "int"}))]},
            r"tools\.f.*'f'.*#/properties/x",
        ),
        (
            {"tools": [WEATHER, make_function_tool("f", make_closed_object(x=False))]},
            "'f'.*no value satisfies",
        ),
        ({"tools": [make_function_tool("f", {"type": "string"})]}, "'f'.*no (object|value) satisfies"),
        ({"tools": [Tool("f", "tools[0]", is_custom=True, pattern="a)")]}, "'f'.*unmatched"),
        ({"tools": [WEATHER, WEATHER]}, "2 tools have the name 'weather'"),
        ({"tools": TOOLS, "allowed": ("then",)}, "'then', which is not in `tools`"),
        ({"tools": TOOLS, "mode": "required", "allowed": ()}, "no tool to call"),
        ({"tools": TOOLS, "constraint": make_schema_constraint(False)}, "`response_format`"),
    ],
)
def test_errors_name_their_location(options, message):
    with pytest.raises(RequestError, match=message):
        get_fake_model("qwen").start(make_chat_spec(**options))


@pytest.mark.parametrize(
    "content_schema",
    [
        {
            "$ref": "#/$defs/A",
            "allOf": [{"type": "object"}],
            "$defs": {"A": {"additionalProperties": True, "properties": {"x": {"$ref": "#/allOf/0"}}}},
        },
        {"type": "object", "properties": {"x": {"$ref": "#"}}, "additionalProperties": True},
    ],
)
def test_excluding_calls_leaves_references_unchanged(content_schema):
    llama, spec = get_fake_model("llama"), make_chat_spec(make_schema_constraint(content_schema), TOOLS)
    assert not llama.allows(spec, '{"name": "now", "parameters": 1}')
    assert not llama.allows(spec, '{"x": 1}')
    for content in (
        '{"x": {"x": 1}}' if "$ref" in content_schema else "{}",
        '{"x": {"name": "now", "parameters": 1}}',
    ):
        assert llama.parse_output(spec, content).text == content


@pytest.mark.parametrize(("key_order", "allowed"), [(None, ["ab", "ba"]), ("declared", ["ab"])])
def test_key_order_applies_to_arguments(key_order, allowed):
    tool = make_function_tool("f", {"properties": {"a": {}, "b": {}}, "required": ["b"]})
    spec = make_chat_spec(tools=[tool], spec_fields={"json_style": JsonStyle(key_order=key_order)})
    tool_calls = {keys: format_hermes_call("f", json.dumps(dict.fromkeys(keys, 1))) for keys in ("ab", "ba")}
    assert [keys for keys, call in tool_calls.items() if get_fake_model("qwen").allows(spec, call)] == allowed


def test_empty_keywords_reach_the_template_with_their_usual_types():
    spec = make_chat_spec(
        tools=[make_function_tool("f", {"type": "object", "properties": [], "required": None})]
    )
    assert '"properties": {}, "required": []' in get_fake_model("qwen").render_prompt(spec)
    assert get_fake_model("qwen").parse_output(spec, format_hermes_call("f", "{}")).tool_calls == [
        ("f", "{}")
    ]
