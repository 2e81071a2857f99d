"""What a matcher can do must not depend on the other matchers of its arena."""

import random

import numpy as np
import pytest

from grammar_engine import Grammar, Matcher, Vocabulary, WorkLimitError, advance_matchers, fill_bitmasks
from tests.support.masks import get_allowed_tokens

TOKENS = [b"a", b"b", b"c", b""]
A, B, C, END = range(len(TOKENS))
NODE_COUNT = 4096


def create_vocabulary(**options):
    vocabulary = Vocabulary(TOKENS, END)
    vocabulary.configure_arena(initial_node_count=NODE_COUNT, max_node_count=NODE_COUNT, **options)
    return vocabulary


def create_literal_matcher(vocabulary, seed, length=2500):
    """The grammar takes one node per token."""
    tokens = random.Random(seed).choices([A, B, C], k=length)
    text = b"".join(TOKENS[token] for token in tokens).decode()
    return Matcher(Grammar.from_gbnf(f'root ::= "{text}"'), vocabulary), tokens


def test_grammars_within_capacity_alone_work_together():
    vocabulary = create_vocabulary()
    matchers, scripts = zip(*(create_literal_matcher(vocabulary, seed) for seed in range(3)), strict=True)
    rows = np.zeros((6, 1), np.int32)
    for index in range(0, 30, 3):
        assert not fill_bitmasks(matchers, rows, [[script[index]] for script in scripts]).errors
        assert rows[:, 0].tolist() == [
            1 << token for script in scripts for token in script[index : index + 2]
        ]
        result = advance_matchers(matchers, [script[index : index + 2] for script in scripts])
        assert result.accepted_counts.tolist() == [2, 2, 2]
        for matcher, script in zip(matchers, scripts, strict=True):
            assert not matcher.is_complete
            assert matcher.advance_bytes(TOKENS[script[index + 2]])
    clone = matchers[0].fork(history=False)
    assert clone.advance(scripts[0][30])
    for matcher, script in zip(matchers, scripts, strict=True):
        matcher.rollback(7)
        assert get_allowed_tokens(matcher, vocabulary) == [script[23]]
    clone.rollback(1)
    assert get_allowed_tokens(clone, vocabulary) == [scripts[0][30]]


def test_grammar_too_large_alone_fails_and_others_continue():
    vocabulary = create_vocabulary()
    matcher, tokens = create_literal_matcher(vocabulary, 0)
    assert matcher.advance(tokens[0])
    with pytest.raises(WorkLimitError, match="memory"):
        create_literal_matcher(vocabulary, 1, length=2 * NODE_COUNT)
    assert get_allowed_tokens(matcher, vocabulary) == [tokens[1]]


def test_fail_fast_arena_raises_instead_of_long_replay():
    vocabulary = create_vocabulary(max_step_work=100_000, fail_fast=True)
    small_matcher, small_tokens = create_literal_matcher(vocabulary, 0, length=20)
    large_matcher, large_tokens = create_literal_matcher(vocabulary, 1)
    assert small_matcher.advance(small_tokens[0]) and large_matcher.advance(large_tokens[0])
    with pytest.raises(WorkLimitError, match="memory"):
        create_literal_matcher(vocabulary, 2)
    result = advance_matchers([large_matcher, small_matcher], [large_tokens[1:2], small_tokens[1:2]])
    assert list(result.errors) == [0] and "restoring" in str(result.errors[0])
    assert result.accepted_counts.tolist() == [0, 1]


@pytest.mark.parametrize("fail_fast", [False, True])
def test_dropped_caches_do_not_fail_step_that_passes_alone(fail_fast):
    # Each mask looks 40 bytes ahead, and reuses 39 of those derivatives from the previous mask.
    token_bytes = [b"a", b"a" * 40]
    options = " | ".join(f'"a"{{{count}}} "b"' for count in range(100, 140))
    grammar = Grammar.from_gbnf(f'root ::= {options} | "a" root "ccc"')
    vocabulary = Vocabulary(token_bytes, [])
    matcher, rows = Matcher(grammar, vocabulary), np.zeros((1, 1), np.int32)
    work_counts = []
    for _ in range(50):
        work_counts.append(fill_bitmasks([matcher], rows).work[0])
        assert matcher.advance(0)
    vocabulary.configure_arena(max_step_work=int(max(work_counts) * 1.1), fail_fast=fail_fast)
    vocabulary.arena_manager.collect_garbage()
    assert bool(fill_bitmasks([matcher], rows).errors) == fail_fast
    assert rows[0, 0] == 0b11


def test_configure_arena_validates_arguments():
    vocabulary = Vocabulary(TOKENS, END)
    with pytest.raises(ValueError, match="max_step_work"):
        vocabulary.configure_arena(max_step_work=0)
    with pytest.raises(ValueError, match="got 8192 and 4096"):
        vocabulary.configure_arena(initial_node_count=8192, max_node_count=4096)
