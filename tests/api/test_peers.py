"""Other servers' fields and routes, and our own additions, on a real model."""

import re

import pytest

from tests.support.wire_validation import assert_matches_sdk_types, parse_events

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = [{"role": "user", "content": "Is a bowline a knot?"}]
PROMPTS = {
    CHAT: {"messages": MESSAGES},
    RESPONSES: {"input": MESSAGES},
    COMPLETIONS: {"prompt": "A bowline is"},
    "/completion": {"prompt": "A bowline is"},
}


def post(http, path, **fields):
    response = http.post(path, json=PROMPTS[path] | {"temperature": 0} | fields)
    assert response.status_code == 200, response.text
    if path != "/completion":
        assert_matches_sdk_types(path, response)
    return parse_events(response) if fields.get("stream") else response.json()


def extract_result(body):
    """Returns the object with the finish fields, and the text."""
    if "choices" in body:
        choice = body["choices"][0]
        return choice, choice.get("message", {}).get("content", choice.get("text"))
    return body, body["output"][0]["content"][0]["text"] if "output" in body else body["content"]


ONE_TAG = {
    "type": "triggered_tags",
    "triggers": ["<a"],
    "tags": [{"begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]"}, "end": "</a>"}],
    "at_least_one": True,
    "stop_after_first": True,
}


@pytest.mark.parametrize(
    ("path", "fields", "pattern"),
    [
        (CHAT, {"structured_outputs": {"choice": ['a"b', "c\\d"]}}, r'a"b|c\\d'),
        (CHAT, {"response_format": {"type": "structural_tag", "format": ONE_TAG}}, r"<a>\d</a>"),
        (RESPONSES, {"extra_params": {"grammar": 'root ::= "yes" | "no"'}}, "yes|no"),
        (COMPLETIONS, {"regex": "[A-Z]{2}-[0-9]"}, r"[A-Z]{2}-\d"),
        (COMPLETIONS, {"guided_json": '{"const": [1, 2]}', "guided_whitespace_pattern": ""}, r"\[1,2\]"),
        ("/completion", {"json_schema": {"type": "boolean"}}, "true|false"),
        (
            "/completion",
            {
                "prompt": "One, two, three,",
                "grammar": 'root ::= "four!"',
                "grammar_lazy": True,
                "grammar_triggers": [{"type": 1, "value": "four"}],
            },
            " four!",
        ),
    ],
)
def test_constraints(http, path, fields, pattern):
    assert re.fullmatch(pattern, extract_result(post(http, path, max_tokens=20, **fields))[1])


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"guided_regex": "("}, "guided_regex"),
        (CHAT, {"tools": [{"name": "f", "parameters": {"type": "objekt"}}]}, "tools[0].parameters"),
        (CHAT, {"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "function_call"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format"),
        (RESPONSES, {"input": "word " * 3000}, "input"),
        ("/completion", {"ebnf": "root ::= missing"}, "ebnf"),
        ("/completion", {"stop_token_ids": [10**9]}, "stop_token_ids"),
    ],
)
def test_later_stages_name_the_field_as_in_the_request(http, path, fields, param):
    response = http.post(path, json=PROMPTS[path] | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", PROMPTS)
def test_finish_in_time(http, path):
    fields = {"grammar": 'root ::= "<" [a-z ]* "~>"', "finish_in_time": True}
    finish_fields, text = extract_result(post(http, path, max_tokens=6, **fields))
    assert text.endswith("~>") and finish_fields["steered"] is True
    *_, last = post(http, path, max_tokens=6, stream=True, **fields)
    assert (last.get("response") or last.get("choices", [last])[0])["steered"] is True

    within_budget = fields | {"grammar": 'root ::= "a"', "max_tokens": 6}
    assert extract_result(post(http, path, **within_budget))[0]["steered"] is False
    assert "steered" not in extract_result(post(http, path, max_tokens=1))[0]
    rejected = http.post(path, json=PROMPTS[path] | fields | {"grammar": "root ::= [0-9]{9}", "n_predict": 3})
    assert rejected.status_code == 400
    assert "max_tokens" not in rejected.text


def test_explain(http):
    choice = post(http, CHAT, grammar='root ::= [78] "9"', explain=True)["choices"][0]
    free, forced = choice["logprobs"]["content"]
    assert (free["forced"], forced["forced"]) == (False, True)
    assert free["overruled"] not in (None, "7", "8")
    lists = post(http, COMPLETIONS, max_tokens=2, explain=True)["choices"][0]["logprobs"]
    assert (lists["forced"], lists["overruled"]) == ([False, False], [None, None])


def test_echo_logprobs_equal_generation_logprobs(http, tokenizer):
    generated = post(http, COMPLETIONS, max_tokens=3, logprobs=1, echo=True)["choices"][0]
    assert "".join(generated["logprobs"]["tokens"]) == generated["text"]
    assert generated["text"].startswith("A bowline is")
    for prompt in (generated["text"], tokenizer.encode(generated["text"])):
        response = post(http, COMPLETIONS, prompt=prompt, max_tokens=0, logprobs=1, echo=True)
        entry = response["choices"][0]
        assert (entry["text"], response["usage"]["completion_tokens"]) == (generated["text"], 0)
        assert entry["logprobs"]["text_offset"] == generated["logprobs"]["text_offset"]
        assert entry["logprobs"]["token_logprobs"] == pytest.approx(
            generated["logprobs"]["token_logprobs"], abs=0.01
        )
    chunks = post(http, COMPLETIONS, max_tokens=3, echo=True, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == generated["text"]


def test_ignore_eos_a_ban_and_no_tokens(http, tokenizer):
    eos_biased = {"logit_bias": [[tokenizer.eos_token_id, 100]], "n_predict": 3, "return_tokens": True}
    assert post(http, "/completion", **eos_biased)["stop_type"] == "eos"
    tokens = post(http, "/completion", **eos_biased, ignore_eos=True)["tokens"]
    assert len(tokens) == 3
    assert (
        post(http, "/completion", **eos_biased | {"logit_bias": [[tokens[0], False]]})["tokens"][0]
        != tokens[0]
    )
    assert post(http, "/completion", n_predict=0)["content"] == ""


def test_prefill_rejected_by_the_engine_names_messages(http):
    """Only the engine can check a prefill against a grammar that has token terminals."""
    messages = [*MESSAGES, {"role": "assistant", "content": "b"}]
    body = {"messages": messages, "continue_final_message": True, "grammar": 'root ::= "a" <[1000]>'}
    error = http.post(CHAT, json=body).json()["error"]
    assert (error["param"], error["code"]) == ("messages", "invalid_prefill")


def test_continue_final_message(http):
    messages = [*MESSAGES, {"role": "assistant", "content": "One, two, three,"}]
    fields = {"messages": messages, "continue_final_message": True}
    assert http.post("/apply-template", json=fields).json()["prompt"].endswith("assistant\nOne, two, three,")
    assert extract_result(post(http, CHAT, max_tokens=1, **fields))[1] == " four"


def test_tokenize_and_back(http, tokenizer):
    text = "Tromsø 🪢<|im_end|>"
    tokens = tokenizer.encode(text)
    for field in ("content", "prompt"):
        response = http.post("/tokenize", json={field: text, "model": "any"}).json()
        assert response == {"tokens": tokens, "count": len(tokens), "max_model_len": 2048}
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"content": text, "prompt": text}
    pieces = [
        token["piece"]
        for token in http.post("/tokenize", json={"content": text, "with_pieces": True}).json()["tokens"]
    ]
    assert (
        b"".join(bytes(piece) if isinstance(piece, list) else piece.encode() for piece in pieces)
        == text.encode()
    )
    assert http.post("/tokenize", json={"content": ""}).json()["tokens"] == []
    for path, body in (("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/apply-template", {})):
        assert http.post(path, json=body).status_code == 400


def test_the_template_routes_show_the_prompt_that_chat_uses(http, tokenizer):
    body = {"messages": MESSAGES, "tools": [{"name": "clock"}], "json_schema": {"type": "boolean"}}
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    assert len(tokens) == post(http, CHAT, max_tokens=1, **body)["usage"]["prompt_tokens"]
    assert http.post("/apply-template", json=body).json()["prompt"] == tokenizer.decode(tokens)
