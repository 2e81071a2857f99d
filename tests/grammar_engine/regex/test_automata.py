"""Random patterns, with Python's `re` as the oracle."""

import itertools
import random
import re

import pytest

from grammar_engine import Grammar
from grammar_engine.expressions import Automaton, Literal
from grammar_engine.regex import regex_to_expression, subtract_expression
from grammar_engine.regex.assertions import make_full_match, make_search
from grammar_engine.regex.dfa import build_dfa, has_common_text, intersect_automata
from grammar_engine.regex.parser import parse_regex
from grammar_engine.regex.recognizer import Recognizer

# Python's `\B` does not match the empty text before 3.14, so the patterns leave it out.
ATOMS = ["a", "b", "-", ".", "[ab]", "[^a]", "^", "$", r"\b", "(?<=a)", "(?<![ab]-)", ""]
TEXTS = ["".join(text) for length in range(5) for text in itertools.product("ab-", repeat=length)]


def generate_pattern(generator, depth=3):
    if not depth or generator.random() < 0.15:
        return generator.choice(ATOMS)
    forms = ["%s%s", "%s%s", "(?:%s|%s)", "(?:%s)*%s", "%s(?:%s)+", "(?:%s){1,2}%s", "(?=%s)%s", "%s(?!%s)"]
    return generator.choice(forms) % (
        generate_pattern(generator, depth - 1),
        generate_pattern(generator, depth - 1),
    )


def run_dfa(dfa, text):
    state = 0
    for code_point in map(ord, text):
        targets = [
            target
            for label, target in dfa.edges[state]
            if any(low <= code_point <= high for low, high in label.charset)
        ]
        if not targets:
            return False
        [state] = targets
    return state in dfa.accepting


def compile_dfa(pattern):
    return build_dfa(make_full_match(parse_regex(pattern)))


def get_table(dfa):
    return [[(label.charset, target) for label, target in moves] for moves in dfa.edges], set(dfa.accepting)


@pytest.mark.parametrize(("prepare", "oracle"), [(make_full_match, re.fullmatch), (make_search, re.search)])
def test_agrees_with_re(prepare, oracle):
    generator = random.Random(0)
    for _ in range(400):
        pattern = generate_pattern(generator)
        expression = prepare(parse_regex(pattern))
        dfa, recognizer = build_dfa(expression), Recognizer(expression)
        for text in TEXTS:
            expected = bool(oracle(pattern, text))
            assert run_dfa(dfa, text) == recognizer.matches(text) == expected, (pattern, text)


def test_intersection_and_complement():
    generator = random.Random(1)
    for _ in range(150):
        patterns = [f"(?:{generate_pattern(generator, 2)})[ab]*" for _ in range(3)]
        first, second, third = map(compile_dfa, patterns)
        combined = intersect_automata([first, second], [third])
        for text in TEXTS:
            expected = [bool(re.fullmatch(pattern, text)) for pattern in patterns] == [True, True, False]
            assert run_dfa(combined, text) == expected, (patterns, text)
        assert has_common_text(first, second) == bool(intersect_automata([first, second]).accepting)


def test_equal_languages_give_the_same_minimal_automaton():
    assert get_table(compile_dfa("(a|b)*abb")) == get_table(compile_dfa("(?=.*abb$)(a*b*)*"))
    assert len(compile_dfa("(a|b)*abb").edges) == 4
    assert len(compile_dfa("a{0,3000}").edges) == 3001
    assert get_table(compile_dfa("a(?!b)b")) == ([[]], set())


def test_difference_respects_counted_edges():
    two_or_three = Automaton([[(Literal("ab"), 0), (Literal("c"), 0)]], [0], minimum=2, maximum=3)
    grammar = Grammar(subtract_expression(two_or_three, regex_to_expression("c+")))
    texts = ["abc", "ababab", "ab", "cc", "abababab"]
    assert [text for text in texts if grammar.accepts(text)] == ["abc", "ababab"]
