"""Partitions an object's undeclared keys into classes, by the schema of their values."""

from collections.abc import Collection

from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import ANY_STRING, ANYTHING, CLOSED, Schema, negate_schema

ANY_KEY = Schema((ANY_STRING,))

# The schemas of a member's key and of its value.
KeyClass = tuple[Schema, Schema]


def split_keys(classes: list[KeyClass], extras: Collection[KeyClass], solver: Solver) -> list[KeyClass]:
    """Applies `extras` to disjoint classes, and drops those that can have no member."""
    if CLOSED[0] in extras:
        return []
    for keys, value in extras:
        split = []
        for class_keys, class_value in classes:
            split.append(
                (solver.make_conjunction(class_keys, keys), solver.make_conjunction(class_value, value))
            )
            if keys is not ANYTHING:
                split.append((solver.make_conjunction(class_keys, negate_schema(keys)), class_value))
                solver.record_steps(100)
        classes = [
            key_class
            for key_class in split
            if not solver.is_empty(key_class[1]) and not solver.is_empty(key_class[0])
        ]
    return classes
