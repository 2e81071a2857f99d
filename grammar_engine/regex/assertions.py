"""Assertions (anchors and lookarounds), which occur in regular expressions but not in grammars."""

from dataclasses import dataclass

from grammar_engine import charsets
from grammar_engine.expressions import Chars, Choice, Concat, Expr, Repeat


@dataclass(slots=True, eq=False)
class Lookaround(Expr):
    """Matches the empty text where `item` follows (or precedes, if `behind`), or where it does not."""

    item: Expr
    negated: bool = False
    behind: bool = False


ANY_CHAR = Chars(charsets.ANY)
ANY_TEXT = Repeat(ANY_CHAR)
START = Lookaround(ANY_CHAR, negated=True, behind=True)
END = Lookaround(ANY_CHAR, negated=True)


def has_assertions(expression: Expr) -> bool:
    if isinstance(expression, Concat):
        return any(map(has_assertions, expression.items))
    if isinstance(expression, Choice):
        return any(map(has_assertions, expression.options))
    if isinstance(expression, Repeat):
        return has_assertions(expression.item)
    return isinstance(expression, Lookaround)


def make_full_match(expression: Expr) -> Expr:
    """An equivalent for full matches, without the leading and trailing anchors."""
    return _remove_anchor(_remove_anchor(expression, START, search=False), END, search=False)


def make_search(expression: Expr) -> Expr:
    """Matches the texts that contain a match of `expression`, without the leading and trailing anchors."""
    return _remove_anchor(_remove_anchor(expression, START, search=True), END, search=True)


def _remove_anchor(expression: Expr, anchor: Lookaround, search: bool) -> Expr:
    """Removes `anchor` from its end of each alternative. With `search`, pads alternatives without it."""
    if isinstance(expression, Choice):
        return Choice([_remove_anchor(option, anchor, search) for option in expression.options])
    if expression is anchor:
        return Concat(())
    inward = 1 if anchor is START else -1
    if isinstance(expression, Concat) and expression.items:
        outer, *inner = expression.items[::inward]
        return Concat([_remove_anchor(outer, anchor, search), *inner][::inward])
    if not search or expression is ANY_TEXT:
        return expression
    if isinstance(expression, Repeat) and not has_assertions(expression):
        # The padding matches further repetitions, so the matcher need not count them.
        if expression.minimum == 0:
            return ANY_TEXT
        expression = Repeat(expression.item, expression.minimum, expression.minimum)
    return Concat([ANY_TEXT, expression][::inward])
