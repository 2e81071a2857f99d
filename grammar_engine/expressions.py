"""The typed intermediate representation of GBNF, regular expressions and schemas.

Expressions form a graph and compare by identity. An object that is referenced several times is compiled
once, so share it instead of building it twice. Only a `Rule` may close a cycle.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grammar_engine.charsets import CharSet

__all__ = [
    "EMPTY",
    "NOTHING",
    "Automaton",
    "ByteRange",
    "Chars",
    "Choice",
    "Concat",
    "Distinct",
    "Expr",
    "Lexeme",
    "Literal",
    "Member",
    "MemberList",
    "NonEmpty",
    "Repeat",
    "Rule",
    "Subset",
    "TokenSet",
    "TokenTerminal",
    "Unordered",
    "make_choice",
    "make_concat",
    "make_optional",
]


class Expr:
    __slots__ = ()


@dataclass(slots=True, eq=False)
class Literal(Expr):
    text: str


@dataclass(slots=True, eq=False)
class Chars(Expr):
    """One character out of a set."""

    charset: CharSet


@dataclass(slots=True, eq=False)
class Concat(Expr):
    items: Sequence[Expr]


@dataclass(slots=True, eq=False)
class Choice(Expr):
    options: Sequence[Expr]


@dataclass(slots=True, eq=False)
class Repeat(Expr):
    """`item{minimum,maximum}`, matched with a counter, so the cost is independent of the bounds."""

    item: Expr
    minimum: int = 0
    maximum: int | None = None


NOTHING = Choice(())
EMPTY = Concat(())


@dataclass(slots=True, eq=False)
class Rule(Expr):
    """A named expression. Set `body` afterwards to make it recursive.

    The name is only for printing, where it is made legal and unique.
    """

    name: str
    body: Expr = field(default=NOTHING, repr=False)


@dataclass(slots=True, eq=False)
class Lexeme(Expr):
    """Matches `item`, which must not be recursive, and has its own lexeme masks.

    They are cached by content and shared by all grammars. Wrap expressions that allow many tokens and recur
    in other grammars: a string with its quotes, a number, whitespace.
    """

    item: Expr
    # The flat form of `item`, kept so that a shared lexeme is flattened once.
    flattened: Any = field(default=None, init=False, repr=False)


@dataclass(slots=True, eq=False)
class Distinct(Expr):
    """`item after (separator item after)*`, with `minimum` (1 or more) to `maximum` items.

    The items are JSON values that differ from each other and are no sentences of `excluded`. Escapes,
    whitespace, trailing zeros and the sign of zero make no difference. Exponents and the order of keys
    do, so `item` must not let those vary. There must be at least `minimum` such values.
    Neither `item`, `excluded` nor a `Lexeme` may hold a `Distinct`.
    """

    item: Expr
    after: Expr = EMPTY
    separator: Expr = EMPTY
    excluded: Expr = NOTHING
    minimum: int = 1
    maximum: int | None = None


class Member(NamedTuple):
    """One of `keys`, which are the encodings of one key, then `value`, which must not be nullable."""

    keys: Sequence[str]
    value: Expr
    position: int  # in the declared order of all members of the `Unordered`


@dataclass(slots=True, eq=False)
class MemberList(Expr):
    """The members that a `Subset` selects from, sorted by position. No key may be a prefix of another."""

    members: Sequence[Member]
    is_ordered: bool = False


@dataclass(slots=True, eq=False)
class Subset(Expr):
    """In the body of an `Unordered`: `minimum` to `maximum` different members of a `MemberList`."""

    members: Expr
    minimum: int = 0
    maximum: int | None = None


@dataclass(slots=True, eq=False)
class Unordered(Expr):
    """The members of a sentence of `body` in any order, with `separator` between them and `terminator` after.

    It matches the empty text if `body` does. `body` combines `Subset` and `Distinct` leaves with `Concat`,
    `Choice` and `make_optional`; its parts are not used outside the rule that holds it. A member list, or the
    items of a `Distinct`, may occur in only one item of each `Concat`. A `Distinct` has the same `separator`,
    which is not nullable, and excludes finitely many items.

    Members of ordered lists keep the order of their positions. Unless an ordered `Subset` is the whole
    `body`, it needs all its members, and every sentence of `body` has those positions in ascending order.
    """

    body: Expr
    separator: Expr
    terminator: Expr = EMPTY


@dataclass(slots=True, eq=False)
class Automaton(Expr):
    """The paths from state 0 to an accepting state that take `minimum` to `maximum` edges.

    `edges[state]` lists (label, target state). A label must match something, but not the empty text,
    and must not be recursive. Edges are counted as in `Repeat`. Dead ends are allowed and never entered.
    """

    edges: Sequence[Sequence[tuple[Expr, int]]]
    accepting: Collection[int]
    minimum: int = 0
    maximum: int | None = None


@dataclass(slots=True, eq=False)
class NonEmpty(Expr):
    """The sentences of `item` but the empty one. Removing left recursion needs it."""

    item: Expr


@dataclass(slots=True, eq=False)
class TokenTerminal(Expr):
    """One token, in GBNF syntax: `<think>`, `<[7,10-12]>`, or either after `!` for any other token."""

    source: str


@dataclass(slots=True, eq=False)
class TokenSet(Expr):
    """One token of a bitmask: the result of resolving a `TokenTerminal` against a vocabulary."""

    words: Sequence[int]


@dataclass(slots=True, eq=False)
class ByteRange(Expr):
    """One raw byte, to finish a character that the token of a `TokenSet` began."""

    low: int
    high: int


def make_concat(*items: Expr) -> Expr:
    return items[0] if len(items) == 1 else Concat(items)


def make_choice(options: Iterable[Expr]) -> Expr:
    productive = [option for option in options if option is not NOTHING]
    if not productive:
        return NOTHING
    return productive[0] if len(productive) == 1 else Choice(productive)


def make_optional(item: Expr) -> Expr:
    return Repeat(item, 0, 1)
