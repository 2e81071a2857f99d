"""Proves that a schema has enough values for a minimum of distinct items or keys."""

from collections import Counter
from fractions import Fraction
from math import ceil, floor
from typing import cast

from grammar_engine.expressions import Chars
from schema_converter.languages import has_lone_surrogate
from schema_converter.normalizer.containers import get_member_schema
from schema_converter.normalizer.scalars import build_string_automaton, is_valid_number
from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import (
    ArrayConstraint,
    Constants,
    NumberConstraint,
    ObjectConstraint,
    Schema,
    StringConstraint,
    TypeConstraint,
)

_MAX_DEPTH = 8
# Numbers are counted on a grid that is well within the digits that may be generated.
_NUMBER_STEP = Fraction(1, 10**5)
_MAX_MAGNITUDE = 10**8


def count_values(schema: Schema, limit: int, solver: Solver, depth: int = 0) -> int:
    """Returns a lower bound on the number of values that can be generated, saturated at `limit`."""
    if depth > _MAX_DEPTH:
        return 0
    max_count_by_type: dict[str, int] = {}
    for constraint in solver.solve_schema(schema):
        solver.record_steps(1)
        # Constraints of one type may share values.
        count = max(
            _count_constraint(constraint, limit, solver, depth + 1),
            max_count_by_type.get(constraint.json_type, 0),
        )
        max_count_by_type[constraint.json_type] = count
        if sum(max_count_by_type.values()) >= limit:
            return limit
    return sum(max_count_by_type.values())


def _count_constraint(constraint: TypeConstraint, limit: int, solver: Solver, depth: int) -> int:
    def count_combinations(parts: list[Schema], optional_parts: list[Schema]) -> int:
        count = 1
        for part in parts:
            count = min(limit, count * count_values(part, limit, solver, depth))
        for part in optional_parts:
            if 0 < count < limit:
                count *= 1 + count_values(part, limit, solver, depth)
        return count

    match constraint:
        case Constants():
            return sum(
                constraint.json_type != "string" or not has_lone_surrogate(value)
                for value in constraint.values
            )
        case StringConstraint():
            return _count_strings(constraint, limit, solver)
        case NumberConstraint():
            return _count_numbers(constraint, limit, solver)
        case ArrayConstraint() if not (
            constraint.contains or (constraint.uniqueness and constraint.minimum > 1)
        ):
            solver.record_steps(constraint.minimum)
            optional_item = (
                []
                if constraint.maximum == constraint.minimum or constraint.uniqueness
                else [constraint.get_item(constraint.minimum)]
            )
            return count_combinations(
                [constraint.get_item(index) for index in range(constraint.minimum)], optional_item
            )
        case ObjectConstraint() if not constraint.excluded and constraint.minimum <= len(constraint.required):
            required = [get_member_schema(constraint, name, solver) for name in constraint.required]
            optional = [
                value for name, value in constraint.properties.items() if name not in constraint.required
            ]
            if constraint.maximum is not None:
                return count_combinations(required, []) if len(required) <= constraint.maximum else 0
            return (
                limit
                if not (constraint.properties or constraint.required or constraint.extras)
                else count_combinations(required, optional)
            )
    return 0


def _count_strings(constraint: StringConstraint, limit: int, solver: Solver) -> int:
    automaton = build_string_automaton(constraint)
    if automaton is None:
        return 0
    maximum = automaton.maximum
    paths = Counter({0: 1})
    count = length = 0
    while paths and count < limit and (maximum is None or length <= maximum):
        solver.record_steps(len(paths) // 8 + length % 2)
        if length >= constraint.minimum:
            count += sum(path_count for state, path_count in paths.items() if state in automaton.accepting)
        longer: Counter[int] = Counter()
        for state, path_count in paths.items():
            for label, target in automaton.edges[state]:
                characters = sum(high - low + 1 for low, high in cast(Chars, label).charset)
                longer[target] = min(limit, longer[target] + path_count * characters)
        paths, length = longer, length + 1
    return count


def _count_numbers(constraint: NumberConstraint, limit: int, solver: Solver) -> int:
    step = constraint.multiple_of or _NUMBER_STEP
    if step % _NUMBER_STEP:
        step = Fraction(step.numerator)
    first = ceil(Fraction(max(constraint.low[0], -_MAX_MAGNITUDE)) / step)
    last = floor(Fraction(min(constraint.high[0], _MAX_MAGNITUDE)) / step)
    if not constraint.not_multiple_of:
        ends = {first, last} if first <= last else ()
        return max(0, last - first + 1) - sum(
            not is_valid_number(float(end * step), constraint) for end in ends
        )
    candidates = range(first, min(last, first + 100 * limit) + 1)
    solver.record_steps(10 * limit)
    return sum(is_valid_number(float(candidate * step), constraint) for candidate in candidates)
