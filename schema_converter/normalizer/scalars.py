"""Intersection and complement of scalar constraints. An empty intersection is None."""

from dataclasses import replace
from math import inf
from typing import Any

from grammar_engine.expressions import Automaton, Expr
from grammar_engine.limits import MAX_AUTOMATON_TABLE
from grammar_engine.regex.recognizer import Recognizer
from schema_converter.languages import (
    Language,
    build_finite_language,
    build_valid_automaton,
    may_have_string,
    may_overlap,
)
from schema_converter.type_constraints import (
    ANY_BY_TYPE,
    Constants,
    NumberConstraint,
    StringConstraint,
    TypeConstraint,
    intersect_maximums,
    to_exact_fraction,
)


def filter_numbers(constants: Constants, constraint: NumberConstraint) -> list[TypeConstraint]:
    satisfying = {
        int(value) if constraint.integer and isinstance(value, float) else value: None
        for value in constants.values
        if is_valid_number(value, constraint)
    }
    return [Constants("number", satisfying)] if satisfying else []


def is_valid_number(number: int | float, constraint: NumberConstraint) -> bool:
    return (
        constraint.low <= (number, 0) <= constraint.high
        and (constraint.multiple_of is None or to_exact_fraction(number) % constraint.multiple_of == 0)
        and all(to_exact_fraction(number) % divisor for divisor in constraint.not_multiple_of)
    )


def intersect_strings(first: StringConstraint, second: StringConstraint) -> StringConstraint | None:
    minimum, maximum = max(first.minimum, second.minimum), intersect_maximums(first.maximum, second.maximum)
    required = tuple(dict.fromkeys(first.required + second.required))
    forbidden = tuple(dict.fromkeys(first.forbidden + second.forbidden))
    if (maximum is not None and minimum > maximum) or not set(required).isdisjoint(forbidden):
        return None
    if (first.required or first.forbidden) and (second.required or second.forbidden):
        forbidden = tuple(
            language for language in forbidden if all(may_overlap(other, language) for other in required)
        )
        if not may_have_string(required, forbidden):
            return None
    has_implied_minimum = (first if first.minimum > second.minimum else second).has_implied_minimum
    return StringConstraint(minimum, maximum, required, forbidden, has_implied_minimum)


def build_string_automaton(constraint: StringConstraint) -> Automaton | None:
    """The decoded strings of `constraint` that may be generated, or None if there are none."""
    automaton = build_valid_automaton(constraint.required, constraint.forbidden, constraint.max_length)
    if not automaton.accepting or (automaton.maximum is not None and constraint.minimum > automaton.maximum):
        return None
    # The matcher's table has a row for each character of the minimum length.
    if constraint.has_implied_minimum and constraint.minimum * len(automaton.edges) > MAX_AUTOMATON_TABLE:
        return None
    return replace(automaton, minimum=constraint.minimum)


def intersect_constants(first: Constants, second: Constants) -> Constants | None:
    smaller, larger = sorted((first.values, second.values), key=len)
    shared = {value: None for value in smaller if value in larger}
    return Constants(first.json_type, shared) if shared else None


def subtract_constants(constants: Constants, excluded: Constants) -> list[TypeConstraint]:
    others = {value: None for value in constants.values if value not in excluded.values}
    return [Constants(constants.json_type, others)] if others else []


class StringValidator:
    """Tests constant strings against constraints, without building whole automata."""

    def __init__(self) -> None:
        self._recognizers: dict[Expr, Recognizer] = {}

    def filter_strings(self, constants: Constants, constraint: StringConstraint) -> list[TypeConstraint]:
        results = {text: self.check_string(text, constraint) for text in constants.values}
        valid = {text: None for text, result in results.items() if result}
        constraints: list[TypeConstraint] = [Constants("string", valid)] if valid else []
        # These are never generated, but dropping them would make overlapping branches appear disjoint.
        if disputed := [text for text, result in results.items() if result is None]:
            constraints.append(
                replace(constraint, required=(*constraint.required, build_finite_language(disputed)))
            )
        return constraints

    def check_string(self, text: str, constraint: StringConstraint) -> bool | None:
        """None if validators may differ."""
        if len(text) < constraint.minimum or (
            constraint.maximum is not None and len(text) > constraint.maximum
        ):
            return False
        required = [self._check_language(text, language) for language in constraint.required]
        forbidden = [self._check_language(text, language) for language in constraint.forbidden]
        if False in required or True in forbidden:
            return False
        return None if None in required + forbidden else True

    def _check_language(self, text: str, language: Language) -> bool | None:
        if self._matches(language.under_approximation, text) and len(text) <= (language.max_length or inf):
            return True
        disputed = language.over_approximation is not language.under_approximation and self._matches(
            language.over_approximation, text
        )
        return None if disputed else False

    def _matches(self, expression: Expr, text: str) -> bool:
        if expression not in self._recognizers:
            self._recognizers[expression] = Recognizer(expression)
        return self._recognizers[expression].matches(text)


def complement_number(constraint: NumberConstraint) -> list[TypeConstraint]:
    others: list[TypeConstraint] = [
        NumberConstraint(multiple_of=divisor) for divisor in constraint.not_multiple_of
    ]
    if constraint.low[0] != -inf:
        others.append(NumberConstraint(high=(constraint.low[0], constraint.low[1] - 1)))
    if constraint.high[0] != inf:
        others.append(NumberConstraint(low=(constraint.high[0], constraint.high[1] + 1)))
    if constraint.multiple_of:
        others.append(NumberConstraint(not_multiple_of=(constraint.multiple_of,)))
    return others


def complement_string(constraint: StringConstraint) -> list[TypeConstraint]:
    others: list[TypeConstraint] = [
        StringConstraint(forbidden=(language,)) for language in constraint.required
    ]
    others += [StringConstraint(required=(language,)) for language in constraint.forbidden]
    if constraint.minimum:
        others.append(StringConstraint(maximum=constraint.minimum - 1))
    if constraint.maximum is not None:
        others.append(StringConstraint(minimum=constraint.maximum + 1, has_implied_minimum=True))
    return others


def complement_constants(constants: Constants) -> list[TypeConstraint]:
    universe = ANY_BY_TYPE[constants.json_type]
    if isinstance(universe, Constants):
        return subtract_constants(universe, constants)
    if isinstance(universe, StringConstraint):
        return [StringConstraint(forbidden=(build_finite_language(constants.values),))]
    values: list[Any] = sorted(constants.values)
    lows = [(-inf, 0), *((value, 1) for value in values)]
    highs = [*((value, -1) for value in values), (inf, 0)]
    return [NumberConstraint(low, high) for low, high in zip(lows, highs, strict=True)]
