"""Intersection and complement of arrays and objects. An empty intersection is None."""

from dataclasses import replace
from typing import Protocol

from schema_converter.type_constraints import (
    ANYTHING,
    NO_VALUE,
    ArrayConstraint,
    Contains,
    ObjectConstraint,
    Schema,
    TypeConstraint,
    intersect_maximums,
    negate_schema,
)


class ChildSolver(Protocol):
    """The operations on the schemas of items and properties. `Solver` implements and documents them."""

    def make_conjunction(self, first: Schema, second: Schema) -> Schema: ...

    def is_empty(self, schema: Schema) -> bool: ...

    def has_key(self, keys: Schema, name: str) -> bool: ...

    def record_steps(self, steps: int) -> None: ...


def intersect_arrays(
    first: ArrayConstraint, second: ArrayConstraint, solver: ChildSolver
) -> ArrayConstraint | None:
    minimum, maximum = max(first.minimum, second.minimum), intersect_maximums(first.maximum, second.maximum)
    if maximum is not None and minimum > maximum:
        return None
    if first.uniqueness and second.uniqueness and first.uniqueness.is_unique != second.uniqueness.is_unique:
        return None
    length = max(len(first.prefix), len(second.prefix))
    *prefix, rest = (
        solver.make_conjunction(first.get_item(index), second.get_item(index)) for index in range(length + 1)
    )
    contains = tuple(dict.fromkeys(first.contains + second.contains))
    solver.record_steps(length + len(contains))
    if any(map(solver.is_empty, [*prefix, rest][:minimum])):
        return None
    for contains_clause in contains:
        candidates = [*prefix[contains_clause.start :], rest]
        if contains_clause.minimum and all(
            solver.is_empty(solver.make_conjunction(item, contains_clause.item)) for item in candidates
        ):
            return None
    return ArrayConstraint(prefix, rest, minimum, maximum, contains, first.uniqueness or second.uniqueness)


def complement_array(constraint: ArrayConstraint) -> list[TypeConstraint]:
    others: list[TypeConstraint] = [
        ArrayConstraint([*[ANYTHING] * index, negate_schema(item)], minimum=index + 1)
        for index, item in enumerate(constraint.prefix)
        if item is not ANYTHING
    ]
    length = len(constraint.prefix)
    if constraint.rest is NO_VALUE:
        others.append(ArrayConstraint(minimum=length + 1))
    elif constraint.rest is not ANYTHING:
        others.append(
            ArrayConstraint(
                minimum=length + 1, contains=(Contains(negate_schema(constraint.rest), 1, None, length),)
            )
        )
    others += [
        ArrayConstraint(minimum=low, maximum=high)
        for low, high in _complement_range(constraint.minimum, constraint.maximum)
    ]
    for contains_clause in constraint.contains:
        for low, high in _complement_range(contains_clause.minimum, contains_clause.maximum):
            if high == 0:
                others.append(
                    ArrayConstraint([ANYTHING] * contains_clause.start, negate_schema(contains_clause.item))
                )
            else:
                others.append(
                    ArrayConstraint(contains=(contains_clause._replace(minimum=low, maximum=high),))
                )
    if constraint.uniqueness:
        opposite = constraint.uniqueness._replace(is_unique=not constraint.uniqueness.is_unique)
        others.append(ArrayConstraint(minimum=0 if opposite.is_unique else 2, uniqueness=opposite))
    return others


def get_member_schema(constraint: ObjectConstraint, name: str, solver: ChildSolver) -> Schema:
    """Returns the schema of the property `name`, which applies if it is present."""
    value = constraint.properties.get(name)
    if value is None:
        value = ANYTHING
        for keys, extra_value in constraint.extras:
            if solver.has_key(keys, name):
                value = solver.make_conjunction(value, extra_value)
    return value


def intersect_objects(
    first: ObjectConstraint, second: ObjectConstraint, solver: ChildSolver
) -> ObjectConstraint | None:
    required = {**first.required, **second.required}
    minimum, maximum = max(first.minimum, second.minimum), intersect_maximums(first.maximum, second.maximum)
    if maximum is not None and max(minimum, len(required)) > maximum:
        return None

    def value(name: str) -> Schema:
        return solver.make_conjunction(
            get_member_schema(first, name, solver), get_member_schema(second, name, solver)
        )

    if any(solver.is_empty(value(name)) for name in required):
        return None
    properties = {name: value(name) for name in {**first.properties, **second.properties}}
    solver.record_steps(len(properties) // 4)
    extras = tuple(dict.fromkeys(first.extras + second.extras))
    excluded = tuple(dict.fromkeys(first.excluded + second.excluded))
    mentions_other_keys = first.mentions_other_keys or second.mentions_other_keys
    return ObjectConstraint(properties, required, extras, minimum, maximum, excluded, mentions_other_keys)


def complement_object(constraint: ObjectConstraint) -> list[TypeConstraint]:
    others: list[TypeConstraint] = list(constraint.excluded)
    others += [
        ObjectConstraint({}, {}, (), low, high)
        for low, high in _complement_range(constraint.minimum, constraint.maximum)
    ]
    names = {name for name, value in constraint.properties.items() if value is not ANYTHING}.union(
        constraint.required
    )
    if constraint.extras or len(names) > 1:
        # One alternative per violation would multiply with every further complement.
        others.append(
            ObjectConstraint({}, {}, excluded=(replace(constraint, minimum=0, maximum=None, excluded=()),))
        )
    elif names:
        [name] = names
        violating_value = negate_schema(constraint.properties.get(name, ANYTHING))
        others.append(
            ObjectConstraint({name: violating_value}, {} if name in constraint.required else {name: None})
        )
    return others


def _complement_range(minimum: int, maximum: int | None) -> list[tuple[int, int | None]]:
    """The ranges of counts that are not in the given one."""
    below: list[tuple[int, int | None]] = [(0, minimum - 1)] if minimum else []
    return below if maximum is None else [*below, (maximum + 1, None)]
