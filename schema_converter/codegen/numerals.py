"""Digit strings whose value is in given ranges."""

from collections import defaultdict
from collections.abc import Iterable

from grammar_engine import charsets
from grammar_engine.expressions import Chars, Concat, Expr, Repeat, make_choice, make_optional
from schema_converter.caches import shared_cache

# Sorted, inclusive and disjoint.
Ranges = tuple[tuple[int, int], ...]


def split_ranges(ranges: Iterable[tuple[int, int]], unit: int) -> dict[Ranges, Ranges]:
    """Splits values into quotient and remainder: each set of remainders, with the quotients that have it."""
    remainders = defaultdict(list)
    for low, high in ranges:
        (first, start), (last, end) = divmod(low, unit), divmod(high, unit)
        if first == last:
            remainders[first, first].append((start, end))
            continue
        remainders[first, first].append((start, unit - 1))
        if first + 1 < last:
            remainders[first + 1, last - 1].append((0, unit - 1))
        remainders[last, last].append((0, end))
    quotients: dict[Ranges, list[tuple[int, int]]] = defaultdict(list)
    for (first, last), found in remainders.items():
        spans = quotients[tuple(found)]
        spans.append((spans.pop()[0] if spans and spans[-1][1] + 1 == first else first, last))
    return {found: tuple(spans) for found, spans in quotients.items()}


@shared_cache
def generate_numerals(ranges: Ranges, width: int, base: int = 10, fraction: bool = False) -> Expr:
    """Numerals of `width` digits. Those of a `fraction` may omit trailing zeros, but keep one digit."""
    if ranges in (((0, 0),), ((0, base**width - 1),)) and width > 1:
        digit = _make_digit_class(((0, min(ranges[0][1], base - 1)),))
        return Repeat(digit, 1 if fraction else width, width)
    if width == 1:
        return _make_digit_class(ranges)
    options = []
    for remainders, leading in split_ranges(ranges, base ** (width - 1)).items():
        rest = generate_numerals(remainders, width - 1, base, fraction)
        options.append(
            Concat(
                (
                    _make_digit_class(leading),
                    make_optional(rest) if fraction and remainders[0][0] == 0 else rest,
                )
            )
        )
    return make_choice(options)


def generate_naturals(low: int, high: int | None) -> Expr:
    """Decimal numerals without leading zeros."""
    if high is None:
        width = len(str(low))
        return make_choice([generate_naturals(low, 10**width - 1), _generate_by_width(width + 1, None)])
    options = [_make_digit_class(((0, 0),))] if low == 0 <= high else []
    low = max(low, 1)
    full_widths = []
    for width in range(len(str(low)), len(str(high)) + 1) if low <= high else ():
        minimum, maximum = 10 ** (width - 1), 10**width - 1
        if low <= minimum and maximum <= high:
            full_widths.append(width)
        else:
            options.append(generate_numerals(((max(low, minimum), min(high, maximum)),), width))
    if full_widths:
        options.append(_generate_by_width(full_widths[0], full_widths[-1]))
    return make_choice(options)


def _generate_by_width(minimum: int, maximum: int | None) -> Expr:
    return Concat(
        (
            _make_digit_class(((1, 9),)),
            Repeat(_make_digit_class(((0, 9),)), minimum - 1, maximum and maximum - 1),
        )
    )


@shared_cache
def _make_digit_class(ranges: Ranges) -> Expr:
    lower = "".join("0123456789abcdef"[low : high + 1] for low, high in ranges)
    return Chars(charsets.collect_characters(lower + lower.upper()))
