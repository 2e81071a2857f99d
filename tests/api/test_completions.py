"""The completions and models routes, through the OpenAI SDK, on a real model."""

from itertools import accumulate

import pytest

from tests.support.server_process import MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of this route

PROMPTS = ["The capital of France is", "One, two, three,"]


def complete(client, prompt, **options):
    return client.completions.create(
        model="any", prompt=prompt, **{"temperature": 0, "max_tokens": 5, **options}
    )


def get_texts(response):
    return [choice.text for choice in response.choices]


def test_every_form_of_prompt(client, tokenizer):
    tokens = [tokenizer.encode(prompt) for prompt in PROMPTS]
    first, second = (complete(client, prompt).choices[0].text for prompt in PROMPTS)
    assert first.startswith(" Paris")
    assert get_texts(complete(client, tokens[0])) == [first]
    assert get_texts(complete(client, tokens)) == [first, second]
    response = complete(client, PROMPTS, n=2)
    assert get_texts(response) == [first, first, second, second]
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (sum(map(len, tokens)), 20)


def test_stream_equals_non_streaming_response(client):
    options = {"logprobs": 1, "stop": ["five,"], "max_tokens": 8}
    non_streaming = complete(client, PROMPTS, **options)
    *chunks, last = complete(client, PROMPTS, **options, stream=True, stream_options={"include_usage": True})
    assert last.usage.total_tokens == non_streaming.usage.total_tokens
    assert non_streaming.choices[1].text == " four, "
    for choice in non_streaming.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [
            offset for piece in pieces for offset in piece.logprobs.text_offset
        ] == choice.logprobs.text_offset
        assert pieces[-1].finish_reason == choice.finish_reason


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_are_parallel_lists(client, count):
    choice = complete(client, PROMPTS[0], logprobs=count).choices[0]
    logprobs = choice.logprobs
    assert "".join(logprobs.tokens) == choice.text
    assert logprobs.text_offset == [0, *accumulate(map(len, logprobs.tokens[:-1]))]
    for token, logprob, top in zip(
        logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
    ):
        assert len(top) == max(count, 1)
        assert top[token] == logprob == max(top.values())


def test_grammar(client):
    choice = complete(client, "Is rope useful?", extra_body={"grammar": 'root ::= " yes" | " no"'}).choices[0]
    assert (choice.text in (" yes", " no"), choice.finish_reason) == (True, "stop")


def test_min_tokens_suppresses_the_eos_token(client, tokenizer):
    eos_bias = {str(tokenizer.eos_token_id): 100}
    response = complete(client, PROMPTS[0], logit_bias=eos_bias, logprobs=0, extra_body={"min_tokens": 2})
    assert (len(response.choices[0].logprobs.tokens), response.choices[0].finish_reason) == (2, "stop")
    assert response.usage.completion_tokens == 3


def test_empty_prompt_starts_from_bos(client):
    assert complete(client, "").usage.prompt_tokens == 1


def test_models(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve("acme/anything").id == MODEL
