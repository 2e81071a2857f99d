"""Full masks against the oracle, on random grammars and vocabularies."""

import pickle
import random

import pytest

from grammar_engine import Grammar, Vocabulary
from grammar_engine.gbnf.parser import GbnfParser
from tests.support.earley_oracle import (
    ALPHABET,
    Oracle,
    generate_cases,
    generate_text,
    generate_token_bytes,
)
from tests.support.masks import SEEDS, compare_masks_on_walk


def generate_vocabulary(rng, alphabet=ALPHABET):
    # The larger size gives trie nodes that are large enough for their own lexeme masks.
    token_bytes = generate_token_bytes(rng, rng.choice([40, 40, 700]), alphabet)
    return Vocabulary(token_bytes, [len(token_bytes) - 1])


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_equal_oracle_masks(seed):
    rng = random.Random(seed)
    vocabulary = generate_vocabulary(rng)
    for grammar, oracle in generate_cases(rng, 12):
        compare_masks_on_walk(rng, pickle.loads(pickle.dumps(grammar)), oracle, vocabulary, steps=6)


@pytest.mark.parametrize("seed", SEEDS)
def test_printed_gbnf_has_the_same_masks(seed):
    rng = random.Random(f"printed {seed}")
    token_bytes = generate_token_bytes(rng, 40)
    vocabulary = Vocabulary(token_bytes, [len(token_bytes) - 1])
    for grammar, oracle in generate_cases(rng, 12):
        printed = Grammar.from_gbnf(grammar.to_gbnf())
        compare_masks_on_walk(rng, printed, oracle, vocabulary, steps=5)
        for text in (generate_text(rng, 4) for _ in range(10)):
            assert grammar.accepts(text) == printed.accepts(text) == oracle.accepts(text.encode())


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_of_wide_lexemes_equal_oracle_masks(seed):
    """These use the fast paths for slices and for tokens too short to reach a bound."""
    rng = random.Random(seed)
    alphabet = 'a "z\néZ,'
    vocabulary = generate_vocabulary(rng, alphabet)
    for _ in range(6):
        character = rng.choice(
            ['[^"]', ".", "[^\\n]", '([^"] | "\\"a")', "[^z]", "[^,]", "[a-zA-Z]", "[a-z]"]
        )
        bounds = rng.choice(["*", "*", "{0,7}", "{9,11}", "{8,}", "{1,14}"])
        ending = rng.choice(['"\\""', '"az" .*', '"\\n"?'])
        text = f'root ::= " "? line ("\\"z" root)?\nline ::= {character}{bounds} {ending}'
        oracle = Oracle(GbnfParser(text).parse(), alphabet + "\0")
        compare_masks_on_walk(rng, Grammar.from_gbnf(text), oracle, vocabulary, steps=4)
