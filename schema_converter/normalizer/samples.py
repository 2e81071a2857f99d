"""Selects a few values of a schema that has too many to list."""

from collections import deque
from dataclasses import replace
from fractions import Fraction
from math import ceil, floor, inf
from string import ascii_letters, digits
from typing import cast

from grammar_engine.expressions import Chars
from schema_converter.normalizer.containers import get_member_schema
from schema_converter.normalizer.scalars import build_string_automaton, filter_numbers
from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import (
    CLOSED,
    ArrayConstraint,
    Constants,
    NumberConstraint,
    ObjectConstraint,
    Schema,
    StringConstraint,
    TypeConstraint,
    to_exact_fraction,
)

_MAX_DEPTH = 4
_MAX_STRING_PREFIXES = 10_000
_PREFERRED_CHARACTERS = ascii_letters + digits


def select_samples(schema: Schema, count: int, solver: Solver, depth: int = 0) -> Schema:
    """A finite subset of `schema`, with up to `count` of the simplest values of each of its constraints."""
    constraints = solver.solve_schema(schema) if depth <= _MAX_DEPTH else ()
    solver.record_steps(len(constraints))
    if depth:
        # One constraint for each item and property, so that their product stays small.
        constraints = sorted(
            constraints, key=lambda constraint: isinstance(constraint, ArrayConstraint | ObjectConstraint)
        )[:1]
    return Schema(
        [
            sample
            for constraint in constraints
            for sample in _sample_constraint(constraint, count, solver, depth)
        ]
    )


def _sample_constraint(
    constraint: TypeConstraint, count: int, solver: Solver, depth: int
) -> list[TypeConstraint]:
    def sample_part(part: Schema, index: int) -> Schema:
        return select_samples(part, count if index == 0 else 1, solver, depth + 1)

    match constraint:
        case Constants():
            return [Constants(constraint.json_type, dict.fromkeys(list(constraint.values)[:count]))]
        case NumberConstraint():
            return _sample_numbers(constraint, count)
        case StringConstraint():
            return [Constants("string", dict.fromkeys(_sample_strings(constraint, count)))]
        case ArrayConstraint():
            solver.record_steps(constraint.minimum)
            items = [sample_part(constraint.get_item(index), index) for index in range(constraint.minimum)]
            return [replace(constraint, prefix=items, maximum=constraint.minimum)]
        case ObjectConstraint():
            names = [
                name
                for name in {**constraint.properties, **constraint.required}
                if name in constraint.required
            ]
            values = [
                sample_part(get_member_schema(constraint, name, solver), i) for i, name in enumerate(names)
            ]
            return [replace(constraint, properties=dict(zip(names, values, strict=True)), extras=CLOSED)]


def _sample_numbers(constraint: NumberConstraint, count: int) -> list[TypeConstraint]:
    """Consecutive multiples, from the one nearest to zero."""
    low, high = constraint.low[0], constraint.high[0]
    step = constraint.multiple_of or Fraction(1, 2 if constraint.not_multiple_of else 1)
    if not constraint.multiple_of and high - low < 2:
        step = (to_exact_fraction(high) - to_exact_fraction(low)) / 10 or to_exact_fraction(low) or step
    first = -inf if low == -inf else ceil(to_exact_fraction(low) / abs(step))
    last = inf if high == inf else floor(to_exact_fraction(high) / abs(step))
    start = int(max(first, min(0, last - count + 1)))
    multiples = (index * abs(step) for index in range(start, start + count))
    values = [int(value) if value.denominator == 1 else float(value) for value in multiples]
    return filter_numbers(Constants("number", values), constraint)


def _sample_strings(constraint: StringConstraint, count: int) -> list[str]:
    """The shortest strings. Only their last character varies within an edge's character set."""
    automaton = build_string_automaton(constraint)
    if automaton is None:
        return []
    samples = [""] if 0 in automaton.accepting and not constraint.minimum else []
    pending = deque([(0, "")])
    visited: set[tuple[int, int]] = set()
    while pending and len(samples) < count and len(visited) < _MAX_STRING_PREFIXES:
        state, prefix = pending.popleft()
        length = len(prefix) + 1
        for label, target in () if len(prefix) == automaton.maximum else automaton.edges[state]:
            charset = cast(Chars, label).charset
            characters = [
                character
                for character in _PREFERRED_CHARACTERS
                if any(low <= ord(character) <= high for low, high in charset)
            ] or [chr(charset[0][0])]
            if target in automaton.accepting and length >= constraint.minimum:
                samples += [prefix + character for character in characters]
            if (key := (target, min(length, constraint.minimum))) not in visited:
                visited.add(key)
                pending.append((target, prefix + characters[0]))
    return samples[:count]
