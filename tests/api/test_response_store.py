"""Responses that later requests refer to by id."""

import asyncio
import json

import openai
import pytest

from server import limits
from server.api import handler
from server.api.response_store import MemoryStore, TenantStore
from tests.support.fake_engine import format_tool_call

TOOLS = [{"type": "function", "name": "clock"}]


@pytest.fixture(scope="module")
def sdk(fake_engine_server):
    with openai.OpenAI(base_url=f"{fake_engine_server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def respond(fake_engine, sdk):
    def respond(text, items, stream=False, **options):
        fake_engine.texts = [text]
        result = sdk.responses.create(model="any", input=items, tools=TOOLS, stream=stream, **options)
        return list(result)[-1].response if stream else result

    return respond


@pytest.mark.parametrize("stream", [False, True])
def test_item_references_equal_inline_items(fake_engine, respond, stream):
    question = {"role": "user", "content": "When?"}
    turn = f"<think>Hm.</think>Wait.\n{format_tool_call('clock', '{}')}"
    first = respond(turn, [question], stream, instructions="Only the first time.")
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "noon"}
    respond("At noon.", [question, *first.output, result])
    in_full = fake_engine.last_prompt
    assert "Wait." in in_full and "noon" in in_full

    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    respond("At noon.", [question, *references[:2], {"id": first.output[2].id}, result])
    assert fake_engine.last_prompt == in_full
    second = respond("At noon.", [result], stream, previous_response_id=first.id)
    assert fake_engine.last_prompt == in_full
    respond("Yes.", "Sure?", previous_response_id=second.id)
    assert fake_engine.last_prompt.startswith(in_full + "At noon.")


def test_get_and_delete(fake_engine, respond, sdk):
    first = respond("One.", "First", metadata={"a": "b"})
    second = respond("Two.", "Second", previous_response_id=first.id)
    assert sdk.responses.retrieve(first.id) == first
    sdk.responses.delete(first.id)
    for deleted_id in (first.id, second.output[0].id):
        for action in (sdk.responses.retrieve, sdk.responses.delete):
            with pytest.raises(openai.NotFoundError, match=deleted_id):
                action(deleted_id)
    with pytest.raises(openai.BadRequestError, match="`previous_response_id`"):
        respond("", "Third", previous_response_id=first.id)
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].id"):
        respond("", [{"type": "item_reference", "id": first.output[0].id}])
    respond("Three.", "Third", previous_response_id=second.id)
    assert "One." in fake_engine.last_prompt


def test_store_false_keeps_nothing(respond, sdk):
    response = respond("One.", "First", store=False)
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(response.id)
    for later in (
        {"previous_response_id": response.id, "items": "a"},
        {"items": [{"id": response.output[0].id}]},
    ):
        with pytest.raises(openai.BadRequestError, match="not stored"):
            respond("", **later)


def test_references_cannot_multiply_past_the_body_limit(respond, monkeypatch):
    reference = {"id": respond("x" * 500, "First").output[0].id}
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 10_000)
    with pytest.raises(openai.BadRequestError, match="larger than"):
        respond("", [reference] * 20)


def test_the_store_drops_the_least_recently_used():
    async def run():
        store, value = TenantStore(MemoryStore(max_bytes=25_000)), bytes(10_000)
        await store.put({"a": value, "b": value})
        await store.get(["a"])
        await store.put({"c": value, "too large": value * 3})
        return [found is not None for found in await store.get(["a", "b", "c", "too large"])]

    assert asyncio.run(run()) == [True, False, True, False]


def test_tenant_cannot_evict_the_entries_of_a_smaller_tenant():
    async def run():
        store, value = MemoryStore(max_bytes=35_000), bytes(10_000)
        await store.put("small", {"a": value})
        for key in "abcdef":
            await store.put("large", {key: value})
        return await store.get("small", ["a"]) + await store.get("large", ["d", "e", "f"])

    assert [value is not None for value in asyncio.run(run())] == [True, False, True, True]


def test_handle_request_needs_no_http(fake_engine):
    fake_engine.texts = ["Hello"]
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "stream": true}'
    response = json.loads(
        asyncio.run(
            handler.handle_request(
                "/v1/chat/completions", body, fake_engine.service, TenantStore(MemoryStore())
            )
        )
    )
    assert (response["object"], response["choices"][0]["message"]["content"]) == ("chat.completion", "Hello")
