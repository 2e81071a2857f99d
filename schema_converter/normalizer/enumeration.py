"""Enumerates the values of a schema that has few."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import product
from math import ceil, floor, prod

from schema_converter.normalizer.containers import get_member_schema
from schema_converter.normalizer.scalars import filter_numbers
from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import (
    CLOSED,
    ArrayConstraint,
    Constants,
    NumberConstraint,
    ObjectConstraint,
    Schema,
    TypeConstraint,
)

# A schema for each value, by a key that is equal where JSON values are.
Values = dict[Hashable, Schema]

_MAX_DEPTH = 16


def enumerate_values(schema: Schema, limit: int, solver: Solver, depth: int = 0) -> Values | None:
    """Returns None if there may be more than `limit`. A returned schema may still be empty."""
    if depth > _MAX_DEPTH:
        return None
    constraints_by_value: dict[Hashable, list[TypeConstraint]] = {}
    for constraint in solver.solve_schema(schema):
        found = _enumerate_constraint(constraint, limit, solver, depth + 1)
        if found is None:
            return None
        solver.record_steps(len(found))
        for identity, singleton in found:
            constraints_by_value.setdefault(identity, []).append(singleton)
        if len(constraints_by_value) > limit:
            return None
    return {identity: Schema(constraints) for identity, constraints in constraints_by_value.items()}


def _enumerate_constraint(
    constraint: TypeConstraint, limit: int, solver: Solver, depth: int
) -> list[tuple[Hashable, TypeConstraint]] | None:
    def list_combinations(parts: Iterable[Schema]) -> list[tuple[tuple[Hashable, ...], list[Schema]]] | None:
        choices = []
        for part in parts:
            values = enumerate_values(part, limit, solver, depth)
            if values is None:
                return None
            choices.append(values.items())
        if prod(map(len, choices)) > limit:
            return None
        return [
            (tuple(key for key, _ in picks), [value for _, value in picks]) for picks in product(*choices)
        ]

    match constraint:
        case Constants():
            return [
                ((constraint.json_type, value), Constants(constraint.json_type, (value,)))
                for value in constraint.values
            ]
        case NumberConstraint(low=(low, _), high=(high, _), integer=True) if high - low <= limit:
            integers = Constants("number", range(ceil(low), floor(high) + 1))
            return [
                singleton
                for satisfying in filter_numbers(integers, constraint)
                for singleton in _enumerate_constraint(satisfying, limit, solver, depth) or ()
            ]
        case ArrayConstraint() if constraint.minimum == constraint.maximum and constraint.minimum <= limit:
            arrays = list_combinations(map(constraint.get_item, range(constraint.minimum)))
            if arrays is not None:
                return [(("array", keys), replace(constraint, prefix=items)) for keys, items in arrays]
        case ObjectConstraint() if _has_fixed_keys(constraint, solver):
            names = [
                name
                for name in {**constraint.properties, **constraint.required}
                if name in constraint.required
            ]
            objects = list_combinations(get_member_schema(constraint, name, solver) for name in names)
            if objects is not None:
                return [
                    (
                        frozenset(zip(names, keys, strict=True)),
                        replace(constraint, properties=dict(zip(names, values, strict=True)), extras=CLOSED),
                    )
                    for keys, values in objects
                ]
    return None


def _has_fixed_keys(constraint: ObjectConstraint, solver: Solver) -> bool:
    optional = (value for name, value in constraint.properties.items() if name not in constraint.required)
    return CLOSED[0] in constraint.extras and all(map(solver.is_empty, optional))
