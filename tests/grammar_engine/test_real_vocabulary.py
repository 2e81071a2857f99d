"""On a real vocabulary, where all fast paths apply, a mask equals the result of testing every token."""

import json

import pytest
from tokenizers import Tokenizer

import grammars
from grammar_engine import Grammar, Matcher, Vocabulary
from schema_converter import schema_to_grammar
from tests.support.masks import get_allowed_tokens

RECORD = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "[0-9a-f]{4}-x"},
        "name": {"type": "string", "minLength": 9, "maxLength": 14},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
        "site": {"type": "string", "format": "uri", "maxLength": 24},
    },
}
DOCUMENT = {
    "id": "a 12ab-x",
    "name": "Zoë d'Arc 語",
    "tags": ["", "a.", "a"],
    "site": "http://a.example/b",
    "i": {},
}
CASES = {
    "schema": (lambda: schema_to_grammar(RECORD), json.dumps(DOCUMENT, ensure_ascii=False)),
    "markup": (
        lambda: Grammar.from_gbnf('root ::= ([^<&]+ | "<" [a-z]{1,12} ">" | "&amp;")*'),
        "Hi <bold>é &amp;",
    ),
    "sql": (lambda: grammars.load("sql-select"), "SELECT sel, a_1 FROM t WHERE b = 'x y'"),
}


@pytest.fixture(scope="module")
def tokenizer_and_vocabulary():
    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return tokenizer, Vocabulary.from_tokenizer(tokenizer)


def can_advance(matcher, token):
    if matcher.advance(token):
        matcher.rollback(1)
        return True
    return False


@pytest.mark.parametrize("name", CASES)
def test_mask_equals_tokens_accepted_by_advance(name, tokenizer_and_vocabulary):
    tokenizer, vocabulary = tokenizer_and_vocabulary
    compile_grammar, text = CASES[name]
    matcher = Matcher(compile_grammar(), vocabulary)
    for next_token in tokenizer.encode(text).ids:
        assert get_allowed_tokens(matcher, vocabulary) == [
            t for t in range(vocabulary.size) if can_advance(matcher, t)
        ]
        assert matcher.advance(next_token)
    assert matcher.is_complete
