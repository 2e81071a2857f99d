"""Expands terminals, and inserts the text of `%ignore` between them."""

from collections.abc import Sequence
from dataclasses import replace

from grammar_engine import charsets, limits
from grammar_engine.charsets import CharSet
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import (
    EMPTY,
    Automaton,
    Chars,
    Choice,
    Concat,
    Expr,
    Literal,
    Repeat,
    Rule,
    make_choice,
    make_optional,
)
from grammar_engine.lark.limits import MAX_LARK_NESTING
from grammar_engine.lark.patterns import LazyRepeat
from grammar_engine.regex import subtract_expression
from grammar_engine.regex.assertions import ANY_CHAR, ANY_TEXT, Lookaround
from grammar_engine.regex.dfa import build_dfa
from grammar_engine.regex.lengths import get_length_range, iterate_sequence


class TerminalExpander:
    """Replaces references to other terminals by their bodies, within one size limit for all terminals."""

    def __init__(self) -> None:
        self._symbol_count = 0
        self._lazy_count = 0

    def expand_terminal(self, body: Expr) -> Expr:
        self._lazy_count = 0
        expression = self._inline_references(body, ())
        return _resolve_lazy_repeats(expression) if self._lazy_count else expression

    def _inline_references(self, expression: Expr, ancestors: tuple[Rule, ...]) -> Expr:
        self._symbol_count += 1
        if self._symbol_count > limits.MAX_GRAMMAR_SIZE:
            raise GrammarError(f"the terminals expand to more than {limits.MAX_GRAMMAR_SIZE:,} symbols")
        match expression:
            case Rule(name, body):
                if expression in ancestors:
                    raise GrammarError(f"the terminal {name!r} is recursive, which only a rule may be")
                if len(ancestors) >= MAX_LARK_NESTING:
                    raise GrammarError(f"terminals are nested more than {MAX_LARK_NESTING} deep")
                return self._inline_references(body, (*ancestors, expression))
            case Concat(children) | Choice(children):
                return type(expression)([self._inline_references(child, ancestors) for child in children])
            case Repeat(item):
                self._lazy_count += isinstance(expression, LazyRepeat)
                return replace(expression, item=self._inline_references(item, ancestors))
        return expression


def _has_lazy_repeat(expression: Expr) -> bool:
    match expression:
        case Concat(children) | Choice(children):
            return any(map(_has_lazy_repeat, children))
        case Repeat(item):
            return isinstance(expression, LazyRepeat) or _has_lazy_repeat(item)
    return False


def _has_fixed_length(expression: Expr) -> bool:
    minimum, maximum = get_length_range(expression)
    return minimum == maximum


def _resolve_lazy_repeats(expression: Expr) -> Expr:
    """If a lazy repetition is the only part of variable length, the terminal ends at its first match."""
    if not _has_lazy_repeat(expression):
        return expression
    match list(iterate_sequence(expression)):
        case [Choice(options)]:
            return Choice([_resolve_lazy_repeats(option) for option in options])
        case items:
            match [item for item in items if not _has_fixed_length(item)]:
                case [LazyRepeat(item)] if _has_fixed_length(item):
                    return subtract_expression(expression, Concat((expression, ANY_CHAR, ANY_TEXT)))
    raise GrammarError(
        'a lazy quantifier must be the only part of its terminal that varies in length, as in /".*?"/'
    )


def _get_first_characters(expression: Expr) -> tuple[CharSet, bool]:
    """Returns the characters that a match may start with, and whether `expression` is nullable."""
    ranges: list[tuple[int, int]] = []
    is_nullable = False
    match expression:
        case Literal(text):
            return charsets.collect_characters(text[:1]), not text
        case Chars(charset):
            return charset, False
        case Repeat(item, minimum):
            charset, is_nullable = _get_first_characters(item)
            return charset, is_nullable or minimum == 0
        case Automaton(edges, accepting):
            return _get_first_characters(Choice([label for label, _ in edges[0]]))[0], 0 in accepting
        case Choice(options):
            for charset, is_option_nullable in map(_get_first_characters, options):
                ranges += charset
                is_nullable |= is_option_nullable
        case Concat(items):
            is_nullable = True
            for charset, is_nullable in map(_get_first_characters, items):
                ranges += charset
                if not is_nullable:
                    break
    return charsets.merge_ranges(ranges), is_nullable


class IgnoredText:
    """Sequences of `%ignore` terminals.

    Each is matched greedily, as in Lark: the character after it must not be one that could extend it.
    Otherwise the end of a line comment could be parsed as code.
    """

    def __init__(self, terminals: Sequence[Expr]) -> None:
        self._terminals = [subtract_expression(terminal, EMPTY) for terminal in terminals]
        self._continuations = [
            _get_first_characters(
                Choice([label for state in terminal.accepting for label, _ in terminal.edges[state]])
            )[0]
            for terminal in self._terminals
        ]
        self._sequences: dict[tuple[int, ...], Expr] = {}
        self.optional_sequence = make_optional(self._get_sequence(tuple(range(len(terminals)))))

    def prepend_to(self, terminal: Expr) -> Expr:
        """Matches `terminal` after any ignored text. An empty match leaves that text to the next terminal."""
        first_characters, is_nullable = _get_first_characters(terminal)
        indices_by_conflict: dict[CharSet, list[int]] = {}
        for index, continuations in enumerate(self._continuations):
            conflict = charsets.intersect(first_characters, continuations)
            indices_by_conflict.setdefault(conflict, []).append(index)
        options = [terminal]
        for conflict, indices in indices_by_conflict.items():
            if conflict == first_characters:
                continue
            sequence = self._get_sequence(tuple(indices))
            if conflict or is_nullable:
                excluded = Choice((EMPTY, Concat((Chars(conflict), ANY_TEXT))))
                options.append(Concat((sequence, subtract_expression(terminal, excluded))))
            else:
                options[0] = Concat((make_optional(sequence), terminal))
        return make_choice(options)

    def _get_sequence(self, last_indices: tuple[int, ...]) -> Expr:
        """Matches one or more ignored terminals, of which the last has an index in `last_indices`."""
        if last_indices not in self._sequences:
            greedy = [
                Concat((terminal, Lookaround(Chars(continuations), negated=True)))
                for terminal, continuations in zip(self._terminals, self._continuations, strict=True)
            ]
            last = Choice([self._terminals[index] for index in last_indices])
            self._sequences[last_indices] = build_dfa(Concat((Repeat(Choice(greedy)), last)))
        return self._sequences[last_indices]
