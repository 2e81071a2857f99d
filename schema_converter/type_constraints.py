"""The typed form of a schema.

A `Schema` is a set of JSON values, given as a formula. Solving it gives a union of type constraints. A type
constraint describes values of one JSON type and has no applicators. Its items and properties are unsolved
schemas, so recursive schemas can be intersected and complemented.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from math import gcd, inf, lcm
from typing import Any, ClassVar, NamedTuple

from schema_converter.languages import Language


class Schema:
    """The union of the given type constraints. The solver computes those of subclasses."""

    __slots__ = ("constraints", "name", "negation", "source")

    def __init__(self, constraints: Sequence["TypeConstraint"] | None = None, source: object = None) -> None:
        self.constraints = constraints
        # The JSON to which errors in this schema are attributed.
        self.source = source
        self.name: str | None = None
        self.negation: Schema | None = None


class Combination(Schema):
    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Schema], source: object = None) -> None:
        super().__init__(None, source)
        self.parts = parts


class AllOf(Combination):
    __slots__ = ()


class AnyOf(Combination):
    __slots__ = ()


class OneOf(Combination):
    """The values of each of `parts` that are in none of the other branches' `strict_parts`.

    `strict_parts[index]` is a superset of `parts[index]`, and mostly the same node (see `Document`).
    """

    __slots__ = ("strict_parts",)

    def __init__(self, parts: Sequence[Schema], strict_parts: Sequence[Schema], source: object) -> None:
        super().__init__(parts, source)
        self.strict_parts = strict_parts


class Not(Schema):
    """The complement of its `negation`. Made only by `negate_schema`."""

    __slots__ = ()


def negate_schema(schema: Schema) -> Schema:
    if schema.negation is None:
        schema.negation = Not(None, schema.source)
        schema.negation.negation = schema
    return schema.negation


ANYTHING = Schema()
NO_VALUE = Schema(())
ANYTHING.negation, NO_VALUE.negation = NO_VALUE, ANYTHING


@dataclass(slots=True, eq=False)
class Constants:
    """A set of scalars of one type. Constant arrays and objects use their type's constraint class."""

    json_type: str
    values: Collection[Any]


@dataclass(slots=True, frozen=True)
class StringConstraint:
    json_type: ClassVar[str] = "string"
    minimum: int = 0
    maximum: int | None = None
    required: tuple[Language, ...] = ()
    forbidden: tuple[Language, ...] = ()
    # `minimum` comes from a negated `maxLength`, so no author asked for strings of that length.
    has_implied_minimum: bool = False

    @property
    def max_length(self) -> int | None:
        """`maximum`, or the lower one of a format."""
        return reduce(intersect_maximums, (language.max_length for language in self.required), self.maximum)


# A number, and 0 if it is inclusive or else the direction of the range. These tuples sort correctly.
Bound = tuple[int | float, int]


@dataclass(slots=True, frozen=True)
class NumberConstraint:
    json_type: ClassVar[str] = "number"
    low: Bound = (-inf, 0)
    high: Bound = (inf, 0)
    multiple_of: Fraction | None = None
    not_multiple_of: tuple[Fraction, ...] = ()
    # Encoded without a point or an exponent. Implies a whole `multiple_of`.
    integer: bool = False


class Contains(NamedTuple):
    """Of the items from index `start` on, `minimum` to `maximum` satisfy `item`."""

    item: Schema
    minimum: int
    maximum: int | None
    start: int = 0


class Uniqueness(NamedTuple):
    """No two items are equal, or, unless `is_unique`, at least two are."""

    is_unique: bool
    source: object


@dataclass(slots=True, eq=False)
class ArrayConstraint:
    json_type: ClassVar[str] = "array"
    prefix: Sequence[Schema] = ()
    rest: Schema = ANYTHING
    minimum: int = 0
    maximum: int | None = None
    contains: tuple[Contains, ...] = ()
    uniqueness: Uniqueness | None = None

    def get_item(self, index: int) -> Schema:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(slots=True, eq=False)
class ObjectConstraint:
    json_type: ClassVar[str] = "object"
    properties: Mapping[str, Schema]
    # An ordered set.
    required: Mapping[str, None]
    # (keys, value): each member outside `properties` whose key satisfies `keys` has a value that satisfies
    # `value`.
    extras: tuple[tuple[Schema, Schema], ...] = ()
    minimum: int = 0
    maximum: int | None = None
    # Constraints that the object must violate. They use only `properties`, `required` and `extras`.
    excluded: tuple["ObjectConstraint", ...] = ()
    # The schema has a keyword on undeclared keys, even if it allows them. It does not affect validity.
    mentions_other_keys: bool = False


TypeConstraint = Constants | StringConstraint | NumberConstraint | ArrayConstraint | ObjectConstraint

CLOSED = ((ANYTHING, NO_VALUE),)
ANY_STRING = StringConstraint()
ANY_NUMBER = NumberConstraint()
ANY_INTEGER = NumberConstraint(multiple_of=Fraction(1), integer=True)
ANY_BY_TYPE: dict[str, TypeConstraint] = {
    "object": ObjectConstraint({}, {}),
    "array": ArrayConstraint(),
    "string": ANY_STRING,
    "number": ANY_NUMBER,
    "boolean": Constants("boolean", (True, False)),
    "null": Constants("null", (None,)),
}
ANYTHING.constraints = tuple(ANY_BY_TYPE.values())


def restrict_type(constraint: TypeConstraint) -> Schema:
    """Returns the values that satisfy `constraint` or have another type, as most keywords require."""
    return Schema(tuple({**ANY_BY_TYPE, constraint.json_type: constraint}.values()))


def intersect_maximums(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def intersect_numbers(first: NumberConstraint, second: NumberConstraint) -> NumberConstraint | None:
    """Returns None if no number satisfies both."""
    low, high = max(first.low, second.low), min(first.high, second.high)
    multiple_of = _compute_common_multiple(first.multiple_of, second.multiple_of)
    not_multiple_of = tuple(dict.fromkeys(first.not_multiple_of + second.not_multiple_of))
    if low > high or (multiple_of and any(multiple_of % divisor == 0 for divisor in not_multiple_of)):
        return None
    return NumberConstraint(low, high, multiple_of, not_multiple_of, first.integer or second.integer)


def _compute_common_multiple(first: Fraction | None, second: Fraction | None) -> Fraction | None:
    if first is None or second is None:
        return first or second
    return Fraction(lcm(first.numerator, second.numerator), gcd(first.denominator, second.denominator))


class InexactFloat(int):
    """The decimal value of a float literal that no double equals: 10**23 for `1e23`."""

    __slots__ = ()


def normalize_number(number: int | float) -> int | float:
    """Makes comparisons with integers use the decimal value of `number`, not its binary value."""
    if isinstance(number, float) and number.is_integer() and to_exact_fraction(number) != number:
        return InexactFloat(to_exact_fraction(number))
    return number


def to_exact_fraction(number: int | float) -> Fraction:
    """Returns the decimal value of the literal: 0.01 is 1/100, not the nearest double."""
    return Fraction(repr(float(number))) if isinstance(number, float) else Fraction(number)
