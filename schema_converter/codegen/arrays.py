"""Generates the items of an array."""

from dataclasses import replace
from math import comb, prod

from grammar_engine.expressions import NOTHING, Concat, Distinct
from schema_converter.codegen.punctuation import Elements
from schema_converter.codegen.tracked_arrays import TrackedItemGenerator
from schema_converter.codegen.unique_runs import UniqueRunGenerator
from schema_converter.codegen.value_generator import ValueGenerator
from schema_converter.errors import UnlocatedError
from schema_converter.limits import MAX_ARRAY_STATES
from schema_converter.normalizer.counting import count_values
from schema_converter.normalizer.enumeration import enumerate_values
from schema_converter.type_constraints import ArrayConstraint, Uniqueness, intersect_maximums

# A unique array inside another enumerates its subsets if it has at most this many values.
_MAX_NESTED_VALUES = 8


def generate_array_items(constraint: ArrayConstraint, name: str, generator: ValueGenerator) -> Elements:
    name += "-item"
    maximum, uniqueness = constraint.maximum, constraint.uniqueness
    if generator.solver.is_empty(constraint.rest):
        maximum = intersect_maximums(maximum, len(constraint.prefix))
    if uniqueness and uniqueness.is_unique and maximum in (0, 1):
        uniqueness = None
    if (
        uniqueness
        and uniqueness.is_unique
        and constraint.contains
        and _needs_runs(constraint, maximum, generator)
    ):
        return UniqueRunGenerator(constraint, name, generator).generate_elements()
    if constraint.contains or (uniqueness and (constraint.prefix or not uniqueness.is_unique)):
        return TrackedItemGenerator(
            replace(constraint, maximum=maximum, uniqueness=uniqueness), name, generator
        ).generate_elements()
    if uniqueness and not generator.is_compared:
        return _generate_distinct_items(constraint, uniqueness, name, generator)
    if uniqueness:
        # The matcher compares at one level only.
        if constraint.minimum > 1 or enumerate_values(constraint.rest, _MAX_NESTED_VALUES, generator.solver):
            return TrackedItemGenerator(constraint, name, generator).generate_elements()
        maximum = 1

    punctuation = generator.punctuation
    prefix = constraint.prefix[:maximum]
    max_rest_count = None if maximum is None else maximum - len(prefix)
    rest = NOTHING if max_rest_count == 0 else generator.generate_value(constraint.rest, name)
    items = punctuation.repeat_element(rest, constraint.minimum - len(prefix), max_rest_count)
    for index in reversed(range(len(prefix))):
        non_empty = Concat((generator.generate_value(prefix[index], name), punctuation.prepend_comma(items)))
        items = Elements(non_empty, index >= constraint.minimum)
    return items


def _needs_runs(constraint: ArrayConstraint, maximum: int | None, generator: ValueGenerator) -> bool:
    """Whether `UniqueRunGenerator` applies, and tracking each subset of values needs too many states."""
    if constraint.prefix or any(contains.start for contains in constraint.contains):
        return False
    values = enumerate_values(constraint.rest, MAX_ARRAY_STATES, generator.solver)
    if values is None:
        return True
    max_size = min(len(values), maximum or len(values), MAX_ARRAY_STATES.bit_length())
    subset_count = sum(comb(len(values), size) for size in range(max_size + 1))
    return subset_count * prod(1 + contains.minimum for contains in constraint.contains) > MAX_ARRAY_STATES


def _generate_distinct_items(
    constraint: ArrayConstraint, uniqueness: Uniqueness, name: str, generator: ValueGenerator
) -> Elements:
    minimum, solver = constraint.minimum, generator.solver
    if minimum > 1 and count_values(constraint.rest, minimum, solver) < minimum:
        values = enumerate_values(constraint.rest, MAX_ARRAY_STATES, solver)
        if values is None:
            reason = f"uniqueItems cannot be enforced: the items are not known to have {minimum} values"
            raise UnlocatedError(reason, uniqueness.source, "uniqueItems")
        if sum(count_values(value, 1, solver) for value in values.values()) < minimum:
            return Elements(NOTHING, False)
    item = generator.get_comparing_generator().generate_value(constraint.rest, name)
    comma = generator.punctuation.comma
    return Elements(
        Distinct(item, separator=comma, minimum=max(minimum, 1), maximum=constraint.maximum), minimum == 0
    )
