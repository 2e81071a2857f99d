"""xgrammar's structural tag formats, with every field that its `model_dump()` writes."""

import itertools
import json
import re

import pytest

from server.api.fields.structural_tags import read_structural_tag
from server.constraints.builders import build_grammar
from server.errors import RequestError

TEXTS = ["".join(letters) for length in range(6) for letters in itertools.product("abc", repeat=length)]
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}, "required": ["a", "b"]}
DEFAULTS = {
    "any_text": {"excludes": [], "max_tokens": None, "max_chars": None},
    "dispatch": {"loop": True, "excludes": []},
    "grammar": {"syntax": "ebnf"},
    "json_schema": {"style": "json", "any_order": False, "max_whitespace_cnt": None, "excludes": []},
    "tags_with_separator": {"at_least_one": False, "stop_after_first": False},
    "triggered_tags": {"at_least_one": False, "stop_after_first": False, "excludes": []},
}


def make_format(format_type, **fields):
    return {"type": format_type, **DEFAULTS.get(format_type, {}), **fields}


def make_tag(begin, content, end):
    return make_format("tag", begin=begin, content=content, end=end)


def compile_format(fields):
    return build_grammar(read_structural_tag({"type": "structural_tag", "format": fields}, "tag"))


A, B = (make_format("const_string", value=value) for value in "ab")
TEXT = make_format("any_text")
TAG = make_tag("a", make_format("optional", content=B), "a")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (make_format("const_string", value=""), ""),
        (make_format("any_text", excludes=["ab", "cc"], max_chars=3), "(?!.*(ab|cc)).{0,3}"),
        (make_format("any_text", max_chars=2), ".{0,2}"),
        (make_format("regex", pattern="a+b"), "a+b"),
        (make_format("grammar", grammar='root ::= root "a" | "b"'), "ba*"),
        (make_format("grammar", grammar='start: start "a" | "b"', syntax="lark"), "ba*"),
        (make_format("sequence", elements=[A, TEXT, B]), "a.*b"),
        (make_format("plus", content=make_format("or", elements=[A, B])), "[ab]+"),
        (make_format("star", content=A), "a*"),
        (make_format("repeat", content=A, min=2, max=3), "a{2,3}"),
        (make_format("repeat", content=A, min=2, max=-1), "a{2,}"),
        (make_tag("a", TEXT, ["bb", "c"]), "a(b?a)*(bb|b?c)"),
        (make_tag("", make_format("any_text", excludes=["a"], max_chars=2), "c"), "b{0,2}c"),
        (make_tag("a", make_format("sequence", elements=[TEXT, B]), "c"), "a[ab]*bc"),
        (make_format("tags_with_separator", tags=[TAG], separator="c"), "(ab?a(cab?a)*)?"),
        (make_format("tags_with_separator", tags=[TAG], separator="", at_least_one=True), "(ab?a)+"),
        (make_format("tags_with_separator", tags=[TAG], separator="c", stop_after_first=True), "(ab?a)?"),
        (make_format("triggered_tags", tags=[TAG], triggers=["a"], excludes=["b"]), "(c|ab?a)*"),
        (make_tag("", make_format("triggered_tags", tags=[TAG], triggers=["a"]), "c"), "(b|ab?a)*c"),
        (make_format("dispatch", rules=[["a", B], ["c", A]]), "(b|ab|ca)*"),
        (make_format("dispatch", rules=[["a", B]], loop=False, excludes=["c"]), "b*(ab)?"),
    ],
)
def test_format_matches_the_equivalent_regex(fields, pattern):
    expected = set(filter(re.compile(pattern).fullmatch, TEXTS))
    assert set(filter(compile_format(fields).accepts, TEXTS)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [True, True, True, False, False]),
        ({"any_order": True}, [True, True, True, True, False]),
        ({"max_whitespace_cnt": 1}, [True, True, False, False, False]),
        ({"max_whitespace_cnt": 0}, [True, False, False, False, False]),
    ],
)
def test_schema_options(options, expected):
    grammar = compile_format(make_format("json_schema", json_schema=SCHEMA, **options))
    texts = ['{"a":1,"b":2}', '{"a": 1, "b": 2}', '{\n  "a": 1,\n  "b": 2\n}', '{"b":2,"a":1}', '{"a":1}']
    assert list(map(grammar.accepts, texts)) == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (make_format("json_schema", json_schema=SCHEMA, style="qwen_xml"), "style"),
        (make_format("json_schema", json_schema=SCHEMA, excludes=["a"]), "excludes"),
        (make_format("json_schema", json_schema=False), "json_schema"),
        (make_format("any_text", max_tokens=3), "max_tokens"),
        (make_format("any_text", excludes=["a", ""]), "excludes[1]"),
        (make_format("any_text", min_chars=1), "min_chars"),
        (make_format("any_tokens"), "type"),
        (make_format("token", token='<a> | "b"'), "token"),
        (make_format("or", elements=[]), "elements"),
        (make_format("repeat", content=A, min=2, max=1), "max"),
        (make_format("dispatch", rules=[["", A]]), "rules[0]"),
        (make_tag("a", A, []), "end"),
        (make_tag("a", {"type": []}, "b"), "content.type"),
        (make_format("grammar", grammar="start: a", syntax="lark"), "grammar"),
    ],
)
def test_error_names_the_nested_field(fields, param):
    with pytest.raises(RequestError) as caught:
        compile_format(make_format("sequence", elements=[A, fields]))
    assert caught.value.param == f"tag.format.elements[1].{param}"


def test_nesting_limit():
    fields = A
    for _ in range(49):
        fields = make_format("tags_with_separator", tags=[make_tag("<", fields, ">")], separator=",")
    assert compile_format(fields).accepts("<" * 49 + "a" + ">" * 49)
    with pytest.raises(RequestError, match="nested more than 50"):
        compile_format(make_format("optional", content=fields))


def test_composed_format_with_a_token_over_http(fake_engine):
    content = make_format("json_schema", json_schema=SCHEMA)
    tag = make_tag({"type": "token", "token": "<tool_call>"}, content, ".")
    text = "<tool_call>" + json.dumps({"a": 1, "b": 2}) + "."
    fake_engine.texts = [text]
    body = {"prompt": "Hi", "max_tokens": 99, "response_format": {"type": "structural_tag", "format": tag}}
    assert fake_engine.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == text
    assert not fake_engine.accepts_tokens(fake_engine.encode("<tool_call>["))
