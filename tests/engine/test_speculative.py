"""Drafts change how many passes a completion takes, and nothing else."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from grammar_engine import Grammar, Matcher, WorkLimitError
from server.engine.protocol import EngineConfig
from server.engine.speculative.prompt_lookup import MAX_MATCH_LENGTH, PromptLookup
from server.engine.startup import start_engine
from tests.support.engine_harness import (
    EOS,
    RECORDS,
    compute_reference_logits,
    make_draftable_requests,
    make_prompt,
    make_request,
    run_requests,
)


@pytest.fixture(scope="module")
def plain(tiny):
    return start_engine(EngineConfig(tiny.directory, device="cpu", drafts=False))


def replace_drafts(engine, get_draft):
    """Makes every step verify `get_draft(tokens so far)`."""
    batch = engine.scheduler.batch

    def propose_draft(slot, max_length, sequence_count):
        draft = get_draft(batch.get_tokens(slot).tolist())[:max_length]
        engine.proposer.drafted_token_count += len(draft)
        return draft

    engine.proposer.should_draft, engine.proposer.propose_draft = lambda: True, propose_draft


def assert_same(completions, expected):
    for completion, other in zip(completions, expected, strict=True):
        assert (completion.tokens, completion.finish_reason) == (other.tokens, other.finish_reason)
        for scores, other_scores in zip(completion.logprobs, other.logprobs, strict=True):
            assert scores.logprob == pytest.approx(other_scores.logprob, abs=1e-3)
            assert dict(scores.top) == pytest.approx(dict(other_scores.top), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_sequences": 1}, {"max_step_tokens": 20, "kv_cache_tokens": 176, "max_sequences": 4}],
    ids=["together", "alone", "preempted"],
)
def test_tokens_and_logprobs_are_those_without_drafts(start_tiny_engine, plain, options):
    engine, expected = start_tiny_engine(**options), run_requests(plain, make_draftable_requests())
    for steps_between in (0, 5):
        assert_same(run_requests(engine, make_draftable_requests(), steps_between), expected)
    assert 50 < engine.stats.kept_draft_tokens < engine.stats.drafted_tokens
    assert (engine.stats.preemptions > 0) == ("kv_cache_tokens" in options)
    assert plain.stats.drafted_tokens == 0


def test_every_length_limit_falls_where_it_would_without_drafts(start_tiny_engine, plain):
    engine = start_tiny_engine()
    grammar = Grammar.from_gbnf('root ::= "abcab"+')
    for limit in range(1, 20):
        requests = [
            make_request(0, [1], limit, RECORDS, seed=limit),
            make_request(1, [2], 40, grammar, min_tokens=limit, logit_bias={EOS: 50}, top_logprobs=2, seed=0),
        ]
        assert_same(run_requests(engine, requests), run_requests(plain, requests))
    assert engine.stats.kept_draft_tokens > 200


def test_the_distribution_is_the_models_own(start_tiny_engine, tiny):
    """Unseeded, against transformers: every draft is "a" where the model may also sample "b"."""
    engine = start_tiny_engine(max_sequences=64)
    a, b = map(engine.vocabulary.canonical_token, (b"a", b"b"))
    prompt, count = [a] * 6, 3000
    replace_drafts(engine, lambda tokens: [a] * (len(prompt) + 2 - len(tokens)))
    grammar = Grammar.from_gbnf("root ::= [ab]{3}")
    completions = run_requests(
        engine, [make_request(index, prompt, 3, grammar, temperature=2, seed=None) for index in range(count)]
    )
    seen = Counter(tuple(completion.tokens) for completion in completions)

    chi_squared = 0
    for bits in torch.cartesian_prod(*[torch.arange(2)] * 3):
        tokens = [(a, b)[bit] for bit in bits]
        shares = (compute_reference_logits(tiny.model, prompt, tokens)[:, [a, b]] / 2).softmax(1)
        mean = count * shares[range(3), bits].prod().item()
        chi_squared += (seen[tuple(tokens)] - mean) ** 2 / mean
    assert chi_squared < 45  # with 7 degrees of freedom, over that once in seven million times
    assert 100 < engine.stats.kept_draft_tokens < engine.stats.drafted_tokens - 100


def test_the_prefix_cache_holds_no_rejected_draft(start_tiny_engine, plain):
    """Each draft is right for a while and then wrong, across the ends of pages."""
    first = make_request(0, make_prompt(10), 70, min_tokens=70, temperature=0, top_logprobs=1)
    (expected,) = run_requests(plain, [first])
    tokens = first.prompt_tokens + expected.tokens

    def get_draft(context):
        return tokens[len(context) : len(context) + len(context) % 7] + [7] * 20

    for steps in (3, 8, 100):
        engine = start_tiny_engine()
        replace_drafts(engine, get_draft)
        engine.add(first)
        for _ in range(steps):
            engine.step()
        engine.abort(0)
        later = [
            replace(first, prompt_tokens=tokens),
            replace(first, id=1, prompt_tokens=tokens[:12] + [7] * 30),
        ]
        completions = run_requests(engine, later)
        assert_same(completions, run_requests(plain, later))
        assert completions[1].cached_tokens <= 12
    assert completions[0].cached_tokens >= 64


def test_forced_text_takes_few_passes(start_tiny_engine):
    engine = start_tiny_engine()
    grammar = Grammar.from_gbnf(f'root ::= "{"The quick brown fox jumps. " * 4}"')
    (completion,) = run_requests(engine, [make_request(0, [1], 200, grammar)])
    assert len(completion.tokens) == 108 and engine.stats.kept_draft_tokens > 80


def test_drafts_stop_where_they_fail_and_shorten_under_load(start_tiny_engine):
    engine = start_tiny_engine()
    noise = Grammar.from_gbnf("root ::= [a-z]{200}")
    run_requests(engine, [make_request(0, make_prompt(30), 200, noise, seed=0, temperature=50)])
    assert engine.stats.drafted_tokens < 40

    def drafted(count):
        engine = start_tiny_engine(max_sequences=100, max_step_tokens=2000)
        run_requests(engine, [make_request(index, [1], 60, RECORDS, seed=index) for index in range(count)])
        return engine.stats.drafted_tokens / count

    assert drafted(100) < drafted(1) / 2


def test_a_limit_that_only_a_draft_reaches_fails_no_request(start_tiny_engine, plain, monkeypatch):
    engine = start_tiny_engine()
    a, b = map(engine.vocabulary.canonical_token, (b"a", b"b"))
    grammar = Grammar.from_gbnf("root ::= [ab]{9}")
    requests = [make_request(0, [b, a] * 4 + [b], 9, grammar, logit_bias={b: 100})]
    expected, advance = run_requests(plain, requests), Matcher.advance

    def advance_unless_a(matcher, token):
        if token == a:
            raise WorkLimitError("too much work")
        return advance(matcher, token)

    monkeypatch.setattr(Matcher, "advance", advance_unless_a)
    assert_same(run_requests(engine, requests), expected)
    replace_drafts(engine, lambda tokens: [b, a, b])
    assert_same(run_requests(engine, requests), expected)


@pytest.mark.parametrize("seed", range(20))
def test_lookup_continues_the_longest_earlier_match(seed):
    rng = random.Random(seed)
    lookup, pieces = PromptLookup(), []
    for _ in range(60):
        pieces = pieces[: len(pieces) - rng.choice([0, 0, min(len(pieces), 2)])]
        lookup.truncate(len(pieces))
        pieces.append(rng.choice([b"a", b"b", b"ab", b" a", b"cab"]))
        lookup.extend(pieces[-1:])
        text = b"".join(pieces)
        endings = [b"".join(pieces[-count:]) for count in range(1, min(MAX_MATCH_LENGTH, len(pieces)) + 1)]
        following, matched = lookup.find_continuation()
        assert matched == sum(finish_reason in text[:-1] for finish_reason in endings)
        assert not matched or (following and endings[matched - 1] + following in text)
