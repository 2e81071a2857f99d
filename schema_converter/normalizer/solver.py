"""Solves schemas into type constraints, for one document and within one budget.

Complements are pushed down to the parsed constraints, and never taken of solved ones. So every item and
property is a conjunction of the document's own subschemas and their complements. There are finitely many,
and each has one node, so solving a recursive schema terminates.
"""

from collections.abc import Iterable, Sequence
from time import monotonic, thread_time
from typing import Any

from grammar_engine.errors import GrammarError
from schema_converter.errors import UnlocatedError
from schema_converter.limits import MAX_ALTERNATIVES, MAX_LOOKAHEAD, MAX_NESTING, MAX_SECONDS, MAX_STEPS
from schema_converter.normalizer import containers, scalars
from schema_converter.normalizer.overlaps import OverlapIndex
from schema_converter.parser.applicators import get_definition
from schema_converter.parser.subschema import Subschema
from schema_converter.type_constraints import (
    ANY_BY_TYPE,
    ANYTHING,
    NO_VALUE,
    AllOf,
    AnyOf,
    ArrayConstraint,
    Constants,
    Not,
    NumberConstraint,
    ObjectConstraint,
    OneOf,
    Schema,
    StringConstraint,
    TypeConstraint,
    intersect_numbers,
    negate_schema,
)

TypeConstraints = Sequence[TypeConstraint]

_ALL_TYPES: TypeConstraints = tuple(ANY_BY_TYPE.values())


class _CircularError(UnlocatedError):
    """A schema depends on itself, or its applicators exceed `MAX_NESTING`."""


class Solver:
    def __init__(self) -> None:
        self._conjunctions: dict[tuple[Schema, ...], Schema] = {}
        self._conjuncts: dict[Schema, tuple[Schema, ...]] = {}
        self._in_progress: set[Schema] = set()
        self._lookahead_depth = 0
        self._strings = scalars.StringValidator()
        self._remaining_steps = MAX_STEPS
        self._start_time, self._start_cpu_time = monotonic(), thread_time()

    def record_steps(self, steps: int) -> None:
        self._remaining_steps -= steps
        if self._remaining_steps < 0:
            raise UnlocatedError(f"the schema's keywords take more than {MAX_STEPS:,} steps to combine")
        self.check_time()

    def check_time(self) -> None:
        # The wall clock is much cheaper to read, and is an upper bound on the thread's CPU time.
        if monotonic() - self._start_time > MAX_SECONDS < thread_time() - self._start_cpu_time:
            raise UnlocatedError(f"the schema takes more than {MAX_SECONDS} seconds to convert")

    def make_conjunction(self, first: Schema, second: Schema) -> Schema:
        if first is ANYTHING or second is NO_VALUE:
            return second
        if second is ANYTHING or first is NO_VALUE or first is second:
            return first
        parts = dict.fromkeys(self._conjuncts.get(first, (first,)) + self._conjuncts.get(second, (second,)))
        key = tuple(parts)
        if key not in self._conjunctions:
            if any(part.negation in parts for part in parts):
                return NO_VALUE
            unsolved = key if first.constraints is None else (first, *self._conjuncts.get(second, (second,)))
            conjunction = self._conjunctions[key] = AllOf(unsolved, first.source or second.source)
            conjunction.name = first.name
            self._conjuncts[conjunction] = key
        return self._conjunctions[key]

    def solve_schema(self, schema: Schema) -> TypeConstraints:
        if schema.constraints is not None:
            return schema.constraints
        if schema in self._in_progress:
            raise _CircularError(
                "the schema refers to itself with no property or item in between", schema.source
            )
        if len(self._in_progress) >= MAX_NESTING:
            raise _CircularError(f"applicators nest deeper than {MAX_NESTING} levels", schema.source)
        self._in_progress.add(schema)
        try:
            schema.constraints = self._solve_formula(schema)
        except UnlocatedError as error:
            error.attribute_to(schema.source)
            raise
        except GrammarError as error:
            raise UnlocatedError(f"pattern or format cannot be enforced: {error}", schema.source) from None
        finally:
            self._in_progress.remove(schema)
        return schema.constraints

    def try_solve_schema(self, schema: Schema) -> TypeConstraints | None:
        """Solves an item or a property. Returns None if that leads back to a schema that is being solved."""
        if schema.constraints is not None or self._lookahead_depth == MAX_LOOKAHEAD:
            return schema.constraints
        self._lookahead_depth += 1
        try:
            return self.solve_schema(schema)
        except _CircularError:
            self.record_steps(1)
            return None
        finally:
            self._lookahead_depth -= 1

    def is_empty(self, schema: Schema) -> bool:
        """May return False for an unsatisfiable schema. The grammar engine prunes those."""
        constraints = self.try_solve_schema(schema)
        return constraints is not None and not constraints

    def has_key(self, keys: Schema, name: str) -> bool:
        if keys is ANYTHING:
            return True
        results = [
            name in constraint.values
            if isinstance(constraint, Constants)
            else self._strings.check_string(name, constraint)
            for constraint in self.solve_schema(keys)
            if isinstance(constraint, Constants | StringConstraint) and constraint.json_type == "string"
        ]
        if None in results and True not in results:
            raise UnlocatedError(
                f"validators differ on whether the key {name!r} has this format", keys.source
            )
        return True in results

    def _solve_formula(self, schema: Schema) -> TypeConstraints:
        if isinstance(schema, Subschema):
            schema = get_definition(schema)
        if schema.constraints is not None:
            return schema.constraints
        if isinstance(schema, AnyOf):
            return _simplify_union(
                [constraint for part in schema.parts for constraint in self.solve_schema(part)]
            )
        if isinstance(schema, Not):
            return self._complement_schema(negate_schema(schema))
        return self._intersect_parts(_ALL_TYPES, schema.parts if isinstance(schema, AllOf) else [schema])

    def _intersect_parts(self, constraints: TypeConstraints, parts: Iterable[Schema]) -> TypeConstraints:
        """A complement or a `oneOf` is solved against the preceding constraints, which often decide it."""
        for part in parts:
            if isinstance(part, OneOf):
                constraints = self._solve_one_of(constraints, part)
            elif isinstance(part, Not) and constraints is not _ALL_TYPES:
                constraints = self._subtract_schema(constraints, negate_schema(part))
            else:
                constraints = self._intersect_unions(constraints, self.solve_schema(part))
        return constraints

    def _subtract_schema(self, constraints: TypeConstraints, schema: Schema) -> TypeConstraints:
        remaining: list[TypeConstraint] = []
        for constraint in constraints:
            overlaps = self._intersect_unions([constraint], self.solve_schema(schema))
            match constraint, overlaps:
                case _, []:
                    remaining.append(constraint)
                case Constants(), [Constants() as shared]:
                    remaining += scalars.subtract_constants(constraint, shared)
                case _:
                    remaining += self._intersect_unions(
                        [constraint], self.solve_schema(negate_schema(schema))
                    )
        return _simplify_union(remaining)

    def _solve_one_of(self, context: TypeConstraints, one_of: OneOf) -> TypeConstraints:
        branches = one_of.strict_parts
        solved = [self._intersect_unions(context, self.solve_schema(branch)) for branch in branches]
        index = OverlapIndex(solved, self.try_solve_schema)
        exclusive: list[TypeConstraint] = []
        for branch_index, (part, constraints) in enumerate(zip(one_of.parts, solved, strict=True)):
            for constraint in (
                constraints
                if part is branches[branch_index]
                else self._intersect_unions(context, self.solve_schema(part))
            ):
                remaining: TypeConstraints = [constraint]
                for other_branch in index.find_overlapping_branches(constraint, branch_index):
                    remaining = self._subtract_schema(remaining, branches[other_branch])
                    if not remaining:
                        break
                exclusive += remaining
        return _simplify_union(exclusive)

    def _complement_schema(self, schema: Schema) -> TypeConstraints:
        if isinstance(schema, Subschema):
            schema = get_definition(schema)
        if isinstance(schema, AllOf):
            return _simplify_union(
                [constraint for part in schema.parts for constraint in self.solve_schema(negate_schema(part))]
            )
        if isinstance(schema, AnyOf):
            return self._intersect_parts(_ALL_TYPES, map(negate_schema, schema.parts))
        if isinstance(schema, OneOf):
            in_none = self._intersect_parts(_ALL_TYPES, map(negate_schema, schema.strict_parts))
            return _simplify_union([*in_none, *self.intersect_branch_pairs(schema.strict_parts)])
        others = {json_type: [constraint] for json_type, constraint in ANY_BY_TYPE.items()}
        for constraint in self.solve_schema(schema):
            others[constraint.json_type] = list(
                self._intersect_unions(others[constraint.json_type], _complement_within_type(constraint))
            )
        return [constraint for constraints in others.values() for constraint in constraints]

    def intersect_branch_pairs(self, branches: Sequence[Schema]) -> list[TypeConstraint]:
        solved = [self.solve_schema(branch) for branch in branches]
        index = OverlapIndex(solved, self.try_solve_schema)
        shared: list[TypeConstraint] = []
        for branch_index, constraints in enumerate(solved):
            for constraint in constraints:
                for other_branch in index.find_overlapping_branches(constraint, branch_index):
                    if other_branch > branch_index:
                        shared += self._intersect_unions([constraint], solved[other_branch])
        return shared

    def _intersect_unions(self, first: TypeConstraints, second: TypeConstraints) -> TypeConstraints:
        if first is _ALL_TYPES:
            return second
        shared: list[TypeConstraint] = []
        for member in first:
            for other in second:
                if member.json_type == other.json_type:
                    shared += self._intersect_same_type(member, other)
        return _simplify_union(shared)

    def _intersect_same_type(self, first: TypeConstraint, second: Any) -> list[TypeConstraint]:
        universe = ANY_BY_TYPE[first.json_type]
        if first is universe or first is second:
            return [second]
        if second is universe:
            return [first]
        self.record_steps(1)
        if isinstance(second, Constants) and not isinstance(first, Constants):
            first, second = second, first
        shared: TypeConstraint | None
        match first, second:
            case ObjectConstraint(), _:
                shared = containers.intersect_objects(first, second, self)
            case ArrayConstraint(), _:
                shared = containers.intersect_arrays(first, second, self)
            case StringConstraint(), _:
                shared = scalars.intersect_strings(first, second)
            case NumberConstraint(), _:
                shared = intersect_numbers(first, second)
            case Constants(), Constants():
                shared = scalars.intersect_constants(first, second)
            case Constants(), StringConstraint():
                return self._strings.filter_strings(first, second)
            case Constants(), _:
                return scalars.filter_numbers(first, second)
        return [] if shared is None else [shared]


def _complement_within_type(constraint: TypeConstraint) -> list[TypeConstraint]:
    match constraint:
        case ObjectConstraint():
            return containers.complement_object(constraint)
        case ArrayConstraint():
            return containers.complement_array(constraint)
        case StringConstraint():
            return scalars.complement_string(constraint)
        case NumberConstraint():
            return scalars.complement_number(constraint)
        case Constants():
            return scalars.complement_constants(constraint)


def _simplify_union(constraints: list[TypeConstraint]) -> TypeConstraints:
    """Removes duplicates and constraints subsumed by their full type, and merges constants by type."""
    if len(constraints) < 2:
        return constraints
    distinct = dict.fromkeys(constraints)
    unconstrained = {
        json_type: constraint for json_type, constraint in ANY_BY_TYPE.items() if constraint in distinct
    }
    merged: list[TypeConstraint] = []
    constants: dict[str, list[Constants]] = {}
    for constraint in distinct:
        if unconstrained.get(constraint.json_type, constraint) != constraint:
            continue
        if isinstance(constraint, Constants):
            constants.setdefault(constraint.json_type, []).append(constraint)
        else:
            merged.append(constraint)
    for json_type, lists in constants.items():
        several = len(lists) > 1
        merged.append(
            Constants(json_type, {v: None for member in lists for v in member.values})
            if several
            else lists[0]
        )
    if len(merged) > MAX_ALTERNATIVES:
        raise UnlocatedError(f"the schema's applicators give more than {MAX_ALTERNATIVES:,} alternatives")
    return merged
