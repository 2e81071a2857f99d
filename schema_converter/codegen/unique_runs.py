"""Generates a unique array with `contains` whose items have too many values to track one by one.

A `Distinct` compares only its own items, and cannot count those that match a subschema. So the values
are split into disjoint classes by the `contains` subschemas that they match, and each class is generated as
at most one `Distinct`. Items of different classes differ by construction.
"""

from collections.abc import Iterator
from itertools import pairwise, permutations
from typing import NamedTuple

from grammar_engine.expressions import Concat, Distinct, Expr, Rule, make_choice
from schema_converter.codegen.punctuation import Elements
from schema_converter.codegen.value_generator import ValueGenerator
from schema_converter.errors import UnlocatedError
from schema_converter.limits import MAX_ARRAY_STATES
from schema_converter.normalizer.counting import count_values
from schema_converter.normalizer.enumeration import enumerate_values
from schema_converter.type_constraints import ArrayConstraint, Schema, intersect_maximums, negate_schema

# Up to this many matching values get a class each, so that they may be on either side of another run.
_MAX_SINGLE_VALUES = 4
# Longer runs are counted in intervals, which keeps the number of states independent of the bounds.
_MAX_EXACT_RUN_LENGTH = 8
# Proving that a class has more values than this costs more than the longer intervals gain.
_MAX_RUN_START = 1_000


class _ItemClass(NamedTuple):
    schema: Schema
    # The counters that its items increment: 0 is the array's length, and the others are `contains`.
    counters: frozenset[int]


class _State(NamedTuple):
    used_classes: frozenset[_ItemClass]
    # For each counter, the items that it still needs, and those that it still allows.
    required_counts: tuple[int, ...]
    allowed_counts: tuple[int | None, ...]

    def add_run(self, item_class: _ItemClass, min_length: int, max_length: int | None) -> "_State":
        required, allowed = list(self.required_counts), list(self.allowed_counts)
        for counter in item_class.counters:
            required[counter] = max(required[counter] - min_length, 0)
            if (capacity := allowed[counter]) is not None and max_length is not None:
                allowed[counter] = capacity - max_length
        return _State(self.used_classes | {item_class}, tuple(required), tuple(allowed))

    def is_within_bounds(self) -> bool:
        return all(count is None or count >= 0 for count in self.allowed_counts)


class UniqueRunGenerator:
    """`constraint` must have no `prefix`, and each of its `contains` must start at index 0."""

    def __init__(self, constraint: ArrayConstraint, name: str, generator: ValueGenerator) -> None:
        self._constraint = constraint
        self._name = name
        self._punctuation = generator.punctuation
        self._solver = generator.solver
        self._is_nested = generator.is_compared
        self._item_generator = generator if generator.is_compared else generator.get_comparing_generator()
        self._classes = self._split_classes()
        self._max_lengths = {
            item_class: len(enumerate_values(item_class.schema, _MAX_EXACT_RUN_LENGTH, self._solver) or ())
            or None
            for item_class in self._classes
        }
        self._value_counts: dict[tuple[Schema, int], int] = {}
        self._elements: dict[_State, Elements] = {}

    def generate_elements(self) -> Elements:
        constraint = self._constraint
        required = (constraint.minimum, *(contains.minimum for contains in constraint.contains))
        allowed = (constraint.maximum, *(contains.maximum for contains in constraint.contains))
        return self._generate_state_elements(_State(frozenset(), required, allowed))

    def _split_classes(self) -> list[_ItemClass]:
        solver = self._solver
        classes = [_ItemClass(self._constraint.rest, frozenset([0]))]
        for counter, contains in enumerate(self._constraint.contains, 1):
            solver.record_steps(100 * len(classes))
            split = []
            for schema, counters in classes:
                split.append(_ItemClass(solver.make_conjunction(schema, contains.item), counters | {counter}))
                split.append(
                    _ItemClass(solver.make_conjunction(schema, negate_schema(contains.item)), counters)
                )
            classes = [item_class for item_class in split if not solver.is_empty(item_class.schema)]
        refined: list[_ItemClass] = []
        for schema, counters in classes:
            values = enumerate_values(schema, _MAX_SINGLE_VALUES, solver) if len(counters) > 1 else None
            refined += [_ItemClass(part, counters) for part in (values.values() if values else [schema])]
        return refined if len(refined) <= _MAX_SINGLE_VALUES + 1 else classes

    def _generate_state_elements(self, state: _State) -> Elements:
        if state not in self._elements:
            if (
                len(self._elements) > MAX_ARRAY_STATES
                or len(state.used_classes) > MAX_ARRAY_STATES.bit_length()
            ):
                raise UnlocatedError(f"uniqueItems with contains needs more than {MAX_ARRAY_STATES:,} states")
            options = [
                Concat((items, self._punctuation.prepend_comma(self._generate_state_elements(next_state))))
                for items, next_state in self._generate_moves(state)
            ]
            self._solver.record_steps(len(options))
            body = make_choice(options)
            non_empty = Rule(f"{self._name}s", body) if options else body
            self._elements[state] = Elements(non_empty, not any(state.required_counts))
        return self._elements[state]

    def _generate_moves(self, state: _State) -> Iterator[tuple[Expr, _State]]:
        unused = [item_class for item_class in self._classes if item_class not in state.used_classes]
        comma = self._punctuation.comma
        for item_class in unused:
            item = self._generate_item(item_class)
            for minimum, maximum in self._list_run_lengths(item_class, state):
                run = (
                    item
                    if maximum == 1
                    else Distinct(item, separator=comma, minimum=minimum, maximum=maximum)
                )
                yield run, state.add_run(item_class, minimum, maximum)
        # A run of two has one separator, which can hold an item of another class.
        for outer, inner in permutations(unused, 2):
            next_state = state.add_run(outer, 2, 2).add_run(inner, 1, 1)
            if not self._is_nested and next_state.is_within_bounds() and self._count_values(outer, 2) == 2:
                separator = Concat((comma, self._generate_item(inner), comma))
                yield (
                    Distinct(self._generate_item(outer), separator=separator, minimum=2, maximum=2),
                    next_state,
                )

    def _list_run_lengths(self, item_class: _ItemClass, state: _State) -> list[tuple[int, int | None]]:
        """Disjoint intervals. Lower bounds count an interval's minimum, and upper bounds its maximum."""
        required = [state.required_counts[counter] for counter in item_class.counters]
        allowed = [state.allowed_counts[counter] for counter in item_class.counters]
        capacity = min((count for count in allowed if count is not None), default=None)
        if self._is_nested:
            # The matcher compares at one level only.
            return [] if capacity == 0 else [(1, 1)]
        starts = set(range(1, min(max(*required, capacity or 1), _MAX_EXACT_RUN_LENGTH + 1) + 1))
        starts.update(count - offset for count in required for offset in range(3))
        if capacity is not None:
            starts.update((capacity // 2 + 1, capacity - 1, capacity))
        # A `Distinct` whose minimum exceeds its item's values would be a dead end.
        max_start = max(self._count_values(item_class, min(max(starts), max(*required, _MAX_RUN_START))), 1)
        lengths = [
            start
            for start in sorted(starts)
            if 1 <= start <= (max_start if capacity is None else min(max_start, capacity))
        ]
        intervals: list[tuple[int, int | None]] = [(start, end - 1) for start, end in pairwise(lengths)]
        if not lengths:
            return []
        # The last interval must not reserve more capacity than the class has values.
        return [*intervals, (lengths[-1], intersect_maximums(capacity, self._max_lengths[item_class]))]

    def _count_values(self, item_class: _ItemClass, limit: int) -> int:
        key = (item_class.schema, limit)
        if key not in self._value_counts:
            self._value_counts[key] = min(count_values(item_class.schema, limit, self._solver), limit)
        return self._value_counts[key]

    def _generate_item(self, item_class: _ItemClass) -> Expr:
        return self._item_generator.generate_value(item_class.schema, self._name)
