"""Decides which objects `declared_keys_only` closes, and which keys count as declared for them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from schema_converter.normalizer.counting import count_values
from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import NO_VALUE, ObjectConstraint, Schema, TypeConstraint

_MAX_COMPARED_BRANCHES = 16  # of one union; every pair is intersected


def is_implicitly_open(constraint: ObjectConstraint) -> bool:
    """Whether `constraint` declares a possible key and has no keyword about undeclared keys."""
    if constraint.extras or constraint.mentions_other_keys:
        return False
    return any(value is not NO_VALUE for value in constraint.properties.values())


def has_enough_declared_keys(constraint: ObjectConstraint, solver: Solver) -> bool:
    """Whether the declared keys of `constraint` are known to reach its `minProperties`."""
    missing_count = constraint.minimum - len(constraint.required)
    for key, value in constraint.properties.items():
        if missing_count <= 0:
            break
        if key not in constraint.required and key.isprintable():
            missing_count -= count_values(value, 1, solver)
    return missing_count <= 0


def add_sibling_keys(constraints: Sequence[TypeConstraint], solver: Solver) -> Sequence[TypeConstraint]:
    """Declares in each branch of a union the keys of the branches that can hold together with it."""
    branches = [
        constraint
        for constraint in constraints
        if isinstance(constraint, ObjectConstraint) and is_implicitly_open(constraint)
    ]
    if not 1 < len(branches) <= _MAX_COMPARED_BRANCHES:
        return constraints
    added: dict[TypeConstraint, dict[str, Schema]] = {}
    for first, second in combinations(branches, 2):
        has_same_keys = first.properties.keys() == second.properties.keys()
        if has_same_keys or not solver.intersect_branch_pairs([Schema([first]), Schema([second])]):
            continue
        for constraint, sibling in ((first, second), (second, first)):
            # An excluded constraint may need another value for its key than the sibling allows.
            named = {
                key
                for owner in (constraint, *constraint.excluded)
                for key in (*owner.properties, *owner.required)
            }
            for key, value in sibling.properties.items():
                if key not in named and value is not NO_VALUE:
                    added.setdefault(constraint, {}).setdefault(key, value)
    return [
        replace(constraint, properties={**constraint.properties, **added[constraint]})
        if isinstance(constraint, ObjectConstraint) and constraint in added
        else constraint
        for constraint in constraints
    ]
