"""ECMA-262 regular expressions, and the algebra of regular languages over code points."""

from dataclasses import replace

from grammar_engine.expressions import Automaton, Expr
from grammar_engine.regex.assertions import ANY_TEXT, has_assertions, make_full_match
from grammar_engine.regex.dfa import build_dfa, intersect_automata
from grammar_engine.regex.lengths import get_max_length, remove_counts
from grammar_engine.regex.parser import parse_regex

__all__ = ["ANY_TEXT", "make_full_match", "parse_regex", "regex_to_expression", "subtract_expression"]


def regex_to_expression(pattern: str) -> Expr:
    """Matches the texts that `pattern` matches entirely. A `GrammarError` gives the error's position."""
    expression = make_full_match(parse_regex(pattern))
    if not has_assertions(expression):
        return expression
    max_length = get_max_length(expression)
    simplified = expression if max_length is None else remove_counts(expression, max_length)
    automaton = build_dfa(simplified)
    return automaton if simplified is expression else replace(automaton, maximum=max_length)


def subtract_expression(base: Expr, excluded: Expr) -> Automaton:
    """The sentences of `base` that are not sentences of `excluded`. Neither may be recursive."""
    return intersect_automata([build_dfa(base)], [build_dfa(excluded)])
