"""`shortest_ending` and `fill_bitmasks`, against brute-force search and single masks."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from grammar_engine import Grammar, Matcher, Vocabulary, WorkLimitError, fill_bitmasks, get_byte_vocabulary
from schema_converter import schema_to_grammar
from tests.support.earley_oracle import ALPHABET, generate_cases, generate_token_bytes
from tests.support.masks import SEEDS, get_allowed_tokens


def has_shorter_ending(oracle, text, length):
    texts = [text]
    for _ in range(length):
        if any(map(oracle.accepts, texts)):
            return True
        longer = [prefix + bytes([byte]) for prefix in texts for byte in set(ALPHABET.encode())]
        texts = list(filter(oracle.is_prefix, longer))[:50]
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_shortest_ending_minimizes_length_and_token_count(seed):
    rng = random.Random(seed)
    token_bytes = generate_token_bytes(rng, 40)
    vocabulary = Vocabulary(token_bytes, [len(token_bytes) - 1])

    @cache
    def count_min_tokens(text):
        starts = [piece for piece in token_bytes if piece and text.startswith(piece)]
        return 1 + min(count_min_tokens(text[len(piece) :]) for piece in starts) if text else 0

    for grammar, oracle in generate_cases(rng, 12):
        matcher, text = Matcher(grammar, vocabulary), b""
        for _ in range(4):
            tokens = matcher.shortest_ending(10_000)
            ending = b"".join(token_bytes[token] for token in tokens)
            assert all(map(matcher.fork().advance, tokens))
            if len(ending) < 40:
                assert oracle.accepts(text + ending)
                assert len(tokens) == count_min_tokens(ending)
                # An automaton takes its fewest characters, which may not be its fewest bytes.
                assert not has_shorter_ending(oracle, text, len(ending.decode(errors="ignore")))
            assert matcher.shortest_ending(len(tokens)) == tokens
            assert not tokens or matcher.shortest_ending(len(tokens) - 1) is None
            token = rng.choice(get_allowed_tokens(matcher, vocabulary))
            matcher.advance(token)
            text += token_bytes[token]


def make_unique_array(items, count):
    return {"type": "array", "items": items, "uniqueItems": True, "minItems": count}


@pytest.mark.parametrize(
    ("schema", "start", "length"),
    [
        ({"type": "object", "required": ["a", "b"]}, '{"a":[[{"x":"y', len('"}]],"b":0}')),
        ({"type": "string", "pattern": "^a*語$", "maxLength": 500}, '"a', 4),
        ({"type": "string", "minLength": 5000}, "", 5002),
        ({"type": "string", "format": "date-time"}, "", 22),
        ({"type": "number", "minimum": 1234.5}, "", len("2e3")),
        (make_unique_array({"type": "string"}, 60), "", len('[""]') + 59 * len(',"a"')),
        (make_unique_array({"type": "number"}, 12), "[0", len(",1") * 9 + len(",10") * 2 + 1),
        (make_unique_array({"enum": ["a", "bb", "ccc"]}, 2), '["a"', len(',"bb"]')),
        (
            make_unique_array(
                {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}, 3
            ),
            "",
            25,
        ),
        ({"type": "object", "minProperties": 3}, "", len('{"":0,"a":0,"b":0}')),
    ],
)
def test_shortest_ending_of_schema_is_valid_and_minimal(schema, start, length):
    matcher = Matcher(schema_to_grammar(schema), get_byte_vocabulary())
    assert matcher.advance_bytes(start.encode())
    ending = bytes(matcher.shortest_ending(10_000))
    jsonschema.validate(json.loads(start + ending.decode()), schema)
    assert len(ending) == length, ending


def test_endings_with_token_terminals_missing_bytes_and_huge_bounds():
    vocabulary = Vocabulary([b"a", b"b", b"ab", b"", b""], [4], added_tokens={"<|go|>": 3})

    def ending(body, limit=9):
        return Matcher(Grammar.from_gbnf(f"root ::= {body}"), vocabulary).shortest_ending(limit)

    assert ending('"a" <|go|> "bab"') == [0, 3, 1, 2]
    assert ending('!<|go|>{2,} <|go|> | "b"{5}') == [0, 0, 3]
    assert ending('"c"') is None
    assert ending('("a"{2000000000}){2000000000}', limit=10**9) is None


@pytest.mark.parametrize("node_count", [1 << 19, 1 << 11])
def test_batched_masks_equal_single_masks(node_count):
    rng = random.Random(0)
    token_bytes = generate_token_bytes(rng, 40)
    vocabulary = Vocabulary(token_bytes, [len(token_bytes) - 1])
    matchers = [Matcher(grammar, vocabulary) for grammar, _ in generate_cases(rng, 30)]
    drafts, expected = [], []
    for matcher in matchers:
        probe = matcher.fork(history=False)
        drafts.append([])
        expected.append(get_allowed_tokens(probe, vocabulary))
        for _ in range(rng.randrange(4)):
            drafts[-1].append(rng.choice(expected[-1]))
            probe.advance(drafts[-1][-1])
            expected.append(get_allowed_tokens(probe, vocabulary))
    drafts[-1].append(len(token_bytes))
    expected.append([])

    vocabulary.arena_manager.collect_garbage()
    vocabulary.configure_arena(initial_node_count=node_count)  # the smaller arena fills during the batch
    rows = np.full((len(expected), 2), -1, np.int32)
    assert not fill_bitmasks(matchers, rows, drafts).errors
    bits = np.unpackbits(rows.view(np.uint8), axis=1, bitorder="little")
    assert [row.nonzero()[0].tolist() for row in bits] == expected
    with pytest.raises(ValueError, match="rows must have at least shape"):
        fill_bitmasks(matchers, rows[:-1], drafts)


def test_work_limit_error_does_not_affect_other_rows():
    vocabulary = Vocabulary([b"a", b"b", b"bb" + b"a" * 50], [])
    simple = Matcher(Grammar.from_gbnf('root ::= "b"'), vocabulary)
    ambiguous = Matcher(Grammar.from_gbnf('root ::= "a" "a" "bb" ("a"{1,9} "a"?){1,9}'), vocabulary)
    vocabulary.configure_arena(max_step_work=5000)
    rows = np.zeros((6, 1), np.int32)
    _, errors = fill_bitmasks([simple, ambiguous, simple], rows, [[], [0, 0, 1], []])
    assert list(errors) == [3, 4]
    assert isinstance(errors[3], WorkLimitError)
    assert rows[[0, 1, 2, 5], 0].tolist() == [2, 1, 1, 2]


def test_fork_without_history_rolls_back_to_fork_point():
    vocabulary = Vocabulary([b"a", b"b"], [])
    matcher = Matcher(Grammar.from_gbnf('root ::= "aba"'), vocabulary)
    assert matcher.advance(0)
    clone = matcher.fork(history=False)
    assert clone.advance(1)
    vocabulary.arena_manager.collect_garbage()
    clone.rollback(1)
    assert get_allowed_tokens(clone, vocabulary) == [1]
    with pytest.raises(ValueError, match="roll back"):
        clone.rollback(1)
