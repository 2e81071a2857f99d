"""Each server's names for the request fields convert to the same `GenerationSpec`. No model is needed."""

import json
import sys
from dataclasses import replace

import pytest

from server import limits
from server.api.parsing import read_object
from server.api.protocols.chat import ChatRequest
from server.api.protocols.completions import CompletionRequest
from server.api.protocols.llama_cpp import LlamaCppRequest
from server.api.protocols.responses.request import ResponsesRequest
from server.chat.generation_spec import Message, ToolCall, ToolUse
from server.constraints.specs import (
    ComposedFormat,
    Constraint,
    LazyGrammar,
    OneOf,
    StructuralTags,
    Tag,
    Tool,
    Trigger,
)
from server.errors import RequestError

HELLO = [{"role": "user", "content": "Hello"}]
BASES = {
    ChatRequest: {"messages": HELLO},
    ResponsesRequest: {"input": "Hello"},
    CompletionRequest: {"prompt": "Hello"},
    LlamaCppRequest: {"prompt": "Hello"},
}
SCHEMA = {"properties": {"z": {}, "é": {}}}
SCHEMA_TEXT = '{"properties":{"z":{},"é":{}}}'
GBNF = 'root ::= "a"'

every_route = pytest.mark.parametrize("route", BASES)


def make_spec(route=ChatRequest, /, **fields):
    return route.read(read_object(json.dumps(BASES[route] | fields).encode())).to_spec()


def make_conversation(route=ChatRequest, /, **fields):
    return make_spec(route, **fields).prompts[0]


def nest_field(param, value):
    for name in reversed(param.split(".")):
        value = {name: value}
    return value


CONSTRAINT_FIELDS = [
    *((param, SCHEMA, Constraint("schema", SCHEMA_TEXT, param))
      for param in ("json_schema", "guided_json", "structured_outputs.json")),
    ("guided_json", json.dumps(SCHEMA, indent=2), Constraint("schema", SCHEMA_TEXT, "guided_json")),
    ("json_schema", {}, Constraint("schema", "{}", "json_schema")),
    ("structured_outputs.json_object", True,
     Constraint("schema", '{"type":"object"}', "structured_outputs.json_object")),
    *((param, GBNF, Constraint("gbnf", GBNF, param))
      for param in ("grammar", "ebnf", "guided_grammar", "structured_outputs.grammar")),
    *((param, "a+", Constraint("regex", "a+", param))
      for param in ("regex", "guided_regex", "structured_outputs.regex")),
    *((param, ["a", "b"], OneOf(("a", "b"), param))
      for param in ("guided_choice", "structured_outputs.choice")),
]  # fmt: skip


@every_route
def test_every_constraint_field_converts(route):
    for param, value, constraint in CONSTRAINT_FIELDS:
        assert make_spec(route, **nest_field(param, value)).constraint == constraint


@pytest.mark.parametrize(("param", "value"), [case[:2] for case in CONSTRAINT_FIELDS if case[1] is not True])
def test_two_constraints_are_both_named(param, value):
    text_format = {"type": "json_schema", "schema": {"type": "boolean"}}
    with pytest.raises(RequestError, match=f"`text.format` or `{param}`"):
        make_spec(ResponsesRequest, text={"format": text_format}, **nest_field(param, value))


def test_schema_takes_precedence_over_json_object():
    spec = make_spec(response_format={"type": "json_object"}, json_schema=SCHEMA)
    assert spec.constraint == Constraint("schema", SCHEMA_TEXT, "json_schema")


def test_structural_tags_in_every_form():
    legacy = {"structures": [{"begin": "<a>", "schema": SCHEMA, "end": "</a>"}], "triggers": ["<a"]}
    tag = {"begin": "<a>", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</a>"}
    current = {"format": {"type": "triggered_tags", "triggers": ["<a"], "tags": [tag]}}
    for form, inside in ((legacy, "structures[0].schema"), (current, "format.tags[0].content.json_schema")):
        form = form | {"type": "structural_tag"}
        for param, value in (
            ("response_format", form),
            ("structural_tag", json.dumps(form)),
            ("structured_outputs.structural_tag", json.dumps(form)),
        ):
            tags = (Tag("<a>", Constraint("schema", SCHEMA_TEXT, f"{param}.{inside}"), ("</a>",)),)
            expected = StructuralTags(tags, ("<a",), param)
            if "format" in form:
                expected = ComposedFormat(StructuralTags(tags, ("<a",), f"{param}.format"), param)
            assert make_spec(**nest_field(param, value)).constraint == expected


def test_lazy_grammar():
    triggers = [
        {"type": 0, "value": "<a>", "token": 7},
        *({"type": kind, "value": "a"} for kind in (1, 2, 3)),
    ]
    expected = (
        Trigger("token", 7),
        Trigger("word", "a"),
        Trigger("pattern", "a"),
        Trigger("anchored_pattern", "a"),
    )
    lazy = make_spec(grammar=GBNF, grammar_lazy=True, grammar_triggers=triggers, preserved_tokens=["<a>"])
    assert lazy.constraint == LazyGrammar(GBNF, expected, "grammar")
    assert make_spec(grammar=GBNF, grammar_triggers=triggers).constraint.kind == "gbnf"


@pytest.mark.parametrize(
    ("options", "style"),
    [
        ({}, None),
        ({"disable_any_whitespace": True}, "single_line"),
        ({"whitespace_pattern": ""}, "compact"),
        ({"whitespace_pattern": "[ ]?"}, "single_line"),
        ({"whitespace_pattern": r"[\n\t ]*"}, "single_line"),
        ({"whitespace_pattern": r"[\n]{0,2}"}, "compact"),
    ],
)
def test_whitespace_options(options, style):
    assert make_spec(structured_outputs={"json": SCHEMA, **options}).json_style.whitespace == style


@every_route
def test_the_peers_sampling_fields(route):
    reference = make_spec(route, max_tokens=5, repetition_penalty=1.2, logit_bias={"7": 2.5})
    assert reference == make_spec(
        route, n_predict=5, max_tokens=9, repeat_penalty=1.2, logit_bias=[[7, 2.5]], seed=-1
    )
    assert make_spec(route, n_predict=-1).sampling.max_tokens == sys.maxsize
    assert make_spec(route, repeat_penalty=1.2, repeat_last_n=0).sampling.repetition_penalty == 1
    sampling = make_spec(route, repeat_penalty=1.2, repeat_last_n=64).sampling
    assert (sampling.repetition_penalty, sampling.penalty_window) == (1.2, 64)
    assert sampling.temperature_last == (route is LlamaCppRequest)
    assert make_spec(route, logit_bias=[[7, False]]).sampling.logit_bias[7] < -1000
    assert make_spec(route, n_probs=3).sampling.top_logprobs == 3
    assert make_spec(route, explain=True).sampling.top_logprobs == 0
    stopping = make_spec(route, ignore_eos=True, stop_token_ids=[4], no_stop_trim=True, finish_in_time=True)
    assert (stopping.ignore_eos, stopping.stop_tokens, stopping.include_stop) == (True, {4}, True)
    assert stopping.sampling.finish_in_time


@every_route
def test_fields_that_clients_always_send_are_no_ops(route):
    no_op_fields = {
        "grammar": "", "json_schema": None, "regex": "", "guided_choice": None, "structured_outputs": {},
        "grammar_lazy": False, "grammar_triggers": [], "logit_bias": [], "tools": [], "tool_choice": "auto",
        "n_probs": 0, "min_keep": 0, "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "typical_p": 1,
        "repeat_last_n": -1, "penalize_nl": False, "dry_multiplier": 0, "dry_base": 1.75,
        "dry_penalty_last_n": -1, "dynatemp_exponent": 1, "n_keep": 0, "id_slot": -1, "cache_prompt": True,
        "timings_per_token": False, "return_progress": False, "return_tokens": False, "image_data": [],
        "spaces_between_special_tokens": True, "stream_reasoning": True, "priority": 0, "request_id": "r",
        "guided_decoding_backend": "xgrammar", "user": "u", "service_tier": "auto", "safety_identifier": "s",
        "adaptive_target": -1, "prompt_cache_retention": "24h", "verbosity": "low", "prediction": {},
        "truncation": "auto", "max_tool_calls": 3, "background": False, "include": [], "metadata": {},
        "store": False, "parallel_tool_calls": True, "stream_options": {"include_obfuscation": False},
        "xtc_threshold": 0.1, "adaptive_decay": 0.9, "reasoning_budget_tokens": -1, "custom_params": {},
    }  # fmt: skip
    assert make_spec(route, **no_op_fields) == make_spec(route)


@every_route
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("adaptive_target", 0),
        ("logprob_token_ids", [1]),
        ("input_ids", [1]),
        ("custom_params", {"thinking_budget": 1}),
        ("repetition_detection", {"min_count": 2}),
        ("reasoning_budget_message", "Time is up."),
    ],
)
def test_peer_fields_that_change_the_output_are_rejected(route, name, value):
    with pytest.raises(RequestError, match=f"Not supported: `{name}`"):
        make_spec(route, **{name: value})


def test_reasoning_budget_tokens_caps_reasoning():
    assert make_conversation(reasoning_budget_tokens=0).max_reasoning_tokens == 0
    for route, fields in [(CompletionRequest, {}), (ChatRequest, {"max_thinking_tokens": 9})]:
        with pytest.raises(RequestError, match="reasoning_budget_tokens"):
            make_spec(route, reasoning_budget_tokens=0, **fields)


def strip_params(tool_use):
    return replace(tool_use, tools=tuple(replace(tool, param="") for tool in tool_use.tools))


FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
REGEX = {"syntax": "regex", "definition": "a+"}
CHAT_TOOLS = [
    {"type": "function", "function": FUNCTION},
    {"type": "custom", "custom": {"name": "g", "format": {"type": "grammar", "grammar": REGEX}}},
    {"type": "custom", "custom": {"name": "h"}},
]
FLAT_TOOLS = [
    {"type": "function", **FUNCTION},
    {"type": "custom", "name": "g", "format": {"type": "grammar", **REGEX}},
    {"type": "custom", "name": "h", "format": {"type": "text"}},
]
TOOLS = (
    Tool("f", "", "d", SCHEMA_TEXT),
    Tool("g", "", None, None, True, "a+"),
    Tool("h", "", is_custom=True),
)


@pytest.mark.parametrize(
    ("chat_choice", "flat_choice", "expected"),
    [
        (None, None, ToolUse(TOOLS)),
        ("none", "none", ToolUse(TOOLS, "none")),
        ("required", "required", ToolUse(TOOLS, "required")),
        (
            {"type": "function", "function": {"name": "f"}},
            {"type": "function", "name": "f"},
            ToolUse(TOOLS, "required", ("f",), False),
        ),
        (
            {"type": "custom", "custom": {"name": "g"}},
            {"type": "custom", "name": "g"},
            ToolUse(TOOLS, "required", ("g",), False),
        ),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": CHAT_TOOLS[1:]}},
            {"type": "allowed_tools", "mode": "required", "tools": FLAT_TOOLS[1:]},
            ToolUse(TOOLS, "required", ("g", "h")),
        ),
    ],
)
def test_tools_in_both_shapes(chat_choice, flat_choice, expected):
    assert strip_params(make_conversation(tools=CHAT_TOOLS, tool_choice=chat_choice).tool_use) == expected
    flat = make_conversation(ResponsesRequest, tools=FLAT_TOOLS, tool_choice=flat_choice)
    assert strip_params(flat.tool_use) == expected


def test_history_in_both_shapes():
    tool_calls = [
        {"id": "1", "type": "function", "index": 0, "function": {"name": "f", "arguments": {"a": 1}}},
        {"id": "2", "type": "custom", "custom": {"name": "g", "input": "aa"}},
    ]
    chat = [
        {"role": "developer", "content": "Be brief."},
        *HELLO,
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning": "Hm.",
            "tool_calls": tool_calls,
            "parsed": None,
        },
        {"role": "tool", "tool_call_id": "1", "content": "7"},
        {"role": "tool", "tool_call_id": "2", "content": [{"type": "text", "text": "8"}]},
    ]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        {
            "type": "function_call",
            "call_id": "1",
            "name": "f",
            "arguments": '{"a": 1}',
            "status": "completed",
        },
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "aa"},
        {"type": "function_call_output", "call_id": "1", "output": "7"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "8"}]},
    ]
    expected_calls = (ToolCall("1", "f", '{"a": 1}'), ToolCall("2", "g", "aa", is_custom=True))
    expected = [
        Message("system", "Be brief."),
        Message("user", "Hello"),
        Message("assistant", "Wait.", tool_calls=expected_calls, reasoning="Hm."),
        Message("tool", "7", call_id="1"),
        Message("tool", "8", call_id="2"),
    ]
    assert make_conversation(messages=chat).messages == expected
    assert make_conversation(ResponsesRequest, input=items, instructions="Be brief.").messages == expected


@pytest.mark.parametrize(
    ("fields", "enable_reasoning", "max_tokens"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, True, None),
        ({"enable_thinking": False}, False, None),
        ({"max_thinking_tokens": 0}, None, 0),
        ({"thinking_token_budget": 9}, None, 9),
        ({"thinking_budget_tokens": -1}, None, None),
    ],
)
def test_thinking_fields(fields, enable_reasoning, max_tokens):
    for route in (ChatRequest, ResponsesRequest):
        parsed = make_conversation(route, **fields)
        assert (parsed.enable_reasoning, parsed.max_reasoning_tokens) == (enable_reasoning, max_tokens)


@pytest.mark.parametrize(
    ("route", "fields", "param", "message"),
    [
        (ChatRequest, {"n_predict": 0}, "n_predict", "greater"),
        (ChatRequest, {"repeat_penalty": 0}, "repeat_penalty", "greater"),
        (ChatRequest, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty", "differ"),
        (ChatRequest, {"logit_bias": [["rope", 1]]}, "logit_bias", "token id"),
        (ChatRequest, {"guided_json": "{"}, "guided_json", "not valid JSON"),
        (ChatRequest, {"guided_yaml": "a"}, "guided_yaml", "Not supported"),
        (ChatRequest, {"structured_outputs": {"choice": []}}, "structured_outputs.choice", "empty"),
        (ChatRequest, {"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp", "not permitted"),
        (
            ChatRequest,
            {"guided_json": {}, "guided_whitespace_pattern": " +"},
            "guided_whitespace_pattern",
            "class",
        ),
        (ChatRequest, {"grammar": GBNF, "grammar_lazy": True}, "grammar_triggers", "at least one"),
        (ChatRequest, {"regex": "a", "grammar_lazy": True}, "grammar_lazy", "`regex`"),
        (
            ChatRequest,
            {"structural_tag": '{"format": {"type": "or"}}'},
            "structural_tag.format.elements",
            "required",
        ),
        (
            ChatRequest,
            {"tools": [{"type": "function", "function": {}}]},
            "tools[0].function.name",
            "required",
        ),
        (ChatRequest, {"tools": CHAT_TOOLS, "tool_choice": "f"}, "tool_choice", "'auto'"),
        (ChatRequest, {"tools": CHAT_TOOLS, "functions": [FUNCTION]}, "functions", "not both"),
        (ResponsesRequest, {"tools": [{"type": "funtion"}]}, "tools[0].type", "'function', 'custom'"),
        (
            ChatRequest,
            {"tools": [{"name": "f", "input_schema": SCHEMA}]},
            "tools[0].input_schema",
            "parameters",
        ),
        (ResponsesRequest, {"logprobs": True}, "logprobs", "Not supported"),
        (ResponsesRequest, {"input": []}, "input", "required"),
        (ResponsesRequest, {"input": [{"content": "a"}]}, "input[0].role", "required"),
        (ResponsesRequest, {"input": [{"type": "function_call"}]}, "input[0].call_id", "required"),
        (ResponsesRequest, {"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        (ResponsesRequest, {"max_output_tokens": 0}, "max_output_tokens", "greater"),
        (ResponsesRequest, {"n": 2}, "n", "1"),
        (ResponsesRequest, {"background": True}, "background", "Not supported"),
        (CompletionRequest, {"tools": CHAT_TOOLS}, "tools", "Not supported"),
        (LlamaCppRequest, {"mirostat": 2}, "mirostat", "Not supported"),
        (LlamaCppRequest, {"prompt": ["a"] * 100, "n_cmpl": 100}, "n_cmpl", "at most"),
    ],
)
def test_error_names_the_field_as_in_the_request(route, fields, param, message):
    with pytest.raises(RequestError, match=message) as raised:
        make_spec(route, **fields)
    assert raised.value.param == param
    assert f"`{param}`" in str(raised.value)


def test_only_nodes_outside_strings_count_against_the_limit():
    text = '\\\\"[{' * limits.MAX_JSON_NODES + "\\"
    assert read_object(json.dumps({"a": text, "b": [text]}).encode())["a"] == text
    for node in ([], {}, ""):
        with pytest.raises(RequestError, match="objects, arrays and strings"):
            read_object(json.dumps({"a": "\\", "b": [node] * limits.MAX_JSON_NODES}).encode())
