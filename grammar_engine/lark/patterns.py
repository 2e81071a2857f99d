"""Converts Python regular expressions, the dialect of Lark's terminals, to expressions.

The standard library parses them and evaluates their classes, so the dialect is exactly that of `re`.
"""

import re
import warnings
from collections.abc import Iterable
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from grammar_engine import charsets, limits
from grammar_engine.charsets import CharSet
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Chars, Choice, Expr, Literal, Repeat, make_concat
from grammar_engine.regex import classes
from grammar_engine.regex.limits import MAX_GROUP_DEPTH

_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "u": re.UNICODE, "x": re.VERBOSE}
_CLASS_OR_ESCAPE = re.compile(r"\[\^?+\]?+(?:[^\]\\]|\\.)*+\]?|\\[pP]\{[\w= -]+\}|\\.", re.DOTALL)
_ESCAPE = re.compile(r"\\([pP])\{([\w= -]+)\}|\\.", re.DOTALL)
_POSIX_CLASS = re.compile(r"(?<=.)\[:\^?[a-z]+:\]$")
_MAX_PROPERTY_COUNT = 100  # each expands to hundreds of ranges
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_NOT_NEWLINE = charsets.complement(charsets.collect_characters("\n"))
_UNSUPPORTED = {
    "ASSERT": "lookarounds",
    "ASSERT_NOT": "lookarounds",
    "FAILURE": "lookarounds",
    "AT": r"anchors and boundaries (^, $, \A, \Z, \b, \B)",
    "ATOMIC_GROUP": "atomic groups",
    "GROUPREF": "backreferences",
    "GROUPREF_EXISTS": "conditional groups",
    "POSSESSIVE_REPEAT": "possessive quantifiers",
}


class LazyRepeat(Repeat):
    """`item*?` and the like. Its meaning depends on the rest of the terminal: see `terminals`."""

    __slots__ = ()


def parse_pattern(pattern: str, flag_letters: str = "") -> Expr:
    """Raises GrammarError."""
    flags = 0
    for letter in flag_letters:
        if letter not in _FLAGS:
            raise GrammarError(f"the regular expression flag {letter!r} is not supported")
        flags |= _FLAGS[letter]
    if pattern.count("\\p{") + pattern.count("\\P{") > _MAX_PROPERTY_COUNT:
        raise GrammarError(f"a regular expression has more than {_MAX_PROPERTY_COUNT} Unicode properties")
    pattern = _CLASS_OR_ESCAPE.sub(_expand_properties, pattern)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # for `[[]` and `[a||b]`
            tree = _parser.parse(pattern, flags)
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"invalid regular expression: {getattr(error, 'msg', error)}") from None
    return _convert_sequence(tree, tree.state.flags, 0)


def _expand_properties(piece: re.Match[str]) -> str:
    """`re` lacks `\\p{...}`, which OpenAI's and llguidance's grammars may use."""
    is_class = piece[0].startswith("[")
    if is_class and _POSIX_CLASS.search(piece[0]):
        raise GrammarError("POSIX classes such as [[:alpha:]] are not supported; list the characters")

    def expand_escape(escape: re.Match[str]) -> str:
        if not escape[1]:
            return escape[0]
        charset = classes.get_unicode_property(escape[2])
        if not charset:
            raise GrammarError(f"unknown Unicode property {escape[2]!r}")
        ranges = _format_ranges(charset if escape[1] == "p" else charsets.complement(charset))
        return ranges if is_class else f"[{ranges}]"

    return _ESCAPE.sub(expand_escape, piece[0])


def _format_ranges(charset: CharSet) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in charset)


def _convert_sequence(nodes: Iterable[tuple[Any, Any]], flags: int, depth: int) -> Expr:
    if depth > 3 * MAX_GROUP_DEPTH:  # a group, its quantifier and its alternation are one node each
        raise GrammarError(f"the groups of a regular expression are nested more than {MAX_GROUP_DEPTH} deep")
    return make_concat(*(_convert_node(opcode.name, operand, flags, depth + 1) for opcode, operand in nodes))


def _convert_node(opcode: str, operand: Any, flags: int, depth: int) -> Expr:
    match opcode:
        case "LITERAL" | "NOT_LITERAL":
            charset = _fold_case(charsets.merge_ranges([(operand, operand)]), flags)
            if opcode == "NOT_LITERAL":
                return Chars(charsets.complement(charset))
            return Literal(chr(operand)) if charset == ((operand, operand),) else Chars(charset)
        case "ANY":
            return Chars(charsets.ANY if flags & re.DOTALL else _NOT_NEWLINE)
        case "IN":
            return _convert_class(tuple((member.name, value) for member, value in operand), flags)
        case "BRANCH":
            return Choice([_convert_sequence(option, flags, depth) for option in operand[1]])
        case "SUBPATTERN":
            _, added_flags, removed_flags, item = operand
            if added_flags & re.UNICODE:
                removed_flags |= re.ASCII
            return _convert_sequence(item, (flags | added_flags) & ~removed_flags, depth)
        case "MAX_REPEAT" | "MIN_REPEAT":
            minimum, maximum, item = operand
            if minimum > limits.MAX_COUNT:
                raise GrammarError(f"a repetition's count is above the limit of {limits.MAX_COUNT:,}")
            repeat_type = LazyRepeat if opcode == "MIN_REPEAT" and minimum != maximum else Repeat
            bound = None if maximum == _parser.MAXREPEAT else maximum
            return repeat_type(_convert_sequence(item, flags, depth), minimum, bound)
    raise GrammarError(f"{_UNSUPPORTED.get(opcode, opcode)} are not supported in a terminal")


@lru_cache(maxsize=256)
def _convert_class(members: tuple[tuple[str, Any], ...], flags: int) -> Chars:
    ranges, categories = [], set()
    for kind, value in members:
        if kind == "CATEGORY":
            categories.add(value.name)
        elif kind != "NEGATE":
            ranges.append(value if kind == "RANGE" else (value, value))
    ranges = list(_fold_case(charsets.merge_ranges(ranges), flags))
    for category in categories:
        ranges += _get_category(category, flags & re.ASCII)
    charset = charsets.merge_ranges(ranges)
    return Chars(charsets.complement(charset) if members[0][0] == "NEGATE" else charset)


@cache
def _get_category(name: str, flags: int) -> CharSet:
    """`name` is one of the parser's, such as CATEGORY_NOT_DIGIT."""
    runs = re.finditer(_CATEGORIES[name.rpartition("_")[2]] + "+", classes.get_all_characters(), flags)
    charset = charsets.merge_ranges((run.start(), run.end() - 1) for run in runs)
    return charsets.complement(charset) if "_NOT_" in name else charset


def _fold_case(charset: CharSet, flags: int) -> CharSet:
    return _add_case_variants(charset, flags & re.ASCII) if charset and flags & re.IGNORECASE else charset


@lru_cache(maxsize=1024)
def _add_case_variants(charset: CharSet, flags: int) -> CharSet:
    variants = re.findall(f"[{_format_ranges(charset)}]", _get_cased_characters(), flags | re.IGNORECASE)
    return charsets.merge_ranges([*charset, *charsets.collect_characters("".join(variants))])


@cache
def _get_cased_characters() -> str:
    characters = map(chr, range(classes.LAST_CASED + 1))
    return "".join(character for character in characters if character.lower() != character.upper())
