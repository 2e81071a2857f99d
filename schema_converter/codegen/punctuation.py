"""JSON's brackets, commas and colons, with the whitespace that each style allows."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from grammar_engine.expressions import (
    EMPTY,
    NOTHING,
    Choice,
    Concat,
    Expr,
    Lexeme,
    Literal,
    Repeat,
    Rule,
    Unordered,
    make_optional,
)
from grammar_engine.regex import regex_to_expression

_MAX_INDENT = 128
_MAX_UNORDERED = 4


class Elements(NamedTuple):
    """The rest of an array or an object."""

    # One or more items or members, with commas between them.
    non_empty: Expr
    is_nullable: bool


class Punctuation:
    def __init__(self, inside_brackets: Expr, after_comma: Expr, after_colon: Expr) -> None:
        self.comma = _append_whitespace(",", after_comma)
        self.colon = _append_whitespace(":", after_colon)
        self._padding = inside_brackets
        self._opening_brackets = {
            brackets: _append_whitespace(brackets[0], inside_brackets) for brackets in ("[]", "{}")
        }
        self._closing_brackets = {brackets: Literal(brackets[1]) for brackets in ("[]", "{}")}

    def enclose_elements(self, brackets: str, elements: Elements) -> Expr:
        opening, closing = self._opening_brackets[brackets], self._closing_brackets[brackets]
        if elements.non_empty is NOTHING:
            return Concat((opening, closing)) if elements.is_nullable else NOTHING
        if elements.is_nullable:
            return Concat((opening, make_optional(Concat((elements.non_empty, self._padding))), closing))
        return Concat((opening, elements.non_empty, self._padding, closing))

    def enclose_unordered(self, body: Expr) -> Expr:
        if body is NOTHING:
            return NOTHING
        return Concat(
            (
                self._opening_brackets["{}"],
                Unordered(body, self.comma, self._padding),
                self._closing_brackets["{}"],
            )
        )

    def prepend_comma(self, elements: Elements) -> Expr:
        """Returns `elements` with a leading comma, for use after an earlier element."""
        if elements.non_empty is NOTHING:
            return EMPTY if elements.is_nullable else NOTHING
        return (
            self.make_optional_tail(elements.non_empty)
            if elements.is_nullable
            else Concat((self.comma, elements.non_empty))
        )

    def make_optional_tail(self, more: Expr) -> Expr:
        return Repeat(Concat((self.comma, more)), 0, 1)

    def join_in_order(self, elements: Sequence[tuple[tuple[Expr, ...], bool]]) -> Elements:
        """Each element is (parts, is_required). The expressions of later elements are shared, not copied."""
        tail: Expr = NOTHING
        may_end = True
        for parts, is_required in reversed(elements):
            if tail is NOTHING:
                element: Expr = Concat(parts) if may_end and NOTHING not in parts else NOTHING
            elif may_end:
                element = Concat((*parts, self.make_optional_tail(tail)))
            else:
                element = Concat((*parts, self.comma, tail))
            if is_required:
                tail, may_end = element, False
            elif NOTHING not in parts:
                tail = element if tail is NOTHING else Choice((element, tail))
        return Elements(tail, may_end)

    def join_in_any_order(self, elements: Sequence[Expr]) -> Expr:
        """One or more elements, each at most once. More than `_MAX_UNORDERED` keep their order."""
        if len(elements) > _MAX_UNORDERED:
            return self.join_in_order([((element,), False) for element in elements]).non_empty

        @cache
        def join_subset(unused: tuple[Expr, ...]) -> Expr:
            if len(unused) == 1:
                return unused[0]
            rests = (join_subset(unused[:index] + unused[index + 1 :]) for index in range(len(unused)))
            return Choice(
                [
                    Concat((element, self.make_optional_tail(rest)))
                    for element, rest in zip(unused, rests, strict=True)
                ]
            )

        return join_subset(tuple(elements))

    def repeat_element(self, element: Expr, minimum: int, maximum: int | None) -> Elements:
        minimum = max(minimum, 0)
        if element is NOTHING or (maximum is not None and maximum < max(minimum, 1)):
            return Elements(NOTHING, minimum == 0)
        more = Repeat(Concat((self.comma, element)), max(minimum - 1, 0), maximum and maximum - 1)
        return Elements(element if maximum == 1 else Concat((element, more)), minimum == 0)


def _append_whitespace(punctuator: str, whitespace: Expr) -> Expr:
    return Literal(punctuator) if whitespace is EMPTY else Concat((Literal(punctuator), whitespace))


_SPACE = make_optional(Literal(" "))
_FLEXIBLE = Rule("ws", Lexeme(regex_to_expression(rf"(?: |\n[ \t]{{0,{_MAX_INDENT}}})?")))

STYLES = {
    "compact": Punctuation(EMPTY, EMPTY, EMPTY),
    "single_line": Punctuation(EMPTY, _SPACE, _SPACE),
    "flexible": Punctuation(_FLEXIBLE, _FLEXIBLE, _SPACE),
}
