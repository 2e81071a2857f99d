"""The chat route, through the OpenAI SDK, on a real model."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pytest
from openai import LengthFinishReasonError
from pydantic import BaseModel, Field


class Address(BaseModel):
    city: str = Field(max_length=20)
    country: Literal["France", "Norway", "Japan"]


class Person(BaseModel):
    name: str = Field(max_length=20, description="The full name")
    age: int = Field(ge=0, le=120)
    address: Address


def make_user_messages(text):
    return [{"role": "user", "content": text}]


PERSON = make_user_messages("Extract the person: Ada Berg is 36 and lives in Oslo, Norway.")


def create_chat(client, text="Tell me about the sea.", grammar=None, **options):
    options = {"temperature": 0, "max_tokens": 12, **options}
    options["extra_body"] = {"grammar": grammar, **options.get("extra_body", {})}
    return client.chat.completions.create(model="any", messages=make_user_messages(text), **options)


def test_parse_returns_a_nested_model(client):
    response = client.chat.completions.parse(
        model="any", messages=PERSON, response_format=Person, temperature=0
    )
    assert response.choices[0].finish_reason == "stop"
    assert isinstance(response.choices[0].message.parsed.address, Address)


def test_stream_helper_parses_too(client):
    with client.chat.completions.stream(
        model="any", messages=PERSON, response_format=Person, seed=1
    ) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Person)


def test_truncated_document_raises_in_the_sdk(client):
    with pytest.raises(LengthFinishReasonError):
        client.chat.completions.parse(model="any", messages=PERSON, response_format=Person, max_tokens=3)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (r"root ::= [a-zA-Z.,: \n]{0,100}", r"[a-zA-Z.,: \n]{0,100}"),
        ('root ::= [ぁ-ゟ]{3} [一-鿿]{2} "。"', "[ぁ-ゟ]{3}[一-鿿]{2}。"),
        (r"root ::= [\U0001F600-\U0001F64F]{3}", "[\U0001f600-\U0001f64f]{3}"),
        (r'root ::= "a\u2028\x00b"', "a\u2028\x00b"),
        ('root ::= ""', ""),
    ],
)
def test_grammars_streamed_and_not(client, grammar, pattern):
    non_streaming = create_chat(client, grammar=grammar, max_tokens=None).choices[0]
    assert non_streaming.finish_reason == "stop"
    assert re.fullmatch(pattern, non_streaming.message.content)
    chunks = [
        chunk.choices[0] for chunk in create_chat(client, grammar=grammar, max_tokens=None, stream=True)
    ]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == non_streaming.message.content
    assert chunks[-1].finish_reason == "stop"


def test_stream_equals_non_streaming_response(client):
    options = {"n": 2, "seed": 5, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    non_streaming = create_chat(client, **options)
    *chunks, last = create_chat(client, **options, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (
        non_streaming.usage.prompt_tokens,
        non_streaming.usage.total_tokens,
    )
    for choice in non_streaming.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        streamed = [entry.token for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        assert streamed == [entry.token for entry in choice.logprobs.content]


def test_seeded_choices_differ_and_repeat(client):
    def generate_texts(seed):
        return [
            choice.message.content for choice in create_chat(client, n=3, seed=seed, temperature=1.5).choices
        ]

    first = generate_texts(1)
    assert generate_texts(1) == first
    assert len({*first, *generate_texts(2)}) == 6


def test_the_same_request_twice_reuses_the_prompt(client):
    first, second = (
        create_chat(client, "Count: " + "one two three " * 20, "root ::= [a-z ]{5,30}") for _ in range(2)
    )
    assert first.choices[0] == second.choices[0]
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens_details.cached_tokens


def test_usage_counts_the_prompt_once(client, tokenizer):
    usage = create_chat(client, "Hello", n=2, max_tokens=3, extra_body={"min_tokens": 3}).usage
    prompt = tokenizer.apply_chat_template(
        make_user_messages("Hello"), add_generation_prompt=True, return_dict=False
    )
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 6)


def test_logprobs_under_a_grammar_are_finite_and_concatenate_to_the_text(client):
    choice = create_chat(
        client, grammar='root ::= "yes 🙂" | "no 🙂"', logprobs=True, top_logprobs=20
    ).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        assert entry.top_logprobs[0].token == entry.token
        assert sum(math.exp(top.logprob) for top in entry.top_logprobs) == pytest.approx(1, abs=1e-3)


def test_stop_string_ends_free_text_with_stop(client):
    text = create_chat(client).choices[0].message.content
    stop = text[14:19]
    choice = create_chat(client, stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("count", [2, 3, 5])
def test_stop_string_inside_a_draft_counts_no_later_token(client, count):
    """Each digit is a token, and forced text comes from the engine several tokens at a time."""
    response = create_chat(client, grammar='root ::= "0123456789"', stop=str(count), logprobs=True)
    choice = response.choices[0]
    assert [entry.token for entry in choice.logprobs.content] == list("0123456789"[:count])
    assert (choice.message.content, response.usage.completion_tokens) == ("0123456789"[:count], count + 1)


def test_stop_string_inside_a_grammar_finishes_with_length(client):
    choice = create_chat(client, grammar='root ::= "one, two"', stop=[","]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one", "length")


@pytest.mark.parametrize(
    "greedy", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-300}]
)
def test_sampling_fields_reach_the_engine(client, greedy):
    narrowed = create_chat(client, temperature=2, max_tokens=4, extra_body=greedy)
    assert narrowed.choices[0] == create_chat(client, max_tokens=4).choices[0]


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_lower_a_repeated_token(client, penalty):
    def get_second_logprob(**fields):
        response = create_chat(
            client, grammar='root ::= "1" [12]', logprobs=True, top_logprobs=2, extra_body=fields
        )
        return {top.token: top.logprob for top in response.choices[0].logprobs.content[1].top_logprobs}["1"]

    assert get_second_logprob(**penalty) < get_second_logprob() - 0.01


def test_logit_bias(client, tokenizer):
    (token,) = tokenizer.encode(" rope")
    assert (
        create_chat(client, logit_bias={str(token): 100}, max_tokens=2).choices[0].message.content
        == " rope rope"
    )


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_object", "schema": {"enum": [{"ok": True}]}},
        {"type": "json_schema", "schema": {"enum": [{"ok": True}]}},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [{"ok": True}]}}},
    ],
)
def test_every_schema_location_is_enforced(client, response_format):
    response = create_chat(client, response_format=response_format, max_tokens=100)
    assert json.loads(response.choices[0].message.content) == {"ok": True}


def test_json_object_without_a_schema(client, tokenizer):
    closing = {str(tokenizer.encode("}")[0]): 100}
    response = create_chat(client, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=10)
    assert response.choices[0].message.content.lstrip().startswith("{")


def test_concurrent_requests_each_follow_their_own_schema(client):
    def send_request(number):
        properties = {f"key{number}": {"type": "integer", "minimum": number, "maximum": number + 3}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        schema["additionalProperties"] = False
        response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
        response = create_chat(client, "Go.", response_format=response_format, temperature=1, max_tokens=None)
        jsonschema.validate(json.loads(response.choices[0].message.content), schema)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send_request, range(8)))


def test_the_schema_is_shown_to_the_model(client):
    def prompt_tokens(description):
        response_format = {"type": "json_object", "schema": {"type": "boolean", "description": description}}
        return create_chat(client, response_format=response_format, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens("a" + " word" * 10) == prompt_tokens("a") + 10


def test_extra_client_fields_are_ignored(client):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "name": "ada", "content": "Hi"},
        {"role": "assistant", "content": "Hello", "refusal": None, "annotations": [], "tool_calls": None},
        *make_user_messages("Bye"),
    ]
    extras = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "chat_id": 7}
    extras |= {"tools": [], "tool_choice": "none", "echo": False, "grammar": "", "stop": None, "regex": None}
    response = client.chat.completions.create(model="x", messages=messages, max_tokens=1, extra_body=extras)
    assert response.usage.completion_tokens == 1
