import pickle
import random
from itertools import islice

import pytest

import grammars
from grammar_engine import GbnfError, Grammar, GrammarError, Matcher, charsets, get_byte_vocabulary
from schema_converter import schema_to_grammar


@pytest.mark.parametrize(
    ("gbnf", "text", "message"),
    [
        ('"yes" | "no"', "maybe", "line 1, column 1: expected 'no' or 'yes', but found 'm'"),
        ('"yes" | "no"', "y", "line 1, column 2: expected 'es', but found the end of the text"),
        ('"yes"', "yes\n", "line 1, column 4: expected the end of the text, but found a line break"),
        ('"a\\nb"', "a\r\nb", "line 1, column 2: expected '\\nb', but found a carriage return"),
        ('"a"', "\ufeffa", "line 1, column 1: expected 'a', but found a byte-order mark"),
        ('"é\\n😀" [α-ω0-9]', "é\n😀è", "line 2, column 2: expected '0' to '9' or 'α' to 'ω', but found 'è'"),
        ('"é"', "è", "line 1, column 1: expected 'é', but found 'è'"),
        ('[^"é]', "é", "line 1, column 1: expected any character but '\"' or 'é', but found 'é'"),
        (". .", "a\ud800", "line 1, column 2: expected any character, but found U+D800"),
        ("[0-9]+", "1\x1b", "line 1, column 2: expected the end of the text or '0' to '9', but found U+001B"),
    ],
)
def test_message_reports_location_and_expected_text(gbnf, text, message):
    assert str(Grammar.from_gbnf(f"root ::= {gbnf}").mismatch(text)) == message


def test_long_character_list_is_truncated():
    mismatch = Grammar.from_regex(r"\p{Lu}").mismatch("a")
    assert mismatch.reason.startswith("expected 'A' to 'Z', 'À' to 'Ö',") and len(mismatch.reason) < 200


@pytest.mark.parametrize("name", grammars.names())
def test_mismatch_of_mutated_sentence_agrees_with_matcher(name):
    grammar, rng = grammars.load(name), random.Random(0)

    def is_valid_prefix(text):
        return Matcher(grammar, get_byte_vocabulary()).advance_bytes(text.encode())

    for sentence in islice(grammar.sentences(0), 12):
        assert grammar.mismatch(sentence) is None
        index = rng.randint(0, len(sentence))
        text = (
            sentence[:index] + rng.choice(["", "\0", ")", "é", "\n"]) + sentence[index + rng.randint(0, 9) :]
        )
        if mismatch := grammar.mismatch(text):
            before = text[: mismatch.offset]
            assert is_valid_prefix(before) and not (
                mismatch.found and is_valid_prefix(before + mismatch.found)
            )
            assert mismatch.could_end == grammar.accepts(before)
            edges = [code + step for bounds in mismatch.expected for code in bounds for step in (-1, 0, 1)]
            for code in edges + rng.sample(range(0x11000), 20):
                if single := charsets.merge_ranges([(code, code)]):
                    is_expected = bool(charsets.intersect(single, mismatch.expected))
                    assert is_valid_prefix(before + chr(code)) == is_expected, (text, code)
        assert grammar.accepts(text) == (mismatch is None)


def test_used_value_is_not_expected_in_any_encoding():
    items = {"type": "string", "pattern": "^[à-ä]$"}
    grammar = schema_to_grammar({"type": "array", "items": items, "uniqueItems": True})
    mismatch = grammar.mismatch('["á","\\u00e3","á"]')
    assert (mismatch.offset, mismatch.expected) == (15, charsets.collect_characters("\\àâä"))


def test_token_terminals_require_vocabulary():
    grammar = Grammar.from_gbnf("root ::= <think>")
    for use in (lambda: grammar.mismatch(""), grammar.sentences):
        with pytest.raises(GrammarError, match="names tokens"):
            use()


def test_gbnf_error_has_line_and_column_attributes():
    with pytest.raises(GbnfError) as caught:
        Grammar.from_gbnf('root ::= a\r\na ::= "é" b')
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.line, error.column, error.reason) == (2, 11, "the rule 'b' is not defined, at 'b'")
