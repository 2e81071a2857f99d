"""Generates the items of an array whose earlier items constrain the later ones."""

from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

from grammar_engine.expressions import Concat, Expr, Rule, make_choice
from schema_converter.codegen.punctuation import Elements
from schema_converter.codegen.value_generator import ValueGenerator
from schema_converter.errors import UnlocatedError
from schema_converter.limits import MAX_ARRAY_STATES
from schema_converter.normalizer.enumeration import enumerate_values
from schema_converter.normalizer.samples import select_samples
from schema_converter.type_constraints import ArrayConstraint, Schema, negate_schema

# The values of one constraint that may be the repeated item of an array that must not be unique.
_MAX_SAMPLES = 64


class _State(NamedTuple):
    """The state after some items. Counts saturate where larger values are equivalent."""

    length: int
    # For each `contains`.
    matches: tuple[int, ...]
    used: frozenset[Hashable] = frozenset()
    has_repeat: bool = False


class TrackedItemGenerator:
    """One rule for each state of `contains` and `uniqueItems`."""

    def __init__(self, constraint: ArrayConstraint, name: str, generator: ValueGenerator) -> None:
        self._constraint = constraint
        self._name = name
        self._generator = generator
        self._solver = generator.solver
        starts = [contains_clause.start for contains_clause in constraint.contains]
        self._uniform_start = max([len(constraint.prefix), *starts])
        self._last_length = (
            max(constraint.minimum, self._uniform_start) if constraint.maximum is None else constraint.maximum
        )
        self._values: dict[Schema, dict[Hashable, Schema]] = {}
        self._continuations: dict[_State, Expr] = {}
        self._pending: list[tuple[_State, Rule]] = []

    def generate_elements(self) -> Elements:
        items = self._generate_items(_State(0, (0,) * len(self._constraint.contains)))
        while self._pending:
            current, rule = self._pending.pop()
            options = []
            for item, next_state in self._list_moves(current):
                if next_state not in self._continuations:
                    self._continuations[next_state] = self._generator.punctuation.prepend_comma(
                        self._generate_items(next_state)
                    )
                options.append(
                    Concat(
                        (self._generator.generate_value(item, self._name), self._continuations[next_state])
                    )
                )
            rule.body = make_choice(options)
            if len(self._continuations) > MAX_ARRAY_STATES:
                raise self._make_error(f"needs more than {MAX_ARRAY_STATES:,} states")
            self._solver.record_steps(len(options))
        return items

    def _generate_items(self, current: _State) -> Elements:
        constraint = self._constraint
        counts = list(zip(current.matches, constraint.contains, strict=True))
        is_satisfied = all(count >= contains_clause.minimum for count, contains_clause in counts) and (
            constraint.uniqueness is None or constraint.uniqueness.is_unique or current.has_repeat
        )
        is_uniqueness_decided = constraint.uniqueness is None or current.has_repeat
        is_unconstrained = is_uniqueness_decided and all(
            contains_clause.maximum is None for contains_clause in constraint.contains
        )
        if is_satisfied and is_unconstrained and current.length >= self._uniform_start:
            capacity = constraint.maximum and constraint.maximum - current.length
            rest = self._generator.generate_value(constraint.rest, self._name)
            return self._generator.punctuation.repeat_element(
                rest, constraint.minimum - current.length, capacity
            )
        rule = Rule(f"{self._name}s")
        if current.length != constraint.maximum:
            self._pending.append((current, rule))
        return Elements(rule, is_satisfied and current.length >= constraint.minimum)

    def _list_moves(self, current: _State) -> list[tuple[Schema, _State]]:
        next_state = current._replace(length=min(current.length + 1, self._last_length))
        moves = self._split_by_uniqueness(self._constraint.get_item(current.length), next_state)
        for index, contains_clause in enumerate(self._constraint.contains):
            count = current.matches[index]
            if current.length < contains_clause.start or (
                contains_clause.maximum is None and count >= contains_clause.minimum
            ):
                continue
            # Without a maximum, a match need not be counted, which avoids a complement.
            split = []
            for item, state in moves:
                if count != contains_clause.maximum:
                    matches = (*state.matches[:index], count + 1, *state.matches[index + 1 :])
                    split.append(
                        (
                            self._solver.make_conjunction(item, contains_clause.item),
                            state._replace(matches=matches),
                        )
                    )
                uncounted = (
                    item
                    if contains_clause.maximum is None
                    else self._solver.make_conjunction(item, negate_schema(contains_clause.item))
                )
                split.append((uncounted, state))
            self._solver.record_steps(len(split))
            moves = [(item, state) for item, state in split if not self._solver.is_empty(item)]
        return moves

    def _split_by_uniqueness(self, item: Schema, next_state: _State) -> list[tuple[Schema, _State]]:
        uniqueness = self._constraint.uniqueness
        if uniqueness is None or next_state.has_repeat:
            return [(item, next_state)]
        if uniqueness.is_unique:
            unused = [pair for pair in self._list_values(item).items() if pair[0] not in next_state.used]
            return [
                (value, next_state._replace(used=next_state.used | {identity})) for identity, value in unused
            ]
        # Nondeterministic: `used` holds the one value that is chosen to be repeated.
        values = self._list_values(item)
        if not next_state.used:
            first = [(value, next_state._replace(used=frozenset([key]))) for key, value in values.items()]
            return [(item, next_state), *first]
        repeated = next_state._replace(used=frozenset(), has_repeat=True)
        return [
            (item, next_state),
            *((values[identity], repeated) for identity in next_state.used if identity in values),
        ]

    def _list_values(self, item: Schema) -> dict[Hashable, Schema]:
        """All values of `item`. Where an item must repeat, a sample of them is a valid subset."""
        if item not in self._values:
            must_repeat = (
                self._constraint.uniqueness is not None and not self._constraint.uniqueness.is_unique
            )
            limit = MAX_ARRAY_STATES // (self._last_length + 2) if must_repeat else MAX_ARRAY_STATES
            values = enumerate_values(item, limit, self._solver)
            if values is None and must_repeat:
                samples = select_samples(item, _MAX_SAMPLES, self._solver)
                sampled = enumerate_values(samples, MAX_ARRAY_STATES, self._solver) or {}
                values = dict(islice(sampled.items(), max(limit // 2 ** len(self._constraint.contains), 1)))
            if values is None:
                raise self._make_error("with prefixItems needs items from a small, finite set")
            self._values[item] = values
        return self._values[item]

    def _make_error(self, reason: str) -> UnlocatedError:
        if self._constraint.uniqueness:
            return UnlocatedError(f"uniqueItems {reason}", self._constraint.uniqueness.source, "uniqueItems")
        return UnlocatedError(f"contains {reason}")
