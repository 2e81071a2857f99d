"""Each limit, just under and far over. Compiles run in a worker, which caps their time and memory."""

import asyncio
import json
import socket
from unittest.mock import Mock
from urllib.parse import urlsplit

import psutil
import pytest

from grammar_engine import Grammar, Matcher, Vocabulary, WorkLimitError
from grammar_engine import limits as grammar_limits
from server import limits
from server.chat.generation import Generation
from server.constraints.compiler import GrammarCompiler
from server.constraints.specs import JsonStyle
from server.engine.protocol import Output, Request, Sampling, TokenLogprobs
from server.errors import RequestError
from tests.operations.limit_cases import FAST_CASES, SLOW_CASES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 8192


def make_nested_body(depth):
    return json.dumps({"prompt": "a", "max_tokens": 1})[:-1] + f', "metadata": {"[" * depth}{"]" * depth}}}'


# The route, a builder of fields of a given size, the maximum size, and part of the error message.
REQUEST_LIMITS = {
    "messages": (
        CHAT,
        lambda n: {"messages": [{"role": "user", "content": ""}] * n},
        10_000,
        "at most 10000",
    ),
    "n": (COMPLETIONS, lambda n: {"n": n}, 128, "`n`"),
    "sequences": (COMPLETIONS, lambda n: {"prompt": ["a"] * (n // 128), "n": 128}, 1024, "1024"),
    "stop strings": (COMPLETIONS, lambda n: {"stop": [f"x{m}" for m in range(n)]}, 64, "`stop`"),
    "stop length": (COMPLETIONS, lambda n: {"stop": "x" * n}, 1000, "`stop"),
    "logprobs": (COMPLETIONS, lambda n: {"logprobs": n}, 20, "`logprobs`"),
    "fields": (COMPLETIONS, lambda n: {f"x{m}": 0 for m in range(n - 2)}, 200, "200 fields"),
    "nodes": (COMPLETIONS, lambda n: {"metadata": [[]] * (n - 10)}, 500_000, "500000 objects"),
    "prompt tokens": (COMPLETIONS, lambda n: {"prompt": [5] * n}, CONTEXT - 1, "prompt is too long"),
    "prompt text": (COMPLETIONS, lambda n: {"prompt": " a" * n}, CONTEXT - 1, "prompt is too long"),
}


@pytest.mark.parametrize("name", REQUEST_LIMITS)
def test_request_field_limits(http, name):
    path, build_fields, max_size, expected_error = REQUEST_LIMITS[name]

    def post_request(size):
        return http.post(
            path, json={"max_tokens": 1} | ({} if path == CHAT else {"prompt": "a"}) | build_fields(size)
        )

    valid_response, excessive_response = (
        post_request(max_size),
        post_request(max_size * (7 if max_size > 9999 else 500)),
    )
    if name == "messages":  # that many need a longer context than this model's
        assert valid_response.json()["error"]["code"] == "context_length_exceeded"
    else:
        assert valid_response.status_code == 200, valid_response.text
    assert excessive_response.status_code == 400
    assert expected_error in excessive_response.json()["error"]["message"]


def test_header_size_limit(server, http):
    assert http.get("/v1/models", headers={"Cookie": "x" * (limits.MAX_HEAD_BYTES - 1000)}).status_code == 200
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ")
        with pytest.raises(ConnectionError):
            for _ in range(256):
                connection.sendall(b"x" * 2**20)


@pytest.mark.parametrize("is_read", [False, True])
def test_buffered_logprob_limit(monkeypatch, is_read):
    monkeypatch.setattr(limits, "MAX_BUFFERED_LOGPROBS", 30)
    engine, choice = Mock(), Mock(finish_reason=None)
    output = Output(0, [1], [TokenLogprobs(0.0, [(1, 0.0), (2, -9.0)])])

    async def run_scenario():
        deltas = Generation(engine, [Request(0, [1], Sampling(99))], [choice], 1).stream()
        on_event = engine.submit.call_args.args[1]
        for _ in range(10):
            on_event(output)
        assert not engine.abort.called
        if is_read:
            await anext(deltas)
        on_event(output)
        assert engine.abort.called != is_read
        if not is_read:
            with pytest.raises(RequestError, match="more than 30 logprobs"):
                _ = [delta async for delta in deltas]

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    ("valid_sizes", "excessive_sizes", "expected_error"),
    [
        ((limits.MAX_SAMPLES, 1), (10**9, 1), "`count`"),
        ((1000, 4000), (1000, 900_000), "4,000,000 characters"),
        ((1, 999_000), (1, 10**9), "1,000,000 characters"),
    ],
    ids=["count", "all sentences", "one sentence"],
)
def test_sentence_sampling_limits(http, valid_sizes, excessive_sizes, expected_error):
    def request_samples(count, length):
        grammar = f'root ::= "{"a" * min(length, 1000)}"{{{max(length // 1000, 1)}}}'
        return http.post("/v1/grammars/sample", json={"grammar": grammar, "count": count})

    count, length = valid_sizes
    assert request_samples(count, length).json()["texts"] == ["a" * length] * count
    rejected = request_samples(*excessive_sizes)
    assert rejected.status_code == 400
    assert expected_error in rejected.json()["error"]["message"]


@pytest.mark.parametrize(
    ("build_tokens", "max_size", "expected_error"),
    [
        (lambda n: [b"a", *[b""] * (n - 1)], grammar_limits.MAX_TOKENS, "tokens;"),
        (lambda n: [b"a", b"b" * n], grammar_limits.MAX_TOKEN_BYTES, "bytes in one token;"),
        (lambda n: [b"a", *[b"b" * 1024] * (n // 1024 - 1)], grammar_limits.MAX_VOCABULARY_BYTES, "bytes;"),
    ],
    ids=["tokens", "one token", "bytes"],
)
def test_vocabulary_limits(build_tokens, max_size, expected_error):
    assert Matcher(Grammar.from_gbnf('root ::= "a"'), Vocabulary(build_tokens(max_size), ())).advance(0)
    with pytest.raises(ValueError, match=expected_error):
        Vocabulary(build_tokens(4 * max_size), ())


def test_matcher_step_work_limit():
    def measure_work(length):
        vocabulary = Vocabulary([b"a" * length], ())
        matcher = Matcher(Grammar.from_gbnf('root ::= ((("a"{1,90} root?){1,90} root?){1,90})+'), vocabulary)
        before = vocabulary.work_done
        assert matcher.advance(0)
        return vocabulary.work_done - before

    assert measure_work(62) > 0.8 * grammar_limits.MAX_STEP_WORK
    with pytest.raises(WorkLimitError, match="limit"):
        measure_work(10_000)


def test_body_nesting_limit(http):
    assert http.post(COMPLETIONS, content=make_nested_body(198)).status_code == 200
    assert http.post(COMPLETIONS, content=make_nested_body(400_000)).json()["error"]["code"] == "invalid_json"


def test_body_size_limit(server, http):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(limits.MAX_BODY_BYTES)
    assert http.post(COMPLETIONS, content=body).status_code == 200
    front_end = psutil.Process(server.process.pid)
    before = front_end.memory_info().rss

    def iter_oversized_body():
        for _ in range(32):
            yield body
            assert front_end.memory_info().rss - before < 8 * len(body)

    assert http.post(COMPLETIONS, content=iter_oversized_body()).status_code == 413


@pytest.mark.parametrize(
    "name", [*FAST_CASES, *(pytest.param(name, marks=pytest.mark.extended) for name in SLOW_CASES)]
)
def test_constraint_limits(name):
    limit = (FAST_CASES | SLOW_CASES)[name]

    async def run_scenario():
        compiler = GrammarCompiler(JsonStyle("single_line"))
        try:
            await compiler.compile(limit.build_constraint(limit.valid_size))
            with pytest.raises(RequestError, match=limit.expected_error):
                await compiler.compile(limit.build_constraint(limit.excessive_size))
        finally:
            compiler.close()

    asyncio.run(run_scenario())
