import json
import random
import re
from itertools import islice

import pytest

import grammars
from grammar_engine import Grammar, GrammarError
from schema_converter import SchemaError, schema_to_grammar
from tests.support.random_schemas import generate_schema
from tests.support.schema_oracle import is_valid_document


def generate_sentences(grammar, count, seed=0, readable=True):
    return list(islice(grammar.sentences(seed, readable), count))


@pytest.mark.parametrize("name", grammars.names())
def test_sentences_are_in_the_grammar_varied_and_seeded(name):
    grammar = grammars.load(name)
    sentences = generate_sentences(grammar, 20)
    assert all(map(grammar.accepts, sentences))
    assert len(set(sentences)) >= 12
    assert sentences[:5] == generate_sentences(grammar, 5) != generate_sentences(grammar, 5, seed=1)


@pytest.mark.parametrize("readable", [True, False])
def test_sentences_of_random_schemas_are_valid(readable):
    checked = 0
    for seed in range(60):
        schema = generate_schema(random.Random(seed))
        try:
            grammar = schema_to_grammar(schema)
        except SchemaError:
            continue
        for sentence in generate_sentences(grammar, 4, seed, readable):
            assert grammar.accepts(sentence) and is_valid_document(schema, sentence), (schema, sentence)
            checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 120}, 120),
        ({"type": "string", "maxLength": 1}, 150),
        ({"type": "string", "pattern": "^[ab]{0,3}$"}, 15),
        ({"type": "array", "items": {"type": "boolean"}, "maxItems": 3}, 3),
        ({}, 40),
    ],
)
def test_unique_items_hold_when_few_values_remain(items, count):
    grammar = schema_to_grammar({"type": "array", "items": items, "minItems": count, "uniqueItems": True})
    for sentence in generate_sentences(grammar, 2):
        assert grammar.accepts(sentence)
        assert len(set(map(json.dumps, json.loads(sentence)))) >= count


@pytest.mark.parametrize(
    "gbnf",
    [
        'root ::= root root root root | "a"',
        'root ::= root root root root | ""',
        'root ::= root | root "a" | "b"',
        'root ::= "a" | "b"{2000000000} | never\nnever ::= never',
        'root ::= ("a"?){2000000000}',
        "root ::= " + "([a-z] | " * 60 + '"b"' + ")*" * 60,
        "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60 ::= "a"?',
        "root ::= r0\n" + "".join(f'r{n} ::= "(" r{n + 1} ")"\n' for n in range(2000)) + 'r2000 ::= "a"',
    ],
    ids=lambda gbnf: gbnf[9:40],
)
def test_recursive_derivations_terminate(gbnf):
    assert all(len(sentence) < 20_000 for sentence in generate_sentences(Grammar.from_gbnf(gbnf), 2))


def test_grammar_without_short_sentence_is_rejected():
    with pytest.raises(GrammarError, match="longer than 1,000,000 characters"):
        Grammar.from_gbnf('root ::= "a"{2000000000}').sentences()


def test_readable_strings_are_words_and_every_property_occurs():
    properties = {name: {"type": "string"} for name in "abcdefgh"}
    grammar = schema_to_grammar({"type": "object", "properties": properties, "additionalProperties": False})
    documents = list(map(json.loads, generate_sentences(grammar, 60)))
    assert {key for document in documents for key in document} == set(properties)
    strings = [text for document in documents for text in document.values()]
    assert sum(bool(re.fullmatch(r"[A-Za-z0-9 ]{3,}", text)) for text in strings) > 0.75 * len(strings)
