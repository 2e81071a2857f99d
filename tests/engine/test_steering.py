"""`finish_in_time`, and what `explain` says of each token."""

import json
from dataclasses import replace

import jsonschema
import pytest

from grammar_engine import Grammar
from schema_converter import schema_to_grammar
from tests.support.engine_harness import EOS, WORD, decode_text, make_prompt, make_request, run_requests

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 2},
        "long": {"type": "string", "minLength": 900},
        "n": {"type": "integer", "minimum": 10},
    },
    "required": ["title", "tags", "n"],
    "additionalProperties": False,
}
DOCUMENT = schema_to_grammar(SCHEMA)
SHORTEST = len('{"title":"","tags":["","a"],"n":10}')


def make_budgeted_request(index, max_tokens, grammar=DOCUMENT, **sampling):
    return make_request(
        index, make_prompt(9), max_tokens, grammar, seed=index, finish_in_time=True, **sampling
    )


@pytest.mark.parametrize("options", [{}, {"drafts": False}, {"kv_cache_tokens": 256}])
def test_every_document_is_whole_and_the_same_alone(start_tiny_engine, options):
    engine = start_tiny_engine(**options)
    requests = [make_budgeted_request(index, SHORTEST + 5 * index, top_logprobs=1) for index in range(12)]
    completions = run_requests(engine, requests)
    for item, completion in zip(requests, completions, strict=True):
        jsonschema.validate(json.loads(decode_text(engine, completion)), SCHEMA)
        assert (completion.finish_reason, len(completion.logprobs)) == ("stop", len(completion.tokens))
        assert len(completion.tokens) <= item.sampling.max_tokens
    assert sum(completion.steered for completion in completions) > 6

    # A replaced token must leave the right keys and values behind, for this request and for later ones.
    prompt = requests[5].prompt_tokens + completions[5].tokens
    probe = make_request(99, prompt, 1, temperature=0, top_logprobs=0)
    fresh = start_tiny_engine()
    (cached,), (expected,) = run_requests(engine, [probe]), run_requests(fresh, [probe])
    assert cached.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)
    assert run_requests(fresh, [requests[7]])[0].tokens == completions[7].tokens


def test_a_text_that_fits_is_left_alone(start_tiny_engine):
    engine, grammar = start_tiny_engine(), Grammar.from_gbnf('root ::= [a-z]{3,9} "."')
    steered = [make_budgeted_request(index, 10, grammar) for index in range(8)]
    plain = [replace(item, sampling=replace(item.sampling, finish_in_time=False)) for item in steered]
    assert [(completion.tokens, completion.steered) for completion in run_requests(engine, steered)] == [
        (completion.tokens, False) for completion in run_requests(engine, plain)
    ]


def test_a_sentence_that_could_go_on_is_closed(start_tiny_engine):
    engine, pairs = start_tiny_engine(), Grammar.from_gbnf('root ::= "ab"+')
    word, pair = run_requests(
        engine,
        [make_budgeted_request(0, 5, WORD, min_tokens=5), make_budgeted_request(1, 5, pairs, min_tokens=5)],
    )
    assert (len(word.tokens), word.finish_reason, word.steered) == (5, "stop", True)
    assert (decode_text(engine, pair), pair.tokens[-1], pair.finish_reason, pair.steered) == (
        "abab",
        EOS,
        "stop",
        True,
    )


def test_insufficient_budget_is_rejected_at_once(start_tiny_engine):
    (completion,) = run_requests(start_tiny_engine(), [make_budgeted_request(0, SHORTEST - 1)])
    assert not completion.tokens
    assert completion.finish_reason.caused_by_request
    assert (
        f"allow {SHORTEST - 1} tokens, and the shortest valid text takes {SHORTEST}"
        in completion.finish_reason.message
    )


def test_explanations(start_tiny_engine):
    engine = start_tiny_engine()
    x, z = (engine.vocabulary.token_bytes.index(text) for text in (b"x", b"z"))
    grammar = Grammar.from_gbnf('root ::= "a" [bc] [xy] "x"')
    options = {"temperature": 0, "top_logprobs": 0, "explain": True}
    requests = [
        make_request(0, [1], 9, grammar, logit_bias={x: 50}, **options),
        make_request(1, [1], 1, logit_bias={z: 50}, **options),
    ]
    constrained, free = (
        [(score.explanation.forced, score.explanation.overruled) for score in completion.logprobs]
        for completion in run_requests(engine, requests)
    )
    assert constrained == [(True, x), (False, x), (False, None), (True, None)]
    assert free == [(False, None)]
