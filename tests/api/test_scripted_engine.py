"""Behaviour that a real model cannot produce on demand: mid-stream failures, and SentencePiece output."""

import asyncio
import itertools
import json
from dataclasses import replace

import httpx
import pytest
from transformers import AutoTokenizer

from grammar_engine import Grammar
from server.api.app import create_app
from server.chat.service import Service
from server.engine.protocol import Failure, ModelInfo, Output

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class ScriptedEngine:
    """Delivers, for the first request of each submission, the events that `script` makes from its id."""

    alive = False

    def __init__(self):
        self.new_request_id = itertools.count().__next__
        self.aborted = []

    def submit(self, requests, deliver):
        self.requests = requests
        for index, event in enumerate(self.script(requests[0].id)):
            asyncio.get_running_loop().call_later(0.02 * index, deliver, event)

    def abort(self, request_ids):
        self.aborted += request_ids


class InlineCompiler:
    async def compile(self, constraint, style):
        return Grammar.from_gbnf(constraint.source)


@pytest.fixture(scope="module")
def sentencepiece():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokenizer.chat_template = "{{ messages[0].content }}"
    return tokenizer


@pytest.fixture(scope="module")
def service(sentencepiece):
    model = ModelInfo("cpu", "float32", 100, len(sentencepiece), (sentencepiece.eos_token_id,))
    return Service("scripted", ScriptedEngine(), model, sentencepiece, InlineCompiler(), True)


def send_request(service, path, body=None, script=None):
    async def request():
        transport = httpx.ASGITransport(create_app(service))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await http.request("POST" if body else "GET", path, json=body)

    service.engine.script = script
    return asyncio.run(request())


def test_only_unconstrained_chat_output_strips_the_leading_space(service, sentencepiece):
    def choice(path, body):
        tokens = sentencepiece.encode("Good day")
        return send_request(service, path, body, lambda id: [Output(id, tokens, None, "stop")]).json()[
            "choices"
        ][0]

    assert choice(CHAT, HELLO)["message"]["content"] == "Good day"
    assert choice(CHAT, HELLO | {"grammar": 'root ::= " Good day"'})["message"]["content"] == " Good day"
    assert choice("/v1/completions", {"prompt": "Hello"})["text"] == " Good day"


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/completions", "/completion"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (0.6, 20, 1.1)),
        ({"temperature": None, "top_k": 0}, (0.6, 0, 1.1)),
        ({"temperature": 1, "repeat_penalty": 1}, (1, 20, 1)),
        ({"top_p": 0, "repeat_last_n": 0}, (0, 20, 1)),
    ],
)
def test_model_sampling_defaults_fill_omitted_fields(service, monkeypatch, path, fields, expected):
    defaults = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    monkeypatch.setattr(service, "model", replace(service.model, sampling_defaults=defaults))
    prompt = {CHAT: HELLO, "/v1/responses": {"input": "Hello"}}.get(path, {"prompt": "Hello"})
    response = send_request(service, path, prompt | fields, lambda id: [Output(id, [5], None, "length")])
    sampling = service.engine.requests[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == expected
    if path == "/v1/responses" and not fields:
        assert response.json()["temperature"] == 0.6


def test_max_tokens_is_clamped_to_the_context(service):
    body = {"prompt": [5] * 90, "min_tokens": 50}
    send_request(service, "/v1/completions", body, lambda id: [Output(id, [5], None, "length")])
    sampling = service.engine.requests[0].sampling
    assert (sampling.min_tokens, sampling.max_tokens) == (10, 10)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("caused_by_request", "status"), [(True, 400), (False, 500)])
def test_failure_before_any_token_has_its_own_status(service, stream, caused_by_request, status):
    response = send_request(
        service, CHAT, HELLO | {"stream": stream}, lambda id: [Failure(id, "no", caused_by_request)]
    )
    assert (response.status_code, response.json()["error"]["message"]) == (status, "no")


def test_failure_in_mid_stream_is_an_error_frame_and_ends_the_other_choices(service):
    body = HELLO | {"stream": True, "n": 2}
    response = send_request(service, CHAT, body, lambda id: [Output(id, [5]), Failure(id, "no", False)])
    last = json.loads(response.text.split("data: ")[-1])
    assert (response.status_code, last["error"]["message"]) == (200, "no")
    assert service.engine.requests[1].id in service.engine.aborted


def test_health_fails_when_the_engine_is_dead(service):
    assert send_request(service, "/health").status_code == 503
