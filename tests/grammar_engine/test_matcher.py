"""Matcher behavior other than masks: end tokens, history, token terminals, limits and threads."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from grammar_engine import Grammar, GrammarError, Matcher, Vocabulary, WorkLimitError
from schema_converter import schema_to_grammar
from tests.support.masks import get_allowed_tokens

TOKENS = [b"a", b"b", b"ab", b"a" * 50, b"\xc3", b"\xa9", "é".encode(), b"<think>", b"", b"", b""]
A, B, AB, FIFTY_A, LEAD, CONTINUATION, E_ACUTE, THINK, SPECIAL, END, OTHER_END = range(len(TOKENS))


@pytest.fixture
def vocabulary():
    return Vocabulary(TOKENS, [END, OTHER_END], added_tokens={"<|special|>": SPECIAL, "<|end|>": END})


def create_matcher(body, vocabulary):
    return Matcher(Grammar.from_gbnf(f"root ::= {body}"), vocabulary)


def test_only_end_tokens_follow_an_end_token(vocabulary):
    matcher = create_matcher('"a" "b"?', vocabulary)
    assert not matcher.advance(END)
    assert matcher.advance(A)
    assert get_allowed_tokens(matcher, vocabulary) == [B, END, OTHER_END]
    assert (matcher.is_complete, matcher.is_finished) == (True, False)
    assert matcher.advance(OTHER_END)
    assert get_allowed_tokens(matcher, vocabulary) == [END, OTHER_END]
    assert matcher.is_finished
    matcher.rollback(1)
    assert matcher.advance(B)
    assert matcher.is_finished


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copy_is_independent(vocabulary, duplicate):
    matcher = create_matcher('"ab"{2}', vocabulary)
    clone = duplicate(matcher)
    assert clone.advance(A)
    vocabulary.arena_manager.collect_garbage()
    assert (get_allowed_tokens(matcher, vocabulary), get_allowed_tokens(clone, vocabulary)) == ([A, AB], [B])


def test_ids_without_text_are_rejected(vocabulary):
    matcher = create_matcher(".*", vocabulary)
    assert not any(matcher.advance(token) for token in (SPECIAL, -1, len(TOKENS), 2**40))


def test_fill_bitmask_validates_row(vocabulary):
    matcher = create_matcher('"b"', vocabulary)
    longer = np.full(3, -1, np.int32)
    matcher.fill_bitmask(longer)
    assert longer.tolist() == [1 << B, 0, 0]
    with pytest.raises(ValueError, match="too short"):
        matcher.fill_bitmask(np.zeros(0, np.int32))
    for row in (np.zeros(1, np.int64), np.zeros((1, 1), np.int32), np.zeros(4, np.int32)[::2]):
        with pytest.raises(TypeError, match="int32"):
            matcher.fill_bitmask(row)


def test_advance_bytes_is_one_rollback_step(vocabulary):
    matcher = create_matcher('"ab"{100} "é" "b"*', vocabulary)
    assert not matcher.advance_bytes(b"ab" * 99 + b"b")
    assert matcher.advance_bytes(b"ab" * 99)
    assert matcher.forced_bytes() == "abé".encode()
    matcher.rollback(1)
    assert matcher.forced_bytes(limit=5) == b"ababa"
    with pytest.raises(ValueError, match="roll back 1"):
        matcher.rollback(1)


@pytest.mark.parametrize(
    ("body", "consumed", "allowed"),
    [
        ('<think> "a"', [], [THINK]),
        ('<|special|> "a" | "b"', [], [B, SPECIAL]),
        ('<|special|> "a"', [SPECIAL], [A]),
        ('"a" <[1,6-7]>', [], [A]),
        ('"a" <[1,6-7]>', [A], [B, E_ACUTE, THINK]),
        ("!<think>* <think>", [AB], [A, B, AB, FIFTY_A, LEAD, E_ACUTE, THINK]),
        ("!<think>* <think>", [LEAD], [CONTINUATION]),
        ("!<think>* <think>", [LEAD, CONTINUATION, THINK], [END, OTHER_END]),
        ('root <[0]> | "b"', [B, A], [A, END, OTHER_END]),
    ],
)
def test_token_terminal_matches_by_id(vocabulary, body, consumed, allowed):
    matcher = create_matcher(body, vocabulary)
    assert all(map(matcher.advance, consumed))
    assert get_allowed_tokens(matcher, vocabulary) == allowed
    assert [token for token in range(len(TOKENS)) if matcher.fork().advance(token)] == allowed


@pytest.mark.parametrize(
    ("body", "message"), [("<nothing>", "not one token"), ("<[99]>", "outside"), ('"a" <|end|>', "end token")]
)
def test_invalid_token_terminal_is_rejected(vocabulary, body, message):
    with pytest.raises(GrammarError, match=message):
        create_matcher(body, vocabulary)


def test_token_terminals_are_printed_but_need_a_vocabulary():
    grammar = Grammar.from_gbnf("root ::= <think> !<[3,5-6]>*")
    assert grammar.to_gbnf() == "root ::= <think> !<[3,5-6]>*\n"
    with pytest.raises(GrammarError, match="vocabulary"):
        grammar.accepts("<think>")


def test_large_count_is_exact_across_garbage_collections(vocabulary):
    other_matcher = create_matcher('"a"{2} "b"', vocabulary)
    assert other_matcher.advance(A)
    matcher = create_matcher('"a"{999999,1000000} "b"?', vocabulary)
    vocabulary.configure_arena(initial_node_count=1 << 17)
    for _ in range(19_999):
        assert matcher.advance(FIFTY_A)
    assert get_allowed_tokens(matcher, vocabulary) == [A, FIFTY_A]
    assert matcher.advance_bytes(b"a" * 48)
    assert get_allowed_tokens(matcher, vocabulary) == [A, AB]
    assert matcher.advance_bytes(b"aa")
    assert get_allowed_tokens(matcher, vocabulary) == [B, END, OTHER_END]

    matcher.rollback(10_002)  # to a state that was garbage collected
    assert matcher.advance_bytes(b"a" * 500_050)
    assert get_allowed_tokens(matcher, vocabulary) == [B, END, OTHER_END]
    assert get_allowed_tokens(other_matcher, vocabulary) == [A, AB]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= root root | "a"', "a" * 300),
        ('root ::= "(" root ")" | "(" root "]" | ""', "(" * 1000 + ")]" * 500),
        ("root ::= " + '"a"? ' * 200, "a" * 200),
        ('root ::= ([a-z]+)+ "!"', "a" * 20_000 + "!"),
        (
            "root ::= a0\n"
            + "".join(f'a{n} ::= a{n + 1} "x" | a{n + 1} "y"\n' for n in range(60))
            + 'a60 ::= ""',
            "xy" * 30,
        ),
    ],
    ids=range(5),
)
def test_exponentially_ambiguous_grammar_is_matched(source, text):
    grammar = Grammar.from_gbnf(source)
    assert grammar.accepts(text)
    assert not grammar.accepts(text + "?")


def test_work_limit_error_does_not_affect_other_matchers(vocabulary):
    other_matcher = create_matcher('"ab"+', vocabulary)
    assert other_matcher.advance(A)
    matcher = create_matcher('((("a"{1,90} root?){1,90} root?){1,90})+ "b"?', vocabulary)
    with pytest.raises(WorkLimitError, match="limit"):
        for _ in range(100):
            matcher.advance(FIFTY_A)
    assert get_allowed_tokens(other_matcher, vocabulary) == [B]


def test_threads_share_a_vocabulary(vocabulary):
    vocabulary.configure_arena(initial_node_count=2048)

    def count_to_the_bound(seed):
        bound = random.Random(seed).randrange(3000, 4000)
        matcher, count = create_matcher(f'"a"{{0,{bound}}}', vocabulary), 0
        while A in get_allowed_tokens(matcher, vocabulary):
            count += matcher.advance(A)
        return count - bound

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_to_the_bound, range(8))) == [0] * 8


@pytest.mark.parametrize(
    "schema", [{"multipleOf": 7, "type": "integer"}, {"type": "string", "pattern": "^(?!b)a?$"}]
)
def test_is_finished_exactly_when_only_an_end_token_is_allowed(schema):
    vocabulary = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], 256)
    grammar, finished_count = schema_to_grammar(schema), 0
    for text in ["0", "-0", "7", "14", '""', '"a"']:
        if (matcher := Matcher(grammar, vocabulary)).advance_bytes(text.encode()):
            assert matcher.is_finished == (set(get_allowed_tokens(matcher, vocabulary)) == {256})
            finished_count += matcher.is_finished
    assert finished_count
