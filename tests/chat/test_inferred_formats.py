"""The inferred format accepts and parses the template's own calls, and allows only valid arguments."""

import json
import random
from functools import cache

import jsonschema
import pytest

from server.chat.formats.call_inference import CallRenderer
from server.chat.formats.inference import create_prober, infer_formats
from server.chat.formats.probes import NAMES
from server.chat.generation_spec import Message, ToolCall
from server.constraints.specs import JsonStyle, LarkPattern, Tool
from tests.support.call_templates import CALL_FAMILIES, build_template
from tests.support.fake_models import (
    FAMILIES,
    create_fake_model,
    get_fake_model,
    make_chat_spec,
    make_closed_object,
    make_function_tool,
    make_schema_constraint,
    read_output,
)
from tests.support.lark_grammars import PATCH, PATCH_GRAMMAR

TEXTS = ["", "12", "null", "True", "a\nb\n", "\n x ", 'say "hi"', "it's", "<b> </i", "{[,:", "\\n", "é🙂"]
KEYS = ["a", "ab", "file path", "z_1", "größe"]
PARAMETER_FAMILIES = ["xml", "xml-tokens", "xml-typed", "delimited", "python"]


def infer_family_formats(fake_model):
    prober = create_prober(fake_model.tokenizer, fake_model.tokenizer.chat_template)
    return prober, infer_formats(prober)


@cache
def get_renderer(family):
    prober, formats = infer_family_formats(get_fake_model(family))
    return CallRenderer(prober, formats.reasoning.format)


def make_call_spec(schema, **options):
    return make_chat_spec(tools=[make_function_tool(name, schema) for name in NAMES], **options)


def parse_arguments(output):
    return [json.loads(arguments) for _, arguments in output.tool_calls]


def generate_object(rng, depth):
    members = {key: generate_value(rng, depth) for key in rng.sample(KEYS, rng.randrange(1, 4))}
    required = [key for key in members if rng.random() < 0.5]
    schema = {"type": "object", "properties": {key: members[key][0] for key in members}, "required": required}
    keys = list(required)
    for key in members:
        if key not in required and rng.random() < 0.7:
            keys.insert(rng.randrange(len(keys) + 1), key)
    return schema, {key: members[key][1] for key in keys}


def generate_value(rng, depth):
    """Returns a schema and a value that is valid under it."""
    text = rng.choice(TEXTS)
    options = [
        *[({"type": "string"}, text)] * 3,
        ({"type": "string", "maxLength": 5, "pattern": "^[a-z]+[0-9]$"}, "ab1"),
        ({"enum": ["on", "1", "two words"]}, rng.choice(["1", "two words"])),
        ({"type": "integer", "minimum": -5}, rng.randrange(-5, 500)),
        ({"type": "number"}, 0.25),
        ({"type": "boolean"}, rng.random() < 0.5),
        ({"type": ["string", "null"]}, rng.choice([None, "12", "nullable", '"x"'])),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, rng.choice([7, "7 up", "null"])),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 10]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {}),
    ]
    if depth:
        item_schema, item = generate_value(rng, depth - 1)
        options += [
            ({"type": "array", "items": item_schema}, [item, item]),
            generate_object(rng, depth - 1),
        ] * 2
    return rng.choice(options)


@pytest.mark.parametrize("family", CALL_FAMILIES)
def test_template_calls_round_trip_under_random_schemas(family):
    rng, fake_model = random.Random(family), get_fake_model(family)
    for _ in range(15):
        schema, value = generate_object(rng, 2)
        expected = [value] * (1 if family == "channels" else 2)
        text = get_renderer(family).render_calls(*expected)
        choices = fake_model.start_choices(make_call_spec(schema, mode=rng.choice(["auto", "required"])), 3)
        tokens = [*fake_model.encode(text), fake_model.eos_token]
        assert fake_model.accepts_tokens(tokens), (schema, text)
        offset = rng.randrange(1, len(tokens))
        groupings = ([tokens], [[token] for token in tokens], [tokens[:offset], tokens[offset:]])
        for choice, groups in zip(choices, groupings, strict=True):
            output = read_output(choice, groups, "stop")
            assert (output.text, parse_arguments(output)) == ("", expected), text


OPEN_SCHEMAS = [
    {"type": "object", "maxProperties": 3},
    {"properties": {"a": {}}, "additionalProperties": {"type": "integer"}},
    make_closed_object(a={"type": "array", "items": {"enum": ["x", "y z", None]}, "uniqueItems": True}),
    {
        "anyOf": [
            make_closed_object(a={"type": "string"}),
            make_closed_object(a={"const": 1}, b={"const": "1"}),
        ]
    },
]


@pytest.mark.parametrize("family", PARAMETER_FAMILIES)
def test_sampled_arguments_are_valid(family):
    rng, fake_model, call_count = random.Random(family), get_fake_model(family), 0
    call_format = infer_family_formats(fake_model)[1].calls
    phrases = [*call_format.parameter_syntax.markup, *call_format.end_tags, *TEXTS, "'", '"', "]", "}", "[1"]
    for schema in [*OPEN_SCHEMAS, *(generate_object(rng, 1)[0] for _ in range(6))]:
        for choice in fake_model.start_choices(make_call_spec(schema, mode="required", parallel=False), 6):
            tokens = fake_model.sample_tokens(rng, [*filter(None, phrases)], 300)
            if tokens[-1] == fake_model.eos_token:
                (arguments,) = parse_arguments(read_output(choice, [[token] for token in tokens], "stop"))
                jsonschema.validate(arguments, schema)
                call_count += 1
    assert call_count >= 15


@pytest.mark.parametrize("family", PARAMETER_FAMILIES)
def test_undeclared_keys_are_distinct(family):
    fake_model, spec = get_fake_model(family), make_call_spec({"type": "object"})
    arguments = {"key": "x", "key_b": 1, "other key": [True]}
    text = get_renderer(family).render_calls(arguments)
    assert parse_arguments(fake_model.parse_output(spec, text)) == [arguments]
    assert not fake_model.allows(spec, text.replace("key_b", "key"))


@pytest.mark.parametrize(("key_order", "expected"), [(None, "ab ba"), ("declared", "ab")])
@pytest.mark.parametrize("family", ["xml", "python"])
def test_key_order_applies_to_parameters(family, key_order, expected):
    schema = {"properties": {"a": {}, "b": {}}, "required": ["b"]}
    spec = make_call_spec(schema, spec_fields={"json_style": JsonStyle(key_order=key_order)})
    calls = {keys: get_renderer(family).render_calls(dict.fromkeys(keys, 1)) for keys in ("a", "ab", "ba")}
    assert [
        keys for keys, call in calls.items() if get_fake_model(family).allows(spec, call)
    ] == expected.split()


@pytest.mark.parametrize("family", PARAMETER_FAMILIES)
def test_custom_tool_input_is_the_raw_string(family):
    spec = make_chat_spec(
        tools=[Tool(NAMES[0], "", is_custom=True), Tool(NAMES[1], "", None, None, True, r"\d+")]
    )
    text = get_renderer(family).render_calls({"input": 'print("é")\n'}, {"input": "12"})
    output = get_fake_model(family).parse_output(spec, text)
    assert output.tool_calls == [(NAMES[0], 'print("é")\n'), (NAMES[1], "12")]
    assert not get_fake_model(family).allows(spec, text.replace("12", "1x"))


@pytest.mark.parametrize("family", ["xml", "delimited", "python"])
@pytest.mark.parametrize(
    ("grammar", "text"),
    [(PATCH_GRAMMAR, PATCH), ('start: "(" start ")" | /[a-z]+/', "((a))")],
    ids=["patch", "recursive"],
)
def test_custom_tool_input_follows_a_lark_grammar(family, grammar, text):
    spec = make_chat_spec(tools=[Tool(NAMES[0], "", is_custom=True, pattern=LarkPattern(grammar))])
    fake_model, renderer = get_fake_model(family), get_renderer(family)
    assert fake_model.parse_output(spec, renderer.render_calls({"input": text})).tool_calls == [
        (NAMES[0], text)
    ]
    assert not fake_model.allows(spec, renderer.render_calls({"input": text[1:]}))


def test_string_parameters_stream_and_continue_a_prefill():
    prefill = f"<runs>\n<run={NAMES[0]}>\n<in=a>\nOs"
    spec = make_call_spec(
        make_closed_object(a={"type": ["string", "null"]}),
        messages=[Message("user", "Hi"), Message("assistant", prefill)],
        continue_final_message=True,
    )
    output = get_fake_model("xml").parse_output(spec, "lo\n</i", "length")
    assert output.tool_calls == [(NAMES[0], '{"a": "Oslo')]


REASONING_OUTPUTS = {
    "json-with-id": "\n<my:think>So.</my:think>",
    "delimited": "<|aside>plan\nSo.\n<aside|>",
    "channels": "<|channel|>analysis<|message|>So.<|next|><|turn|>assistant<|channel|>final<|message|>",
}


@pytest.mark.parametrize(("family", "block"), REASONING_OUTPUTS.items())
def test_inferred_reasoning_is_separate_from_content(family, block):
    fake_model, constraint = get_fake_model(family), make_schema_constraint(make_closed_object())
    for spec in (make_chat_spec(), make_chat_spec(constraint, max_reasoning_tokens=9), make_call_spec({})):
        output = fake_model.parse_output(spec, block + "{}")
        assert (output.reasoning, output.text) == ("So.", "{}")
    assert not fake_model.allows(make_chat_spec(constraint), block + "Hi")
    assert not fake_model.allows(make_chat_spec(max_reasoning_tokens=1), block + "Hi")


@pytest.mark.parametrize(("family", "block"), REASONING_OUTPUTS.items())
def test_prefills_continue_inferred_reasoning_and_content(family, block):
    for final, text, expected in (
        (Message("assistant", "", reasoning="S"), block.partition("S")[2] + "Hi", ("o.", "Hi")),
        (Message("assistant", "H", reasoning="So."), "i", ("", "i")),
        (Message("assistant", "H"), "i", ("", "i")),
    ):
        spec = make_chat_spec(messages=[Message("user", "Hi"), final], continue_final_message=True)
        output = get_fake_model(family).parse_output(spec, text)
        assert (output.reasoning, output.text) == expected


def test_recipient_may_follow_the_channel():
    text = f"<|channel|>commentary to=functions.{NAMES[0]} <|constrain|>json<|message|>{{}}"
    assert get_fake_model("channels").parse_output(make_call_spec({}), text).tool_calls == [(NAMES[0], "{}")]


@pytest.mark.parametrize("family", CALL_FAMILIES)
def test_tool_loop_prompt_equals_the_templates(family):
    fake_model, schema = get_fake_model(family), make_closed_object(a={"type": "string"})
    messages = [
        Message("user", "Hi"),
        Message("assistant", "", tool_calls=(ToolCall("id_1", "f", '{"a": "<x>"}'),), reasoning="So."),
        Message("tool", "Done.", call_id="id_1"),
    ]
    call = {"id": "id_1", "function": {"name": "f", "arguments": {"a": "<x>"}}}
    turns = [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [call],
            "reasoning_content": "So.",
            "thinking": "So.",
        },
        {"role": "tool", "content": "Done."},
    ]
    tool = {"type": "function", "function": {"name": "f", "description": "About f.", "parameters": schema}}
    expected = fake_model.tokenizer.apply_chat_template(
        turns, [tool], add_generation_prompt=True, tokenize=False
    )
    spec = make_chat_spec(tools=[make_function_tool("f", schema)], messages=messages)
    assert fake_model.render_prompt(spec) == expected


def test_format_that_fails_the_round_trip_falls_back_to_generic():
    call = "<run>{{ c.function.name }} {{ c.function.arguments | tojson | replace('true', 'yes') }}</run>"
    assert "generic" in create_fake_model(build_template(call)).service.format_description
    assert "XML-like" in get_fake_model("xml").service.format_description


def test_schema_that_the_template_rejects_is_simplified_for_the_prompt():
    signatures = (
        "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}"
        "{{ 'type:' + p.type }}{% endfor %}{% endfor %}"
    )
    fake_model = create_fake_model(signatures + FAMILIES["qwen"][0])
    spec = make_call_spec(make_closed_object(a={"type": ["integer", "null"]}))
    assert fake_model.render_prompt(spec).startswith("type:integer")
    assert fake_model.allows(spec, get_renderer("qwen").render_calls({"a": None}))
    assert fake_model.render_prompt(make_chat_spec()).startswith("<|turn|>user")


def test_template_that_renders_only_the_id_gets_ids_with_names():
    fake_model = create_fake_model(build_template("<run>{{ c.id }}<with>{{ c.function.arguments | tojson }}"))
    history = [Message("user", "Hi"), Message("assistant", "", tool_calls=(ToolCall("call_1", "f", "{}"),))]
    spec = make_chat_spec(tools=[make_function_tool("f")], messages=history)
    assert "<run>functions.f:0<with>{}" in fake_model.render_prompt(spec)
    assert fake_model.parse_output(spec, "<run>functions.f:1<with>{}").tool_calls == [("f", "{}")]
