"""Anthropic's Messages API, through its SDK."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from fastapi.testclient import TestClient
from pydantic import BaseModel, TypeAdapter

from server.api.app import AccessConfig, create_app
from server.api.protocols.chat import ChatRequest
from server.api.protocols.messages.request import MessagesRequest
from tests.support.fake_engine import format_tool_call
from tests.support.wire_validation import parse_events

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The forecast", "input_schema": CITY}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
BODY = {"model": "any", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}
CALL = format_tool_call("weather", '{"city": "Ås 🙂"}')
THINKING = {"type": "enabled", "budget_tokens": 100}


def create_client(url):
    return anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=120)


@pytest.fixture
def sdk(fake_engine):
    with create_client(fake_engine.url) as client:
        yield client


def summarize_blocks(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


def create_in_both_modes(fake_engine, sdk, text, **fields):
    """Returns the non-streaming message, after comparing it with the streamed one."""
    fake_engine.texts = [text, text]
    message = sdk.messages.create(**BODY | fields)
    with sdk.messages.stream(**BODY | fields) as stream:
        streamed = stream.get_final_message()
    assert summarize_blocks(streamed) == summarize_blocks(message)
    for name in ("stop_reason", "stop_sequence", "usage"):
        assert getattr(streamed, name) == getattr(message, name)
    return message


@pytest.mark.parametrize("tokens_per_step", [1, 7])
def test_thinking_text_and_tool_calls_are_blocks(fake_engine, sdk, tokens_per_step):
    fake_engine.tokens_per_step = tokens_per_step
    text = f"<think>\nHm, é.\n</think>\n\nLooking.\n{CALL}\n{CALL}"
    message = create_in_both_modes(fake_engine, sdk, text, tools=[WEATHER], thinking=THINKING)
    thinking, content, *calls = message.content
    assert (thinking.thinking, content.text, message.stop_reason) == ("Hm, é.", "Looking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Ås 🙂"})] * 2
    assert message.usage.output_tokens_details.thinking_tokens > 0


@pytest.mark.parametrize("max_tokens", [3, 15, 40, 500])
def test_responses_match_the_sdk_types_when_truncated(fake_engine, max_tokens):
    fake_engine.texts = [f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}"] * 2
    body = BODY | {"tools": [WEATHER], "thinking": {"type": "adaptive"}, "max_tokens": max_tokens}
    message = Message.model_validate_json(fake_engine.http.post("/v1/messages", json=body).text, strict=True)
    assert message.stop_reason == ("tool_use" if max_tokens == 500 else "max_tokens")
    events = parse_events(fake_engine.http.post("/v1/messages", json=body | {"stream": True}))
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_json(json.dumps(event), strict=True)
    assert [event["type"] for event in events if event["type"] != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * len(message.content),
        "message_delta",
        "message_stop",
    ]


def test_input_tokens_exclude_cached_tokens(fake_engine, sdk, monkeypatch):
    submit = fake_engine.submit

    def submit_with_cache_hit(requests, deliver):
        submit(requests, lambda output: deliver(output._replace(cached_tokens=4)))

    monkeypatch.setattr(fake_engine, "submit", submit_with_cache_hit)
    usage = create_in_both_modes(fake_engine, sdk, "Hello").usage
    assert usage.cache_read_input_tokens == 4
    assert usage.input_tokens == len(fake_engine.request.prompt_tokens) - 4


def test_stop_sequence_is_reported(fake_engine, sdk):
    message = create_in_both_modes(fake_engine, sdk, "one, two", stop_sequences=[", "])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", ")
    assert message.content[0].text == "one"


def test_structured_output_is_enforced(fake_engine, sdk):
    class Label(BaseModel):
        is_knot: bool

    fake_engine.texts = ['{"is_knot": true}']
    assert sdk.messages.parse(**BODY, output_format=Label).parsed_output == Label(is_knot=True)
    assert not fake_engine.accepts_tokens([*fake_engine.encode('{"is_knot": 1}'), fake_engine.eos_token])


def test_omitted_thinking_is_restored_from_its_signature(fake_engine, sdk):
    thinking = THINKING | {"display": "omitted"}
    message = create_in_both_modes(fake_engine, sdk, "<think>\nHm, é.\n</think>\n\nYes", thinking=thinking)
    assert message.content[0].thinking == ""
    history = [*BODY["messages"], {"role": "assistant", "content": summarize_blocks(message)}]
    assert MessagesRequest.read({"messages": history}).to_spec().prompts[0].messages[1].reasoning == "Hm, é."


def test_final_assistant_message_is_continued(fake_engine, sdk):
    history = [*BODY["messages"], {"role": "assistant", "content": "It is"}]
    assert create_in_both_modes(fake_engine, sdk, " a knot.", messages=history).content[0].text == " a knot."
    assert fake_engine.last_prompt.endswith("It is")


def test_coding_agent_request_converts_like_chat():
    cached = {"cache_control": {"type": "ephemeral"}}
    request = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=12345;"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "user", "content": [{"type": "text", "text": "Weather?", **cached}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "foreign"},
                {"type": "redacted_thinking", "data": "foreign"},
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Ås"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "timeout", "is_error": True},
                {"type": "text", "text": "Retry."},
            ]},
        ],
        "tools": [WEB_SEARCH, WEATHER | cached],
        "thinking": THINKING, "metadata": {"user_id": "u"}, "speed": "fast", **cached,
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }  # fmt: skip
    call = {"id": "a", "function": {"name": "weather", "arguments": {"city": "Ås"}}}
    chat_messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi\nWeather?"},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: timeout"},
        {"role": "user", "content": "Retry."},
    ]
    conversation = MessagesRequest.read(request).to_spec().prompts[0]
    assert (
        conversation.messages == ChatRequest.read({"messages": chat_messages}).to_conversation(None).messages
    )
    assert [tool.name for tool in conversation.tools] == ["weather"]
    assert (conversation.enable_reasoning, conversation.max_reasoning_tokens) == (True, 100)


def test_count_tokens_equals_usage(fake_engine, sdk):
    fields = {"model": "any", "messages": BODY["messages"], "system": "Be brief.", "tools": [WEATHER]}
    fake_engine.texts = ["Hello"]
    message = sdk.beta.messages.create(**fields, max_tokens=9, betas=["interleaved-thinking-2025-05-14"])
    assert sdk.beta.messages.count_tokens(**fields).input_tokens == message.usage.input_tokens > 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice.name"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [{"name": "f", "parameters": CITY}]}, "tools[0].input_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "messages[0].content[0].type"),
        ({"output_config": {"formats": {}}}, "output_config.formats"),
        ({"mcp_servers": [{"name": "notes"}]}, "mcp_servers"),
    ],
)
def test_invalid_request_has_anthropic_error_format(fake_engine, fields, param):
    response = fake_engine.http.post("/v1/messages", json=BODY | fields)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert (body["error"]["type"], body["error"]["param"]) == ("invalid_request_error", param)
    assert response.headers["request-id"]


def test_stream_failure_raises_in_the_sdk(fake_engine, sdk):
    fake_engine.texts, fake_engine.fails = ["A long enough text"], True
    with pytest.raises(anthropic.APIStatusError, match="It broke") as raised:
        list(sdk.messages.create(**BODY, stream=True))
    assert raised.value.body["error"]["type"] == "api_error"


def test_x_api_key_selects_the_same_tenant_as_a_bearer_key(fake_engine):
    http = TestClient(create_app(fake_engine.service, AccessConfig(api_keys=["first", "second"])))

    def get_cache_namespace(headers):
        fake_engine.texts = ["Hello"]
        assert http.post("/v1/messages", json=BODY, headers=headers).status_code == 200
        return fake_engine.request.cache_namespace

    expected = get_cache_namespace({"Authorization": "Bearer first"})
    assert get_cache_namespace({"x-api-key": "first"}) == expected
    assert get_cache_namespace({"x-api-key": "second"}) != expected
    response = http.post("/v1/messages", json=BODY, headers={"x-api-key": "third"})
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")


def test_streamed_tool_loop_on_the_real_server(server):
    schema = CITY | {"properties": {"city": {"enum": ["Oslo", "Rome"]}}}
    fields = {"model": "any", "tools": [WEATHER | {"input_schema": schema}], "extra_body": {"temperature": 0}}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with create_client(server.url) as sdk:
        choice = {"type": "tool", "name": "weather"}
        with sdk.messages.stream(**fields, messages=messages, tool_choice=choice, max_tokens=60) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain, 7 degrees"}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        fields |= {"messages": messages, "tool_choice": {"type": "none"}}
        with sdk.messages.stream(**fields, max_tokens=8) as stream:
            text = "".join(stream.text_stream)
            assert text and stream.get_final_text() == text
