"""Requests that are processed in chunks give the same results as small ones."""

import json

import pytest

from server import limits


def read_events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def test_long_text_round_trips_through_tokenize_and_detokenize(http):
    text = 'A "bowline" 日本語 🙂\n' * 6000
    body = http.post("/tokenize", json={"content": text, "return_token_strs": True}).json()
    assert body["count"] == len(body["tokens"]) == len(body["token_strs"]) > 65_536
    assert http.post("/detokenize", json={"tokens": body["tokens"]}).json() == {
        "content": text,
        "prompt": text,
    }
    response = http.post("/detokenize", json={"tokens": [*body["tokens"], "x"]})
    assert f"Item {body['count']} should be" in response.json()["error"]["message"]


def test_tokenize_limits_text_without_word_boundaries(http):
    def post_request(length):
        return http.post("/tokenize", json={"content": "a" * length})

    assert post_request(limits.MAX_UNBROKEN_CHARACTERS).status_code == 200
    assert "without a word boundary" in post_request(2**23).json()["error"]["message"]


def test_long_prompt_is_rejected_only_if_it_exceeds_the_context(http):
    def post_request(token_count):
        return http.post("/v1/completions", json={"prompt": " international" * token_count, "max_tokens": 0})

    assert post_request(8191).json()["usage"]["prompt_tokens"] == 8191
    assert (
        "prompt is too long: it has more than 8192 tokens" in post_request(40_000).json()["error"]["message"]
    )


def test_prompts_beyond_one_batch_all_complete(http):
    response = http.post("/v1/completions", json={"prompt": [[5] * 500] * 600, "max_tokens": 1})
    assert [choice["finish_reason"] is not None for choice in response.json()["choices"]] == [True] * 600


def test_streamed_and_non_streamed_logprobs_are_equal(http):
    body = {"prompt": list(range(100, 400)), "echo": True, "logprobs": 20, "max_tokens": 2, "temperature": 0}
    (non_streamed,) = http.post("/v1/completions", json=body).json()["choices"]
    chunks = [
        event["choices"][0]
        for event in read_events(http.post("/v1/completions", json=body | {"stream": True}))
    ]
    assert len(non_streamed["logprobs"]["top_logprobs"]) == 302
    assert "".join(chunk["text"] for chunk in chunks) == non_streamed["text"]
    for name in ("tokens", "text_offset"):
        assert [item for chunk in chunks for item in chunk["logprobs"][name]] == non_streamed["logprobs"][
            name
        ]


def test_long_response_has_one_logprob_per_token(http):
    body = {"input": "Hi", "regex": "[0-9]{100}", "top_logprobs": 2}
    (part,) = http.post("/v1/responses", json=body).json()["output"][0]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] and len(part["text"]) == 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("rule", "keeps_stop", "expected"),
    [
        ('"<a>yes</a>"', True, "stop"),
        ('"<a>yes</a>"+', True, "stop"),
        ('"<a>yes</a>" "</b>"', True, "length"),
        ('"<a>yes</a>"', False, "length"),
        # `><` is one token, so the stop string ends inside it.
        ('"<a>yes</a" (">" | "><")', True, "stop"),
        ('"<a>yes</a><"', True, "length"),
    ],
)
def test_included_stop_string_gives_stop_only_after_a_complete_text(http, rule, keeps_stop, expected, stream):
    (token,) = http.post("/tokenize", json={"content": "><"}).json()["tokens"]
    body = {"prompt": "a", "grammar": f"root ::= {rule}", "stop": "</a>", "logit_bias": {token: 100}}
    body |= {"include_stop_str_in_output": keeps_stop, "stream": stream}
    response = http.post("/v1/completions", json=body)
    choices = [event["choices"][0] for event in (read_events(response) if stream else [response.json()])]
    assert "".join(choice["text"] for choice in choices) == "<a>yes" + "</a>" * keeps_stop
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == [expected]
