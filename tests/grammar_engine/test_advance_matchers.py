import random

import pytest

from grammar_engine import Grammar, Matcher, Vocabulary, WorkLimitError, advance_matchers

TOKENS = [b"a", b"b", b"c", b"ab", b"(", b")", b""]
A, B, C, AB, OPEN, CLOSE, END = range(len(TOKENS))
SOURCES = ['"a" "b"', '("a" | "b")* "c"?', '"(" root ")" | "a"+', '"a"{2,5} "b"?']


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(TOKENS, END)


def create_matcher(body, vocabulary):
    return Matcher(Grammar.from_gbnf(f"root ::= {body}"), vocabulary)


def get_mask(matcher, vocabulary):
    matcher.fill_bitmask(row := vocabulary.new_bitmask())
    return row.tolist()


def advance_sequentially(matcher, tokens):
    for index, token in enumerate(tokens):
        if not matcher.advance(token):
            return index
        if matcher.is_finished:
            return index + 1
    return len(tokens)


def test_batch_equals_sequential_advance_and_supports_rollback(vocabulary):
    rng = random.Random(0)
    matchers = [create_matcher(body, vocabulary) for body in SOURCES * 4]
    references = [matcher.fork() for matcher in matchers]
    for _ in range(100):
        token_lists = [rng.choices([A, A, A, *range(-1, END + 2)], k=rng.randrange(4)) for _ in matchers]
        result = advance_matchers(matchers, token_lists)
        expected_counts = list(map(advance_sequentially, references, token_lists))
        assert result.accepted_counts.tolist() == expected_counts
        assert result.is_finished.tolist() == [reference.is_finished for reference in references]
        assert not result.errors
        for matcher, reference, count in zip(matchers, references, expected_counts, strict=True):
            assert get_mask(matcher, vocabulary) == get_mask(reference, vocabulary)
            rollback_count = count if reference.is_finished else rng.randint(0, count)
            matcher.rollback(rollback_count)
            reference.rollback(rollback_count)
            assert get_mask(matcher, vocabulary) == get_mask(reference, vocabulary)


def test_work_limit_error_leaves_one_matcher_unchanged():
    vocabulary = Vocabulary(TOKENS, END)
    wide_body = '"c" (' + " | ".join(f'"a"{{{count}}} "b"' for count in range(2, 500)) + ")"
    matchers = [create_matcher(body, vocabulary) for body in ('"a" "b"', wide_body, '"a" "c"')]
    vocabulary.configure_arena(max_step_work=1000)
    result = advance_matchers(matchers, [[A, B], [C, A], [A]])
    assert list(result.errors) == [1] and isinstance(result.errors[1], WorkLimitError)
    assert result.accepted_counts.tolist() == [2, 0, 1]
    assert result.is_finished.tolist() == [True, False, False]
    assert result.work[0] > 0
    vocabulary.configure_arena()
    assert matchers[1].advance(C)


def test_garbage_collection_during_batch_preserves_results():
    vocabulary = Vocabulary(TOKENS, END)
    vocabulary.configure_arena(initial_node_count=2048)
    matchers = [create_matcher(f'"a"{{{3000 * count}}} "b"', vocabulary) for count in (1, 2, 3)]
    for _ in range(1000):
        result = advance_matchers(matchers, [[A] * 3, [A] * 6, [A] * 9])
        assert result.accepted_counts.tolist() == [3, 6, 9]
    assert advance_matchers(matchers, [[B, END]] * 3).is_finished.all()


def test_arguments_are_validated(vocabulary):
    assert len(advance_matchers([], []).accepted_counts) == 0
    matcher = create_matcher('"a"', vocabulary)
    with pytest.raises(ValueError, match="one per matcher"):
        advance_matchers([matcher], [])
    with pytest.raises(ValueError, match="share one vocabulary"):
        advance_matchers([matcher, create_matcher('"a"', vocabulary.with_own_store())], [[], []])
