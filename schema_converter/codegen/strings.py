"""Generates the strings of a constraint, as values and as keys."""

from collections.abc import Collection
from dataclasses import replace
from math import inf

from grammar_engine import charsets
from grammar_engine.expressions import (
    NOTHING,
    Concat,
    Expr,
    Lexeme,
    Repeat,
    Rule,
)
from grammar_engine.regex.assertions import has_assertions
from grammar_engine.regex.lengths import get_length_range, iterate_sequence
from schema_converter.caches import shared_cache
from schema_converter.codegen.escapes import ANY_JSON_CHARACTER, QUOTE, encode_charset, encode_expression
from schema_converter.languages import build_finite_language
from schema_converter.normalizer.scalars import build_string_automaton
from schema_converter.type_constraints import StringConstraint


@shared_cache
def generate_string(constraint: StringConstraint, is_key: bool = False) -> Expr:
    if constraint.required or constraint.forbidden:
        content = _generate_constrained(constraint)
    else:
        character = encode_charset(charsets.ANY) if is_key else ANY_JSON_CHARACTER
        content = Repeat(character, constraint.minimum, constraint.maximum)
    if content is NOTHING:
        return NOTHING
    name = "key" if is_key else constraint.required[-1].name if constraint.required else "string"
    return Rule(name, Lexeme(Concat((QUOTE, content, QUOTE))))


def exclude_texts(constraint: StringConstraint, texts: Collection[str]) -> StringConstraint:
    return (
        replace(constraint, forbidden=(*constraint.forbidden, build_finite_language(texts)))
        if texts
        else constraint
    )


def _generate_constrained(constraint: StringConstraint) -> Expr:
    minimum, maximum = constraint.minimum, constraint.max_length
    if maximum is not None and minimum > maximum:
        return NOTHING
    if (
        len(constraint.required) == 1
        and not constraint.forbidden
        and not has_assertions(constraint.required[0].under_approximation)
    ):
        bounded = _apply_length_bounds(
            constraint.required[0].under_approximation, minimum, inf if maximum is None else maximum
        )
        if bounded is not None:
            return encode_expression(bounded)
    automaton = build_string_automaton(constraint)
    return NOTHING if automaton is None else encode_expression(automaton)


def _apply_length_bounds(pattern: Expr, minimum: int, maximum: float) -> Expr | None:
    """Applies length bounds without an automaton, if they are implied or only one repetition varies."""
    min_length, max_length = get_length_range(pattern)
    if minimum <= min_length and max_length <= maximum:
        return pattern
    items = list(iterate_sequence(pattern))
    varying = [index for index, (low, high) in enumerate(map(get_length_range, items)) if low != high]
    run = items[varying[0]] if len(varying) == 1 else None
    if not isinstance(run, Repeat) or get_length_range(run.item) != (1, 1):
        return None
    fixed = min_length - run.minimum
    min_count, max_count = max(min_length, minimum) - fixed, min(max_length, maximum) - fixed
    if min_count > max_count:
        return NOTHING
    items[varying[0]] = Repeat(run.item, min_count, None if max_count == inf else int(max_count))
    return Concat(items)
