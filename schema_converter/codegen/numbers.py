"""Generates the numbers that satisfy a constraint both as exact decimals and as doubles."""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from math import ceil, floor, inf, nextafter
from sys import float_info

from grammar_engine.expressions import (
    NOTHING,
    Automaton,
    Concat,
    Expr,
    Lexeme,
    Literal,
    Rule,
    make_choice,
    make_optional,
)
from grammar_engine.regex import regex_to_expression
from grammar_engine.regex.dfa import build_dfa, intersect_automata
from schema_converter.caches import record_automaton, shared_cache
from schema_converter.codegen.multiples import build_multiples_automaton, count_fraction_digits
from schema_converter.codegen.numerals import generate_naturals, generate_numerals, split_ranges
from schema_converter.type_constraints import (
    ANY_NUMBER,
    Bound,
    InexactFloat,
    NumberConstraint,
    to_exact_fraction,
)

# Before the point and after it: enough for 64-bit integers, and for any double that prints without exponent.
_DIGITS = 20
# Decimals of this many digits stay distinct as doubles, so rounding keeps them multiples or not.
_EXACT_DIGITS = 15
_MAX_EXPONENT = 307
# The multiples of these, such as 0.01, need no automaton.
_FRACTION_DIGITS_BY_STEP: dict[Fraction | None, int] = {
    Fraction(1, 10**fraction_digits): fraction_digits for fraction_digits in range(1, 5)
}

_MINUS, _POINT = Literal("-"), Literal(".")
_E = regex_to_expression("[eE]")
_ANY_NUMBER = regex_to_expression(
    rf"-?(?:(?:0|[1-9]\d{{0,{_DIGITS - 1}}})(?:\.\d{{1,{_DIGITS}}})?(?:[eE](?:-\d{{1,3}}|\+?\d\d?))?"
    rf"|[1-9](?:\.\d{{1,{_DIGITS}}})?[eE]\+?(?:[12]\d\d|30[0-7]))"
)


def generate_number(constraint: NumberConstraint, is_compared: bool) -> Expr:
    """Compared numbers have no exponent, and few enough digits that distinct ones differ as doubles."""
    return _build_number_expression(
        constraint, is_compared, (type(constraint.low[0]), type(constraint.high[0]))
    )


@shared_cache
def _build_number_expression(
    constraint: NumberConstraint, is_compared: bool, bound_types: tuple[type, type]
) -> Expr:
    """`bound_types` is part of the cache key: an `InexactFloat` equals an int that has other encodings."""
    if constraint.integer and constraint.multiple_of == 1 and not constraint.not_multiple_of:
        encodings = _generate_integers(
            constraint, _get_max_magnitude(constraint, _EXACT_DIGITS if is_compared else _DIGITS)
        )
    elif (
        fraction_digits := _FRACTION_DIGITS_BY_STEP.get(constraint.multiple_of)
    ) and not constraint.not_multiple_of:
        decimals = _generate_signed(
            constraint, partial(_generate_decimals, digits=(_EXACT_DIGITS - fraction_digits, fraction_digits))
        )
        encodings = make_choice(
            [_generate_integers(constraint, _get_max_magnitude(constraint, _EXACT_DIGITS)), decimals]
        )
    elif is_compared or constraint.multiple_of or constraint.not_multiple_of:
        encodings = _generate_exact_numbers(constraint)
    else:
        encodings = _ANY_NUMBER if constraint == ANY_NUMBER else _generate_range(constraint)
    return (
        NOTHING
        if encodings is NOTHING
        else Rule("integer" if constraint.integer else "number", Lexeme(encodings))
    )


def encode_number(number: int | float, is_compared: bool) -> list[str]:
    """Returns the encoding in the schema and, for a number such as `2.0`, also `2`."""
    if isinstance(number, InexactFloat):
        # Validators that compare an integer with a double find that 10**23 differs from `1e23`.
        return [repr(float(number))]
    if isinstance(number, int):
        return [str(int(number))]
    text = repr(float(number))
    if is_compared and "e" in text:
        return [str(int(number)) if number.is_integer() else format(Decimal(text), "f")]
    return [text, str(int(number))] if text.endswith(".0") else [text]


def _generate_range(constraint: NumberConstraint) -> Expr:
    plain = make_choice(
        [
            _generate_integers(constraint, _get_max_magnitude(constraint, _DIGITS)),
            _generate_signed(constraint, _generate_decimals),
        ]
    )
    return make_choice(
        [plain, _generate_signed(constraint, partial(_generate_scientific, any_mantissa=plain is NOTHING))]
    )


def _generate_exact_numbers(constraint: NumberConstraint) -> Expr:
    required = [build_multiples_automaton(constraint.multiple_of)] if constraint.multiple_of else []
    forbidden = [build_multiples_automaton(divisor) for divisor in constraint.not_multiple_of]

    def filter_multiples(in_range: Expr, max_length: int) -> Expr:
        """An edge counter bounds the digits, which avoids a copy of every remainder for each length."""
        dfa = record_automaton(intersect_automata([build_dfa(in_range), *required], forbidden))
        return Automaton(dfa.edges, dfa.accepting, 0, max_length) if dfa.accepting else NOTHING

    max_magnitude = _get_max_magnitude(constraint, _EXACT_DIGITS)
    options = [
        filter_multiples(
            _generate_integers(constraint, max_magnitude, is_unbounded=True), len(str(max_magnitude))
        )
    ]
    if not constraint.integer:
        max_length = max(_EXACT_DIGITS + 1, count_fraction_digits(constraint.multiple_of or Fraction(1)) + 2)
        options.append(
            filter_multiples(
                _generate_signed(constraint, partial(_generate_decimals, is_unbounded=True)), max_length
            )
        )
    return make_choice(options)


def _round_to_double(bound: Bound, inward: int) -> Fraction:
    """Returns the outermost double within `bound`. Rounding is monotonic, so inner decimals stay within."""
    limit, is_open = bound
    double = float(limit)
    # An integer bound may be between a double's binary value and its shortest decimal.
    is_integer = isinstance(limit, int) and not isinstance(limit, InexactFloat)
    if is_open or (
        is_integer and min(Fraction(double) * inward, to_exact_fraction(double) * inward) < limit * inward
    ):
        double = nextafter(double, inward * inf)
    return to_exact_fraction(max(-float_info.max, min(double, float_info.max)))


def _get_max_magnitude(constraint: NumberConstraint, digits: int) -> int:
    """Returns the maximum magnitude. A range far from zero gets as many digits as it needs."""
    nearest = int(max(constraint.low[0], -constraint.high[0], 0))
    return min(10 ** max(digits, len(str(nearest)) + 1) - 1, int(float_info.max))


def _tighten_bound(bound: Bound, inward: int) -> Bound:
    """Some validators parse a bound such as `1e23` as a double. Returns the stricter interpretation."""
    limit, direction = bound
    if isinstance(limit, InexactFloat) and float(limit) * inward > limit * inward:
        return int(float(limit)), direction
    return bound


def _round_bound(bound: Bound, inward: int, max_magnitude: int) -> int:
    """The outermost integer that `bound` includes, clamped to `max_magnitude` on its own side."""
    limit, is_open = bound[0] * inward, bound[1]
    return inward * (
        -max_magnitude if limit < -max_magnitude else floor(limit) + 1 if is_open else ceil(limit)
    )


def _generate_integers(constraint: NumberConstraint, max_magnitude: int, is_unbounded: bool = False) -> Expr:
    """If `is_unbounded`, the caller limits the length, and a `max_magnitude` of all nines is no bound."""
    low, high = _tighten_bound(constraint.low, 1), _tighten_bound(constraint.high, -1)
    if low > high:
        low, high = constraint.low, constraint.high
    minimum, maximum = _round_bound(low, 1, max_magnitude), _round_bound(high, -1, max_magnitude)
    unbounded = max_magnitude if is_unbounded and max_magnitude % 10 == 9 else None
    positives = generate_naturals(max(0, minimum), None if maximum == unbounded else maximum)
    negatives = generate_naturals(max(1, -maximum), None if -minimum == unbounded else -minimum)
    return make_choice([positives, _prepend_expression(_MINUS, negatives)])


def _generate_signed(constraint: NumberConstraint, magnitudes: Callable[[Fraction, Fraction], Expr]) -> Expr:
    """Negative zero is omitted."""
    low, high = _round_to_double(constraint.low, 1), _round_to_double(constraint.high, -1)
    smallest = Fraction(1, 10**_MAX_EXPONENT)
    positive = magnitudes(max(low, Fraction(0)), high) if high >= max(low, Fraction(0)) else NOTHING
    negative = magnitudes(max(-high, smallest), -low) if -low >= max(-high, smallest) else NOTHING
    return make_choice([positive, _prepend_expression(_MINUS, negative)])


def _generate_decimals(
    low: Fraction,
    high: Fraction,
    digits: tuple[int, int] = (_EXACT_DIGITS, _DIGITS),
    optional_fraction: bool = False,
    is_unbounded: bool = False,
) -> Expr:
    """Matches numbers such as `12.5`, with at most `digits` before and after the point.

    `is_unbounded` is as in `_generate_integers`.
    """
    integer_digits, fraction_digits = digits
    unit, max_magnitude = 10**fraction_digits, 10**integer_digits - 1
    minimum, maximum = ceil(low * unit), min(floor(high * unit), unit * (max_magnitude + 1) - 1)
    if minimum > maximum:
        return NOTHING
    options = []
    for fractions, integer_parts in split_ranges([(minimum, maximum)], unit).items():
        fraction: Expr = Concat((_POINT, generate_numerals(fractions, fraction_digits, fraction=True)))
        if optional_fraction and fractions[0][0] == 0:
            fraction = make_optional(fraction)
        first, last = integer_parts[0][0], integer_parts[-1][1]
        options.append(
            Concat(
                (generate_naturals(first, None if is_unbounded and last == max_magnitude else last), fraction)
            )
        )
    return make_choice(options)


def _generate_scientific(low: Fraction, high: Fraction, any_mantissa: bool) -> Expr:
    """Matches numbers such as `1.25e-05`.

    Unless `any_mantissa`, the mantissa itself is at most `high`. Otherwise, under a maximum of 5, a model
    could start with 8 and would be forced to end with 8e-1.
    """
    low = max(low, Fraction(1, 10**_MAX_EXPONENT))
    largest_mantissa = 10 - Fraction(1, 10**_DIGITS)
    if not any_mantissa:
        largest_mantissa = min(largest_mantissa, high)
    if low > high or largest_mantissa < 1:
        return NOTHING
    first, last = _compute_exponent(low), min(_compute_exponent(high), _MAX_EXPONENT)
    options = []
    for minimum, maximum in {(first, first): None, (first + 1, last - 1): None, (last, last): None}:
        if first <= minimum <= maximum <= last:
            mantissa_low = max(Fraction(1), low / Fraction(10) ** minimum)
            mantissa_high = min(largest_mantissa, high / Fraction(10) ** maximum)
            mantissas = _generate_decimals(mantissa_low, mantissa_high, optional_fraction=True)
            options.append(Concat((mantissas, _E, _generate_exponents(minimum, maximum))))
    return make_choice(options)


def _generate_exponents(minimum: int, maximum: int) -> Expr:
    padding = make_optional(Literal("0"))
    positive = Concat((make_optional(Literal("+")), padding, generate_naturals(max(0, minimum), maximum)))
    return make_choice([positive, Concat((_MINUS, padding, generate_naturals(max(1, -maximum), -minimum)))])


def _compute_exponent(number: Fraction) -> int:
    """Returns floor(log10(`number`))."""
    estimate = len(str(number.numerator)) - len(str(number.denominator))
    return estimate if number >= Fraction(10) ** estimate else estimate - 1


def _prepend_expression(start: Expr, rest: Expr) -> Expr:
    return NOTHING if rest is NOTHING else Concat((start, rest))
