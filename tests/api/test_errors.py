"""Bad requests get a 4xx in OpenAI's shape that names the cause."""

import codecs
import json

import openai
import pytest

from server import limits

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def get_error(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def make_schema_fields(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


@pytest.mark.parametrize("stream", [False, True])
def test_bad_grammar_is_a_400_with_its_location(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"line 2.*missing") as raised:
        client.chat.completions.create(
            model="any", **HELLO, stream=stream, extra_body={"grammar": 'root ::= a\na ::= "a" missing'}
        )
    assert raised.value.param == "grammar"


def test_bad_schema_is_a_400_with_its_pointer(http):
    body = HELLO | make_schema_fields({"properties": {"a": {"type": "strnig"}}}) | {"stream": True}
    assert "/properties/a" in get_error(http.post(CHAT, json=body))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"messages": HELLO["messages"] * (limits.MAX_MESSAGES + 1)}, "messages"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"min_tokens": 2}, "min_tokens"),
        ({"n": limits.MAX_CHOICES + 1}, "n"),
        ({"stop": ["x"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
        ({"stop": "x" * (limits.MAX_STOP_CHARACTERS + 1)}, "stop[0]"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"grammar": {"root": "x"}}, "grammar"),
        ({"grammar": 'root ::= "a"', "response_format": {"type": "json_object"}}, "grammar"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.structures"),
        ({"echo": True}, "echo"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format"),
        ({"response_format": {"type": "json_object", "properties": {}}}, "response_format.properties"),
        (make_schema_fields([]), "response_format"),
        (make_schema_fields(False), "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"grammer": 'root ::= "a"'}, "grammer"),
        ({"responseFormat": {"type": "json_object"}}, "responseFormat"),
    ],
)
def test_bad_chat_fields(http, fields, param):
    error = get_error(http.post(CHAT, json=HELLO | fields))
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[0]"),
        ({"prompt": ["a", 1.5]}, "prompt[1]"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**70]}, "prompt"),
        ({"prompt": ["a"] * 100, "n": 100}, "n"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
    ],
)
def test_bad_completion_fields(http, fields, param):
    assert get_error(http.post("/v1/completions", json=fields))["param"] == param


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "response_format": {"type": "json_object", "schema": {"maximum": 1e999}}}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_malformed_bodies(http, body):
    assert get_error(http.post("/v1/completions", content=body))["type"] == "invalid_request_error"


def test_extreme_but_valid_numbers_are_served(http):
    fields = {"seed": -(10**30), "top_k": 10**30, "max_tokens": 10**30, "grammar": 'root ::= "a"'}
    assert http.post(CHAT, json=HELLO | fields).json()["choices"][0]["message"]["content"] == "a"


@pytest.mark.parametrize("words", [3000, 1_000_000])
def test_overlong_prompt(http, words):
    error = get_error(http.post(CHAT, json={"messages": [{"role": "user", "content": "word " * words}]}))
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long" in error["message"]


def test_too_many_fields(http):
    fields = {f"x{number}": 1 for number in range(limits.MAX_FIELDS)}
    assert "fields" in get_error(http.post(CHAT, json=HELLO | fields))["message"]


def test_oversized_body(http):
    get_error(http.post(CHAT, content=b" " * (limits.MAX_BODY_BYTES + 1)), 413)


def test_unknown_routes(http):
    assert "/v1/nothing" in get_error(http.post("/v1/nothing", json={}), 404)["message"]
    get_error(http.get(CHAT), 405)


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_body_as_curl_sends_it(http, start):
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert http.post(CHAT, content=start + json.dumps(HELLO).encode(), headers=form).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://elsewhere.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"origin": "http://["},
        {"origin": "http://rebound.test:8000", "host": "rebound.test:8000"},
    ],
)
def test_pages_on_other_origins_are_rejected(http, headers):
    get_error(http.post(CHAT, json=HELLO, headers=headers), 403)


def test_own_and_allowed_origins_are_served(http, server):
    assert http.post(CHAT, json=HELLO, headers={"origin": server.url}).status_code == 200
    preflight = http.options(
        CHAT, headers={"origin": "http://friend.test", "access-control-request-method": "POST"}
    )
    assert preflight.headers["access-control-allow-origin"] == "http://friend.test"


def test_the_openapi_document_describes_the_bodies(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    assert {"grammar", "messages"} <= set(schemas["ChatRequest"]["properties"])
    assert "ResponseFormat" in schemas
