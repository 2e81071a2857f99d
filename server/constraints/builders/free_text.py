"""Automata for unconstrained text that excludes given strings."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile

from grammar_engine.expressions import Automaton, Concat, Expr, Literal, make_choice
from grammar_engine.regex import ANY_TEXT, subtract_expression


def match_any_of(words: Iterable[str]) -> Expr:
    """Builds a trie, so that an automaton tracks hundreds of strings at the cost of one."""
    by_first = defaultdict(list)
    for word in words:
        by_first[word[:1]].append(word)
    options: list[Expr] = []
    for group in by_first.values():
        shared_columns = takewhile(lambda column: len(set(column)) == 1, zip(*group, strict=False))
        prefix = "".join(column[0] for column in shared_columns)
        suffixes = [word[len(prefix) :] for word in group]
        options.append(
            Concat((Literal(prefix), match_any_of(suffixes))) if any(suffixes) else Literal(prefix)
        )
    return make_choice(options)


def match_containing(part: Expr) -> Expr:
    return Concat((ANY_TEXT, part, ANY_TEXT))


def match_excluding(forbidden: Expr) -> Automaton:
    return subtract_expression(ANY_TEXT, match_containing(forbidden))


def find_overlaps(words: Collection[str], following: str) -> frozenset[str]:
    """Returns the prefixes of `words` that `following` could complete. Preceding text must not end in one."""
    return frozenset(
        word[:offset]
        for word in words
        for offset in range(1, len(word))
        if following.startswith(word[offset : offset + len(following)])
    )


def match_preceding_text(forbidden: Expr, endings: Collection[str]) -> Automaton:
    """The texts without `forbidden` that have none of `endings`."""
    return subtract_expression(
        ANY_TEXT, make_choice([match_containing(forbidden), Concat((ANY_TEXT, match_any_of(endings)))])
    )


def match_through(word: str) -> Expr:
    """The texts that end with their first `word`."""
    return Concat((match_preceding_text(Literal(word), find_overlaps([word], word)), Literal(word)))
