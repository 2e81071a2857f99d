"""Namespaces, hosted tools, token counts, and the fields and routes of peer servers."""

import copy

import pytest
from fastapi.testclient import TestClient
from openai import OpenAI

from server.api.app import create_app
from server.api.protocols.responses.request import ResponsesRequest
from server.chat.service import Service
from tests.support.fake_engine import FakeEngineClient, format_tool_call
from tests.support.wire_validation import assert_matches_sdk_types, parse_events

RESPONSES = "/v1/responses"
MESSAGES = [{"role": "user", "content": "Hi"}]
FIND, ADD = {"type": "function", "name": "find"}, {"type": "custom", "name": "add"}
NOTES = {"type": "namespace", "name": "notes", "description": "Personal notes", "tools": [FIND, ADD]}
MAIL = {"type": "namespace", "name": "mail", "description": "", "tools": [FIND]}
WEB_SEARCH = {"type": "web_search", "external_web_access": False}


@pytest.mark.parametrize("stream", [False, True])
def test_namespaced_call_round_trips(fake_engine, stream):
    call_text = format_tool_call("notes__find", "{}")
    fake_engine.texts = [call_text, "Done"]
    body = {"input": "Hi", "tools": [WEB_SEARCH, NOTES, MAIL], "stream": stream}
    response = fake_engine.http.post(RESPONSES, json=body)
    assert_matches_sdk_types(RESPONSES, response)
    result = parse_events(response)[-1]["response"] if stream else response.json()
    (call,) = result["output"]
    assert (call["namespace"], call["name"]) == ("notes", "find")
    assert [tool["name"] for tool in result["tools"]] == ["notes", "mail"]
    assert "web_search" not in fake_engine.last_prompt
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "None"}
    fake_engine.http.post(RESPONSES, json=body | {"input": [output], "previous_response_id": result["id"]})
    assert call_text in fake_engine.last_prompt


@pytest.mark.parametrize(
    ("tool_choice", "expected"),
    [
        (ADD, ("notes__add",)),
        (FIND | {"namespace": "mail"}, ("mail__find",)),
        (
            {"type": "allowed_tools", "tools": [WEB_SEARCH, NOTES | {"tools": []}]},
            ("notes__find", "notes__add"),
        ),
        ({"type": "allowed_tools", "tools": [MAIL, ADD]}, ("mail__find", "notes__add")),
    ],
)
def test_tool_choice_resolves_namespaced_tools(tool_choice, expected):
    request = ResponsesRequest.read({"tools": [NOTES, MAIL], "tool_choice": tool_choice})
    assert request.to_tool_use().allowed_names == expected


@pytest.mark.parametrize(
    ("tools", "tool_choice", "message"),
    [
        ([WEB_SEARCH], {"type": "web_search"}, "hosted tool"),
        ([WEB_SEARCH], "required", "no tool to call"),
        ([NOTES, MAIL], FIND, "several namespaces"),
        ([WEB_SEARCH, NOTES | {"tools": [{"type": "function"}]}], "auto", "`tools[1].tools[0].name`"),
    ],
)
def test_invalid_tool_use_is_rejected(fake_engine, tools, tool_choice, message):
    response = fake_engine.http.post(
        RESPONSES, json={"input": "Hi", "tools": tools, "tool_choice": tool_choice}
    )
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_input_tokens_equals_usage(fake_engine):
    fake_engine.texts = ["Hello", "Hello"]
    with OpenAI(base_url=f"{fake_engine.url}/v1", api_key="unused", max_retries=0) as sdk:
        first = sdk.responses.create(model="any", input="Hi")
        fields = {"model": "any", "input": "Again", "previous_response_id": first.id, "tools": [NOTES]}
        count = sdk.responses.input_tokens.count(**fields)
        assert count.object == "response.input_tokens"
        assert count.input_tokens == sdk.responses.create(**fields).usage.input_tokens


def test_llama_cpp_route_aliases(fake_engine):
    fake_engine.texts = ["Hello", "Hello"]
    chat = fake_engine.http.post("/chat/completions", json={"messages": MESSAGES}).json()
    assert chat["choices"][0]["message"] == {"role": "assistant", "content": "Hello", "refusal": None}
    assert fake_engine.http.post("/completions", json={"prompt": "Hi"}).json()["content"] == "Hello"


@pytest.mark.parametrize(
    ("path", "body", "default"),
    [("/v1/chat/completions", {"messages": MESSAGES}, False), ("/v1/completions", {"prompt": "Hi"}, True)],
)
def test_only_the_default_add_special_tokens_is_accepted(fake_engine, path, body, default):
    fake_engine.texts = ["Hello"]
    for value, status in [(default, 200), (not default, 400)]:
        assert fake_engine.http.post(path, json=body | {"add_special_tokens": value}).status_code == status


def test_documents_require_a_template_that_renders_them(fake_engine):
    body = {"messages": MESSAGES, "documents": [{"title": "Knots", "text": "A bowline is a knot."}]}
    assert fake_engine.http.post("/v1/chat/completions", json=body).json()["error"]["param"] == "documents"
    tokenizer = copy.deepcopy(fake_engine.tokenizer)
    tokenizer.chat_template = (
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + tokenizer.chat_template
    )
    engine = FakeEngineClient()
    engine.service = Service("model", engine, engine.service.model, tokenizer, engine, True)
    engine.texts = ["Yes"]
    assert TestClient(create_app(engine.service)).post("/v1/chat/completions", json=body).status_code == 200
    assert engine.last_prompt.startswith("A bowline is a knot.")
