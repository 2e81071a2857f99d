"""Locates the first character at which a text leaves a grammar, and the characters expected there."""

import codecs
import json
import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from grammar_engine import charsets
from grammar_engine.charsets import CharSet
from grammar_engine.errors import get_line_and_column
from grammar_engine.expressions import Chars, Literal, MemberList
from grammar_engine.matcher import Matcher
from grammar_engine.transforms.flattening import Program, unflatten_program
from grammar_engine.vocabulary import get_byte_vocabulary

_MAX_CONTINUATIONS = 8
_CONTINUATION_BYTES = 40
_MAX_LISTED = 12
_FIRST_NON_ASCII = 0x80
_JSON_ESCAPES = re.compile(r"(?:\\u[0-9A-Fa-f]{4})+")
_END = "the end of the text"
_NAMES = {" ": "a space", "\n": "a line break", "\r": "a carriage return", "\t": "a tab"}
_NAMES["\ufeff"] = "a byte-order mark"


@dataclass(frozen=True, slots=True)
class Mismatch:
    """The first character after which a text can no longer become a sentence."""

    offset: int  # in characters, from 0
    line: int  # from 1
    column: int  # in characters, from 1
    found: str  # that character, or "" if the text ends too early
    expected: CharSet  # the characters allowed at `offset`, as inclusive ranges of code points
    could_end: bool  # the text before it is a sentence
    continuations: tuple[str, ...]  # if few characters are expected: each one with its forced text

    @property
    def reason(self) -> str:
        if self.continuations:
            options = [_quote_text(text) for text in self.continuations]
        elif self.expected and self.expected[-1][1] == charsets.MAX_CODE_POINT:
            others = _format_ranges(charsets.complement(self.expected))
            options = [f"any character but {_join_alternatives(others)}" if others else "any character"]
        else:
            options = _format_ranges(self.expected)
        found = _quote_text(self.found) if self.found else _END
        return f"expected {_join_alternatives([_END] * self.could_end + options)}, but found {found}"

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.reason}"


def find_mismatch(program: Program, matcher: Matcher, text: str) -> Mismatch | None:
    """`matcher` is a new matcher of `program` on the byte vocabulary."""
    # Binary search for the first invalid character. A rejected chunk leaves the matcher unchanged.
    offset, chunk_size = 0, len(text)
    while chunk_size and offset < len(text):
        if matcher.advance_bytes(text[offset : offset + chunk_size].encode(errors="surrogatepass")):
            offset = min(offset + chunk_size, len(text))
        else:
            chunk_size //= 2
    if offset == len(text) and matcher.is_complete:
        return None
    expected = _find_next_characters(matcher, program, text[:offset])
    return Mismatch(
        offset,
        *get_line_and_column(text, offset),
        found=text[offset : offset + 1],
        expected=expected,
        could_end=matcher.is_complete,
        continuations=_find_continuations(matcher, expected),
    )


def _find_next_characters(matcher: Matcher, program: Program, before: str) -> CharSet:
    row = get_byte_vocabulary().new_bitmask()
    matcher.fill_bitmask(row)
    allowed = np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist()
    ranges = [(byte, byte) for byte in allowed if byte < _FIRST_NON_ASCII]
    if len(ranges) < len(allowed):
        for low, high in _partition_characters(program, before):
            if matcher.advance_bytes(chr(low).encode()):
                matcher.rollback(1)
                ranges.append((low, high))
    return charsets.merge_ranges(ranges)


def _partition_characters(program: Program, before: str) -> CharSet:
    """Returns non-ASCII ranges whose characters are equivalent in the grammar, so one probe decides each.

    Characters of the text `before` are separated too, since a distinct item must differ from earlier items
    in any encoding.
    """
    literal_characters = set(before).union(
        *(json.loads(f'"{escapes}"') for escapes in _JSON_ESCAPES.findall(before))
    )
    ranges = set(charsets.ANY)
    for rule in unflatten_program(program):
        if isinstance(rule.body, Literal):
            literal_characters.update(rule.body.text)
        elif isinstance(rule.body, MemberList):
            literal_characters.update(*(key for member in rule.body.members for key in member.keys))
        elif isinstance(rule.body, Chars):
            ranges.update(rule.body.charset)
    ranges.update((ord(character), ord(character)) for character in literal_characters)
    starts = sorted({max(start, _FIRST_NON_ASCII) for low, high in ranges for start in (low, high + 1)})
    return tuple((low, end - 1) for low, end in pairwise(starts) if not 0xD800 <= low <= 0xDFFF)


def _find_continuations(matcher: Matcher, expected: CharSet) -> tuple[str, ...]:
    if sum(high - low + 1 for low, high in expected) > _MAX_CONTINUATIONS:
        return ()
    texts = []
    for first in (chr(code) for low, high in expected for code in range(low, high + 1)):
        matcher.advance_bytes(first.encode())
        texts.append(first + codecs.utf_8_decode(matcher.forced_bytes(_CONTINUATION_BYTES))[0])
        matcher.rollback(1)
    return tuple(texts)


def _quote_text(text: str) -> str:
    if text in _NAMES:
        return _NAMES[text]
    return f"U+{ord(text):04X}" if len(text) == 1 and not text.isprintable() else repr(text)


def _format_ranges(charset: CharSet) -> list[str]:
    descriptions = []
    for low, high in charset:
        ends = [_quote_text(chr(code)) for code in dict.fromkeys((low, high))]
        descriptions += [" to ".join(ends)] if high - low > 1 else ends
    if len(descriptions) > _MAX_LISTED:
        descriptions[_MAX_LISTED - 1 :] = [f"{len(descriptions) - _MAX_LISTED + 1} more"]
    return descriptions


def _join_alternatives(options: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))
