"""Generates the members of an object that has bounds on their count, or excluded constraints."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from grammar_engine.expressions import NOTHING, Concat, Expr, make_choice
from schema_converter.codegen.objects import KeyRun, MemberGenerator
from schema_converter.codegen.punctuation import Elements
from schema_converter.errors import UnlocatedError
from schema_converter.normalizer.containers import get_member_schema
from schema_converter.normalizer.keys import KeyClass, split_keys
from schema_converter.type_constraints import (
    ANYTHING,
    NO_VALUE,
    ObjectConstraint,
    Schema,
    intersect_maximums,
    negate_schema,
)

# Indices into `ObjectConstraint.excluded`.
_Exclusions = frozenset[int]


class _State(NamedTuple):
    # Saturates where the bounds no longer distinguish counts.
    member_count: int
    unviolated: _Exclusions
    is_closed: bool = False


class Move(NamedTuple):
    next_state: _State
    # None omits the key, or the class of keys.
    value: Schema | None = None
    minimum: int = 1
    maximum: int | None = 1


Slot = str | KeyRun | KeyClass
_Step = tuple[Slot, dict[_State, list[Move]]]


def needs_tracking(constraint: ObjectConstraint) -> bool:
    return (
        bool(constraint.excluded)
        or constraint.maximum is not None
        or constraint.minimum > max(1, len(constraint.required))
    )


class TrackedMemberGenerator(MemberGenerator):
    """Visits the named keys and then the classes of extra keys, with one state for each `_State`.

    An excluded constraint is tracked until a member, or the absence of one, violates it.
    """

    def _compute_key_classes(self) -> list[KeyClass]:
        """Refines the classes until every excluded constraint treats the keys of each class identically."""
        excluded_keys = [
            (keys, ANYTHING) for exclusion in self.constraint.excluded for keys, _ in exclusion.extras
        ]
        return split_keys(super()._compute_key_classes(), excluded_keys, self.solver)

    def _list_undeclared_names(self) -> list[str]:
        excluded_names = [
            name
            for exclusion in self.constraint.excluded
            for name in (*exclusion.properties, *exclusion.required)
        ]
        return super()._list_undeclared_names() + excluded_names

    def generate_elements(self) -> Elements:
        start, steps, is_accepting = self.plan_steps()
        rests = {end: Elements(NOTHING, accepts) for end, accepts in is_accepting.items()}
        for slot, moves in reversed(steps):
            rests = {state: self._join_moves(slot, options, rests) for state, options in moves.items()}
        return rests[start]

    def plan_steps(self) -> tuple[_State, list[_Step], dict[_State, bool]]:
        """Returns the first state, the moves at each slot, and whether each last state is valid."""
        constraint = self.constraint
        if self.generator.is_compared and self.classes and constraint.minimum > len(self.named) + 1:
            raise UnlocatedError("minProperties inside uniqueItems can count at most one undeclared key")
        slots: list[Slot] = []
        for violated, group in groupby(self.named, self._find_violated_exclusions):
            keys = [*group]
            slots += keys if violated is None else self.group_keys(keys)
        slots += self.classes
        start = _State(0, frozenset(range(len(constraint.excluded))))
        steps = []
        reached = {start: None}
        for slot in slots:
            moves = {state: self._list_moves(slot, state, slot is slots[-1]) for state in reached}
            steps.append((slot, moves))
            reached = {move.next_state: None for options in moves.values() for move in options}
            self.solver.record_steps(len(moves))
            if isinstance(slot, KeyRun):  # the matcher measures all keys of the run for each minimum
                minimums = {move.minimum for options in moves.values() for move in options}
                self.solver.record_steps(len(slot.optional) * len(minimums - {0, 1}))
        is_accepting = {end: end.member_count >= constraint.minimum and not end.unviolated for end in reached}
        return start, steps, is_accepting

    def _find_violated_exclusions(self, key: str) -> _Exclusions | None:
        """Returns the exclusions that forbid `key`, or None if one requires it or constrains its value."""
        violated = []
        for index, exclusion in enumerate(self.constraint.excluded):
            value = get_member_schema(exclusion, key, self.solver)
            if key in exclusion.required or value not in (ANYTHING, NO_VALUE):
                return None
            if value is NO_VALUE:
                violated.append(index)
        return frozenset(violated)

    def _list_moves(self, slot: Slot, state: _State, is_last: bool) -> list[Move]:
        if isinstance(slot, str):
            return self._list_key_moves(slot, state)
        if isinstance(slot, KeyRun):
            return self._list_run_moves(slot, state, is_last)
        return self._list_class_moves(slot, state)

    def _join_moves(self, slot: Slot, moves: list[Move], rests: dict[_State, Elements]) -> Elements:
        options: list[Expr] = []
        may_end = False
        for next_state, value, minimum, maximum in moves:
            if value is None:
                options.append(rests[next_state].non_empty)
                may_end = rests[next_state].is_nullable
            elif (continuation := self.punctuation.prepend_comma(rests[next_state])) is NOTHING:
                continue
            elif isinstance(slot, str):
                member = (
                    self.generator.generate_key(slot),
                    self.punctuation.colon,
                    self.generator.generate_value(value, slot),
                )
                options.append(Concat((*member, continuation)))
            elif isinstance(slot, KeyRun):
                options.append(Concat((self.generate_ordered_run(slot, minimum, maximum), continuation)))
            else:
                options.append(
                    Concat((self.generate_extra_run(slot[0], value, minimum, maximum), continuation))
                )
        return Elements(make_choice(options), may_end)

    def _list_run_moves(self, run: KeyRun, state: _State, is_last: bool) -> list[Move]:
        """The bounds of each move count only the optional keys of `run`."""
        member_count = state.member_count + len(run.required)
        if self.constraint.maximum is not None and member_count > self.constraint.maximum:
            return []
        unviolated = state.unviolated - (
            self._find_violated_exclusions((run.required or run.optional)[0]) or frozenset()
        )
        moves = [
            Move(_State(self._saturate_count(member_count), unviolated), ANYTHING, 0, 0)
            if run.required
            else Move(state)
        ]
        for minimum, maximum in self._iterate_run_lengths(member_count, is_last, len(run.optional)):
            moves.append(
                Move(
                    _State(self._saturate_count(member_count + minimum), unviolated),
                    ANYTHING,
                    minimum,
                    maximum,
                )
            )
        return moves

    def _list_key_moves(self, key: str, state: _State) -> list[Move]:
        exclusions, unviolated = self.constraint.excluded, state.unviolated
        moves = []
        if state.member_count != self.constraint.maximum:
            allowed = {
                exclusion: get_member_schema(exclusions[exclusion], key, self.solver)
                for exclusion in unviolated
            }
            member_count = self._saturate_count(state.member_count + 1)
            moves += [
                Move(_State(member_count, remaining), part)
                for part, remaining in self._split_value(self.named[key], allowed)
            ]
        if key not in self.constraint.required:
            remaining = frozenset(
                exclusion for exclusion in unviolated if key not in exclusions[exclusion].required
            )
            moves.append(Move(_State(state.member_count, remaining)))
        return moves

    def _list_class_moves(self, key_class: KeyClass, state: _State) -> list[Move]:
        """A run has one value expression, so it violates only the exclusions that each value violates."""
        moves = [Move(state)]
        if state.is_closed or not all(
            self.constraint.excluded[exclusion].extras for exclusion in state.unviolated
        ):
            return moves
        if self.avoids_extra_keys and not state.unviolated and state.member_count >= self.constraint.minimum:
            return moves
        keys, value = key_class
        allowed = {
            exclusion: self._get_class_value(self.constraint.excluded[exclusion], keys)
            for exclusion in state.unviolated
        }
        parts = [
            (value if remaining == state.unviolated else part, remaining)
            for part, remaining in self._split_value(value, allowed)
        ]
        is_last, max_length = key_class is self.classes[-1], 1 if self.generator.is_compared else None
        for minimum, maximum in self._iterate_run_lengths(state.member_count, is_last, max_length):
            if minimum > 1 and not self.has_extra_keys(keys, minimum):
                break
            member_count = self._saturate_count(state.member_count + minimum)
            for part, remaining in parts:
                moves.append(
                    Move(_State(member_count, remaining, self.generator.is_compared), part, minimum, maximum)
                )
        self.solver.record_steps(len(moves))
        return moves

    def _iterate_run_lengths(
        self, member_count: int, is_last: bool, max_length: int | None
    ) -> Iterator[tuple[int, int | None]]:
        """Yields the ranges of lengths that lead to the same state."""
        missing = max(self.constraint.minimum - member_count, 1)
        capacity = None if self.constraint.maximum is None else self.constraint.maximum - member_count
        capacity = intersect_maximums(capacity, max_length)
        merges_lengths = is_last or self.constraint.maximum is None
        if not is_last:
            last = intersect_maximums(missing - 1 if merges_lengths else None, capacity) or 0
            self.solver.record_steps(last)
            yield from ((length, length) for length in range(1, last + 1))
        if merges_lengths and (capacity is None or missing <= capacity):
            yield missing, capacity

    def _saturate_count(self, member_count: int) -> int:
        return min(member_count, self.constraint.minimum) if self.constraint.maximum is None else member_count

    def _split_value(self, value: Schema, allowed: dict[int, Schema]) -> list[tuple[Schema, _Exclusions]]:
        """Partitions `value` by the exclusions that it still satisfies, given the value that each allows."""
        solver = self.solver
        parts = [] if solver.is_empty(value) else [(value, frozenset(allowed))]
        for exclusion, excluded_value in allowed.items():
            if excluded_value is ANYTHING:
                continue
            split = []
            for part, unviolated in parts:
                satisfying = solver.make_conjunction(part, excluded_value)
                if solver.is_empty(satisfying):
                    split.append((part, unviolated - {exclusion}))
                elif solver.is_empty(
                    violating := solver.make_conjunction(part, negate_schema(excluded_value))
                ):
                    split.append((part, unviolated))
                else:
                    split += [(satisfying, unviolated), (violating, unviolated - {exclusion})]
            parts = split
            solver.record_steps(len(parts))
        return parts

    def _get_class_value(self, exclusion: ObjectConstraint, class_keys: Schema) -> Schema:
        value = ANYTHING
        for keys, extra_value in exclusion.extras:
            if self.solver.is_empty(self.solver.make_conjunction(class_keys, negate_schema(keys))):
                value = self.solver.make_conjunction(value, extra_value)
        return value
