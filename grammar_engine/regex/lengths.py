"""Replaces large repetition counts by a bound on the length of the whole text.

An automaton needs a state for each combination of simultaneous counts, such as a host name's length
and its label's. The matcher checks one length bound with a counter instead, at no cost in states.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from grammar_engine.expressions import NOTHING, Chars, Choice, Concat, Expr, Literal, Repeat
from grammar_engine.regex.assertions import END, Lookaround


def get_length_range(expression: Expr) -> tuple[int, float]:
    """Lower and upper bounds on the number of characters that a match consumes."""
    match expression:
        case Chars():
            return 1, 1
        case Literal():
            return len(expression.text), len(expression.text)
        case Lookaround():
            return 0, 0
        case Concat():
            ranges = [get_length_range(item) for item in expression.items]
            return sum(low for low, _ in ranges), sum(high for _, high in ranges)
        case Choice() if expression.options:
            lows, highs = zip(*map(get_length_range, expression.options), strict=True)
            return min(lows), max(highs)
        case Repeat():
            low, high = get_length_range(expression.item)
            max_count = inf if expression.maximum is None else expression.maximum
            return low * expression.minimum, high and max_count and high * max_count
    return 0, inf


def iterate_sequence(expression: Expr) -> Iterator[Expr]:
    """The items of nested concatenations, in order."""
    if isinstance(expression, Concat):
        for item in expression.items:
            yield from iterate_sequence(item)
    else:
        yield expression


def get_max_length(expression: Expr) -> int | None:
    """An upper bound on the length of a whole match. It includes lookaheads such as `(?=.{1,253}$)`."""
    bounds, consumed = [], 0.0
    for item in iterate_sequence(expression):
        if isinstance(item, Lookaround) and not item.behind and not item.negated:
            if END in list(iterate_sequence(item.item))[-1:]:
                bounds.append(consumed + get_length_range(item.item)[1])
        else:
            consumed += get_length_range(item)[1]
    bound = min([consumed, *bounds])
    return None if bound == inf else int(bound)


def remove_counts(expression: Expr, max_length: int) -> Expr:
    """An equivalent on texts of at most `max_length` characters, without the counts that they cannot reach.

    Returns `expression` itself if it has no such count.
    """
    match expression:
        case Concat(children) | Choice(children):
            rewritten = [remove_counts(child, max_length) for child in children]
            return expression if rewritten == list(children) else type(expression)(rewritten)
        case Lookaround():
            item = remove_counts(expression.item, max_length)
            return expression if item is expression.item else replace(expression, item=item)
        case Repeat(item, minimum, maximum):
            item_length = get_length_range(item)[0]
            if minimum * item_length > max_length:
                return NOTHING
            if maximum is not None and minimum < maximum > 1 and (maximum + 1) * item_length > max_length:
                maximum = None
            item = remove_counts(item, max_length)
            if item is not expression.item or maximum != expression.maximum:
                return Repeat(item, minimum, maximum)
    return expression


def find_count_thresholds(expression: Expr) -> Iterator[int]:
    """For each count in `expression`, the largest `max_length` at which `remove_counts` removes it."""
    match expression:
        case Concat(children) | Choice(children):
            for child in children:
                yield from find_count_thresholds(child)
        case Lookaround():
            yield from find_count_thresholds(expression.item)
        case Repeat(item, minimum, maximum):
            item_length = get_length_range(item)[0]
            yield minimum * item_length - 1
            if maximum is not None and minimum < maximum > 1:
                yield (maximum + 1) * item_length - 1
            yield from find_count_thresholds(item)
