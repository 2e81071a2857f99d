"""A simple reference recognizer over expressions, and random grammars to compare it on."""

from functools import cache

import pytest

from grammar_engine import Grammar, GrammarError
from grammar_engine.expressions import (
    Automaton,
    Chars,
    Choice,
    Concat,
    Lexeme,
    Literal,
    Repeat,
    Rule,
)

ALPHABET = "abcé語"


class Oracle:
    """An Earley recognizer over bytes, with every repetition unrolled.

    It restricts character classes to `alphabet`, so texts must use only those characters.
    """

    def __init__(self, root, alphabet=ALPHABET):
        self.alphabet = alphabet
        self.productions = {}
        self.start = self._get_symbol(root)
        productive = set()
        while found := {
            symbol
            for symbol, options in self.productions.items()
            if symbol not in productive
            and any(all(isinstance(part, int) or part in productive for part in option) for option in options)
        }:
            productive |= found
        self.has_sentence = self.start in productive
        for options in self.productions.values():
            options[:] = [
                option
                for option in options
                if all(isinstance(part, int) or part in productive for part in option)
            ]
        self._build_chart = cache(self._build_chart)

    def _get_symbol(self, expression):
        if expression not in self.productions:
            self.productions[expression] = []
            self.productions[expression] += self._list_productions(expression)
        return expression

    def _list_productions(self, expression):
        match expression:
            case Literal(text):
                return [tuple(text.encode())]
            case Chars(charset):
                members = [c for c in self.alphabet if any(low <= ord(c) <= high for low, high in charset)]
                return [tuple(member.encode()) for member in members]
            case Concat(items):
                return [tuple(map(self._get_symbol, items))]
            case Choice(options):
                return [(self._get_symbol(option),) for option in options]
            case Rule(_, item) | Lexeme(item):
                return [(self._get_symbol(item),)]
            case Repeat(item, minimum, None):
                return [(self._get_symbol(item),) * minimum, (expression, item)]
            case Repeat(item, minimum, maximum):
                return [(self._get_symbol(item),) * count for count in range(minimum, maximum + 1)]
            case Automaton():
                return [(self._get_path_symbol(expression, 0, 0),)]
        raise TypeError(expression)

    def _get_path_symbol(self, automaton, state, steps):
        if automaton.maximum is None:
            steps = min(steps, automaton.minimum)
        symbol = (automaton, state, steps)
        if symbol not in self.productions:
            options = self.productions[symbol] = []
            if state in automaton.accepting and steps >= automaton.minimum:
                options.append(())
            if automaton.maximum is None or steps < automaton.maximum:
                for label, target in automaton.edges[state]:
                    options.append(
                        (self._get_symbol(label), self._get_path_symbol(automaton, target, steps + 1))
                    )
        return symbol

    def _build_chart(self, text):
        """The items (symbol, rest of its option, origin) after `text`, by the first part of their rest."""
        pending = (
            self._advance_items(self._build_chart(text[:-1]), text[-1])
            if text
            else [(None, (self.start,), 0)]
        )
        chart, matched_here = {}, set()
        while pending:
            symbol, rest, origin = item = pending.pop()
            items = chart.setdefault(rest[0] if rest else None, set())
            if item in items:
                continue
            items.add(item)
            if not rest and symbol is not None:
                if origin == len(text):
                    matched_here.add(symbol)
                pending += self._advance_items(
                    chart if origin == len(text) else self._build_chart(text[:origin]), symbol
                )
            elif rest and not isinstance(rest[0], int):
                if len(items) == 1:
                    pending += [(rest[0], option, len(text)) for option in self.productions[rest[0]]]
                if rest[0] in matched_here:
                    pending.append((symbol, rest[1:], origin))
        return chart

    @staticmethod
    def _advance_items(chart, part):
        return [(symbol, rest[1:], origin) for symbol, rest, origin in chart.get(part, ())]

    def is_prefix(self, text):
        return bool(self._build_chart(text))

    def accepts(self, text):
        return (None, (), 0) in self._build_chart(text).get(None, ())


def generate_text(rng, max_length, alphabet=ALPHABET):
    return "".join(rng.choices(alphabet, [4, 4, *[1] * (len(alphabet) - 2)], k=rng.randint(0, max_length)))


def generate_bounds(rng):
    minimum = rng.choice([0, 0, 0, 1, 1, 2, 8])
    return minimum, rng.choice([None, None, minimum, minimum + 1, minimum + 2, minimum + 9, minimum + 15])


def generate_chars(rng):
    codes = sorted(map(ord, rng.sample(ALPHABET, rng.randint(1, 3))))
    return Chars(tuple((code, code) for code in codes) if rng.random() < 0.8 else ((97, 110),))


def generate_automaton(rng):
    states = range(rng.randint(1, 4))
    edges = [[(generate_chars(rng), rng.choice(states)) for _ in range(rng.randint(0, 3))] for _ in states]
    return Automaton(edges, {rng.choice(states), rng.choice(states)}, *generate_bounds(rng))


def generate_expression(rng, rules, depth):
    roll = rng.random()
    if depth == 0 or roll < 0.2:
        if rules and rng.random() < 0.45:
            return rng.choice(rules)
        return Literal(generate_text(rng, 3)) if rng.random() < 0.6 else generate_chars(rng)
    if roll < 0.7:
        parts = [generate_expression(rng, rules, depth - 1) for _ in range(rng.randint(2, 3))]
        return Concat(parts) if roll < 0.45 else Choice(parts)
    if roll < 0.87:
        return Repeat(generate_expression(rng, rules, depth - 1), *generate_bounds(rng))
    return Lexeme(generate_automaton(rng) if roll < 0.92 else generate_expression(rng, [], depth - 1))


def generate_grammar(rng):
    rules = [Rule(name) for name in ["root", "a_b", "a-b", "名"][: rng.randint(1, 4)]]
    for rule in rules:
        rule.body = generate_expression(rng, rules, 3)
    return rules[0]


def generate_token_bytes(rng, count, alphabet=ALPHABET):
    """Single bytes, and substrings at any byte offset, with duplicates. The last is the end token."""
    tokens = [bytes([byte]) for byte in sorted(set(alphabet.encode()))] + [b"", b"\0"]
    while len(tokens) < count:
        text = generate_text(rng, 9, alphabet).encode()
        start = rng.choice([0, 0, 0, 1])
        tokens.append(text[start : start + rng.choice([2, 4, 12])])
    return [*tokens, b""]


def generate_cases(rng, count):
    for _ in range(count):
        expression = generate_grammar(rng)
        oracle = Oracle(expression)
        if oracle.has_sentence:
            yield Grammar(expression), oracle
        else:
            with pytest.raises(GrammarError, match="no finite sentence"):
                Grammar(expression)
