"""Validates responses against the OpenAI SDK's types."""

import json

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

BODY_TYPES = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
}
EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)


def parse_events(response):
    payloads = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def assert_matches_sdk_types(path, response):
    if not response.headers["content-type"].startswith("text/event-stream"):
        BODY_TYPES[path].model_validate_json(response.content, strict=True)
        return
    events = parse_events(response)
    if path == "/v1/responses":
        assert events[-1]["type"] in ("response.completed", "response.incomplete")
        for event in events:
            EVENT_ADAPTER.validate_json(json.dumps(event), strict=True)
        return
    assert response.text.endswith("data: [DONE]\n\n")
    for chunk in events:
        if path == "/v1/chat/completions":
            ChatCompletionChunk.model_validate(chunk, strict=True)
            continue
        for choice in chunk["choices"]:  # the SDK has no type for a choice that has not finished
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        Completion.model_validate(chunk, strict=True)
