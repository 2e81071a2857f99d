"""Finds the branches of a `oneOf` that may share a value, without testing every pair.

Unions can be long, and in practice their branches differ in type, constants, a tag property or keys.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from schema_converter.type_constraints import CLOSED, Constants, ObjectConstraint, Schema, TypeConstraint


class OverlapIndex:
    def __init__(
        self,
        branches: Sequence[Sequence[TypeConstraint]],
        try_solve_schema: Callable[[Schema], Sequence[TypeConstraint] | None],
    ) -> None:
        self._try_solve_schema = try_solve_schema
        # Branch indices by type, by type excluding `Constants`, and by constant.
        self._by_type: dict[str, set[int]] = defaultdict(set)
        self._non_constant: dict[str, set[int]] = defaultdict(set)
        self._with_constant: dict[Hashable, set[int]] = defaultdict(set)
        # (branch, constraint) pairs of objects: by declared key, and those that allow undeclared keys.
        self._declaring: dict[str, list[tuple[int, ObjectConstraint]]] = defaultdict(list)
        self._open: list[tuple[int, ObjectConstraint]] = []
        self._by_tag: dict[str, dict[Hashable, set[int]]] = {}
        for branch, constraints in enumerate(branches):
            for constraint in constraints:
                self._add_constraint(branch, constraint)

    def _add_constraint(self, branch: int, constraint: TypeConstraint) -> None:
        self._by_type[constraint.json_type].add(branch)
        if isinstance(constraint, Constants):
            for value in constraint.values:
                self._with_constant[constraint.json_type, value].add(branch)
            return
        self._non_constant[constraint.json_type].add(branch)
        if isinstance(constraint, ObjectConstraint):
            for name in constraint.properties:
                self._declaring[name].append((branch, constraint))
            if CLOSED[0] not in constraint.extras:
                self._open.append((branch, constraint))

    def find_overlapping_branches(self, constraint: TypeConstraint, own_branch: int) -> list[int]:
        """Returns a superset of the other branches that share a value with `constraint`."""
        found = self._by_type[constraint.json_type]
        if isinstance(constraint, Constants):
            found = self._non_constant[constraint.json_type].union(
                *(self._with_constant[constraint.json_type, v] for v in constraint.values)
            )
        elif isinstance(constraint, ObjectConstraint):
            for name in constraint.required:
                if len(found) > 1 and name in constraint.properties:
                    found = found & self._find_allowing_branches(name, constraint.properties[name])
        return sorted(found - {own_branch})

    def _find_allowing_branches(self, name: str, value: Schema) -> set[int]:
        """The branches whose objects may have this property with such a value."""
        if name not in self._by_tag:
            by_tag: dict[Hashable, set[int]] = defaultdict(set)
            by_tag[None] = {branch for branch, constraint in self._open if name not in constraint.properties}
            self._by_tag[name] = by_tag
            for branch, constraint in self._declaring[name]:
                for tag in self._list_tags(constraint.properties[name]):
                    by_tag[tag].add(branch)
        by_tag, tags = self._by_tag[name], self._list_tags(value)
        return by_tag[None].union(*(by_tag.values() if None in tags else (by_tag[tag] for tag in tags)))

    def _list_tags(self, value: Schema) -> list[Hashable]:
        """The constants of a schema, and None if it has other values."""
        constraints = self._try_solve_schema(value)
        tags: list[Hashable] = [None] if constraints is None else []
        for constraint in constraints or ():
            tags += (
                [(constraint.json_type, constant) for constant in constraint.values]
                if isinstance(constraint, Constants)
                else [None]
            )
        return tags
