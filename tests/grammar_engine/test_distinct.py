"""Series of distinct JSON values, against a list of all their sentences."""

import itertools
import json
import random

import pytest

from grammar_engine import Grammar, Matcher, Vocabulary
from grammar_engine.charsets import collect_characters, complement
from grammar_engine.expressions import Chars, Choice, Concat, Distinct, Lexeme, Literal, Repeat, make_optional
from tests.support.masks import SEEDS, ListedSentences, compare_masks_on_walk, get_allowed_tokens

ENCODINGS = [
    *('"a"', '"\\u0061"', '"ab"', '""', '"é"', '"\\u00E9"', '"\\u00e9"', '"😀"', '"\\ud83d\\uDE00"'),
    *('"/"', '"\\/"', '"\\n"', '"\\u000a"', '"\\""', '"\\\\"', '" "', '"1"', '"1.0"', '"[,"', '"[ ,"'),
    *(
        "0",
        "-0",
        "0.0",
        "-0.00",
        "1",
        "1.0",
        "10",
        "10.0",
        "1.5",
        "1.50",
        "-1",
        "0.5",
        "-0.50",
        "0.05",
        "null",
    ),
    *("[1]", "[ 1.0 ]", "[]", "[ ]", "[1,1]", '{"a":1}', '{ "\\u0061" : 1 }', '{"a":10}', "[[]]"),
]


def make_literals(texts):
    return Choice([Literal(text) for text in texts])


def generate_series(rng):
    start = rng.randrange(len(ENCODINGS))
    items = list(dict.fromkeys([*ENCODINGS[start : start + 4], rng.choice(ENCODINGS)]))
    excluded_value = json.loads(rng.choice(items if rng.random() < 0.5 else ENCODINGS))
    excluded = [text for text in ENCODINGS if json.loads(text) == excluded_value]
    afters = rng.choice([[""], ["", " "], [":1"]])
    commas = rng.choice([[","], [",", ", "]])
    minimum, maximum = rng.choice(
        [(1, 1), (1, 2), (2, 3), (1, None), (2, None)][: 5 - len(commas) * len(afters) // 2]
    )
    sentences = []
    for count in range(minimum, (maximum or len(items)) + 1):
        for chosen in itertools.permutations(set(items) - set(excluded), count):
            values = list(map(json.loads, chosen))
            if all(first != second for first, second in itertools.combinations(values, 2)):
                separators = [[after + comma for after in afters for comma in commas]] * (count - 1)
                for endings in itertools.product(*separators, afters):
                    sentences.append("[" + "".join(map(str.__add__, chosen, endings)) + "]")
    separator = Concat((Literal(","), Lexeme(make_literals([comma[1:] for comma in commas]))))
    series = Distinct(
        make_literals(items),
        Lexeme(make_literals(afters)),
        separator,
        make_literals(excluded),
        minimum,
        maximum,
    )
    return Concat((Literal("["), series, Literal("]"))), sorted(sentences)


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_allow_exactly_the_distinct_series(seed):
    rng = random.Random(seed)
    for _ in range(10):
        expression, sentences = generate_series(rng)
        if not sentences:
            continue
        # Another branch may allow a duplicate that the series rejects.
        other = "[" + ",".join([rng.choice(sentences)[1:-1]] * 2) + "]"
        texts = [text.encode() for text in [other, *rng.choices(sentences, k=20)]]
        if rng.random() < 0.5:
            second, more_sentences = generate_series(rng)
            if more_sentences:  # with a sibling literal that the series may exclude
                listed = "[" + rng.choice(ENCODINGS) + "]"
                second = Choice((second, Concat((Literal("["), Literal(listed[1:-1]), Literal("]")))))
                more_sentences.append(listed)
                expression, sentences = Choice((expression, second)), sentences + more_sentences
                texts += [text.encode() for text in rng.choices(more_sentences, k=10)]
        if rng.random() < 0.3:
            expression, sentences = Choice((expression, Literal(other))), [*sentences, other]
        pieces = [
            text[start : start + size]
            for text in texts
            for start in range(len(text))
            for size in (1, 2, 3, 4, 6, 9)
        ]
        token_bytes = [*sorted(set(pieces)), *rng.sample(pieces, 20), b""]
        vocabulary = Vocabulary(token_bytes, [len(token_bytes) - 1])
        compare_masks_on_walk(rng, Grammar(expression), ListedSentences(sentences), vocabulary, steps=25)


def make_object_grammar(excluded=()):
    string = Lexeme(
        Concat((Literal('"'), Repeat(Chars(complement(collect_characters('"\\')))), Literal('"')))
    )
    series = Distinct(string, Literal(":0"), Literal(","), make_literals(excluded))
    return Grammar(Concat((Literal("{"), make_optional(series), Literal("}"))))


def test_token_containing_duplicate_key_is_masked():
    vocabulary = Vocabulary([b'{"', b'a":0,"a":0', b'a":0,"b":0', b'a":0,"a', b'id"', b"id", b""], [6])
    matcher = Matcher(make_object_grammar(['"id"']), vocabulary)
    assert matcher.advance(0)
    assert get_allowed_tokens(matcher, vocabulary) == [0, 2, 3, 5]


def test_parallel_series_exclude_sibling_literal():
    space, key = Lexeme(make_optional(Literal(" "))), Literal('"a"')
    series = Distinct(make_literals(['"a"', '"b"', '"c"']), separator=Literal(","), excluded=key)
    members = [Choice((Concat((key, Literal(tag))), Concat((series, Literal(tag))))) for tag in "12"]
    grammar = Grammar(Choice([Concat((Literal("{"), space, member)) for member in members]))
    assert all(map(grammar.accepts, ['{"a"1', '{"a"2', '{ "a"1', '{"b","c"1', '{ "c","b"2']))
    assert not any(map(grammar.accepts, ['{"b","a"1', '{"b","b"2']))


def test_duplicate_is_rejected_among_thousands_of_keys():
    members = [f'"key {number}":0' for number in range(5000)]
    assert make_object_grammar().accepts("{" + ",".join(members) + "}")
    assert not make_object_grammar().accepts("{" + ",".join([*members, members[1234]]) + "}")


def test_printed_gbnf_keeps_exclusions_and_notes_missing_distinctness():
    text = make_object_grammar(['"id"']).to_gbnf()
    assert text.startswith("# GBNF cannot say")
    printed = Grammar.from_gbnf(text)
    assert printed.accepts('{"i":0,"idx":0}')
    assert not printed.accepts('{"i":0,"id":0}')
