"""Parses an ECMA-262 regular expression, by code point, into expressions and assertions."""

import re
from typing import NoReturn

from grammar_engine import charsets
from grammar_engine.charsets import CharSet
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Chars, Choice, Concat, Expr, Literal, Repeat, make_concat
from grammar_engine.regex import classes
from grammar_engine.regex.assertions import ANY_CHAR, END, START, Lookaround
from grammar_engine.regex.limits import MAX_GROUP_DEPTH

_QUANTIFIER = re.compile(r"(?:([*+?])|\{(?!,?\})([0-9]*)(,?)([0-9]*)\})\??")
_PLAIN_TEXT = re.compile(r"[^\\^$.|?*+()[{\ud800-\udfff]{2,}(?![*+?{])")
_QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MAX_COUNT_DIGITS = 10
_LEADING_FLAGS = re.compile(r"\(\?([imsu]+)\)")
_GROUP_KIND = re.compile(r"\?(?:(?P<look><?[=!])|P?<[\w$]+>|(?P<on>[ims]*)(?:-(?P<off>[ims]+))?:)")
_PROPERTY = re.compile(r"\{([\w= -]+)\}|([A-Z])")
_SURROGATE_PAIR = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_HEX_ESCAPE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]{1,6})\}")
_CONTROL_ESCAPE = re.compile(r"c([A-Za-z])")
_OCTAL_ESCAPE = re.compile(r"0[0-7]{0,2}")
# `\b` is a backspace only in a class; elsewhere it is read as a boundary first.
_LETTER_ESCAPES = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}

_WORD = Chars(charsets.WORD)
_IN_LINE = Chars(classes.NOT_LINE_BREAK)
_LINE_START = Lookaround(_IN_LINE, negated=True, behind=True)
_LINE_END = Lookaround(_IN_LINE, negated=True)


def _make_word_boundary(present: bool) -> Expr:
    after_word = Concat((Lookaround(_WORD, behind=True), Lookaround(_WORD, negated=present)))
    after_other = Concat(
        (Lookaround(_WORD, negated=True, behind=True), Lookaround(_WORD, negated=not present))
    )
    return Choice((after_word, after_other))


_ASSERTION_ESCAPES = {
    "A": START,
    "Z": END,
    "z": END,
    "b": _make_word_boundary(True),
    "B": _make_word_boundary(False),
}


def parse_regex(pattern: str, disputed_spaces_match: bool | None = None) -> Expr:
    """`disputed_spaces_match` selects texts that match under any (True) or every (False) `\\s` dialect."""
    return _Parser(pattern, disputed_spaces_match).parse()


class _Parser:
    def __init__(self, pattern: str, disputed_spaces_match: bool | None) -> None:
        self.pattern = pattern
        self.disputed_spaces_match = disputed_spaces_match
        self.position = 0
        self.depth = 0
        self.flags: set[str] = set()
        self.in_lookbehind = False

    def parse(self) -> Expr:
        if flags := self._consume_pattern(_LEADING_FLAGS):
            self.flags = set(flags[1])
        expression = self._parse_alternatives()
        if self._peek_character():
            self._raise_error("unmatched ')'", self.position)
        return expression

    def _parse_alternatives(self) -> Expr:
        options = [self._parse_sequence()]
        while self._consume_character("|"):
            options.append(self._parse_sequence())
        return options[0] if len(options) == 1 else Choice(options)

    def _parse_sequence(self) -> Expr:
        items = []
        while self._peek_character() not in ("", "|", ")"):
            text = None if "i" in self.flags else self._consume_pattern(_PLAIN_TEXT)
            items.append(Literal(text[0]) if text else self._parse_quantifier(self._parse_atom()))
        return make_concat(*items)

    def _parse_quantifier(self, item: Expr) -> Expr:
        quantifier = self._consume_pattern(_QUANTIFIER)
        if quantifier is None:
            return item
        symbol, low, comma, high = quantifier.groups()
        if symbol:
            return Repeat(item, *_QUANTIFIER_BOUNDS[symbol])
        if max(len(low), len(high)) > _MAX_COUNT_DIGITS:
            self._raise_error(
                f"a repetition count has more than {_MAX_COUNT_DIGITS} digits", quantifier.start()
            )
        minimum = int(low or 0)
        maximum = int(high) if high else None if comma else minimum
        if maximum is not None and maximum < minimum:
            self._raise_error(f"the bounds of {quantifier[0]} are reversed", quantifier.start())
        return Repeat(item, minimum, maximum)

    def _parse_atom(self) -> Expr:
        start = self.position
        character = self.pattern[start]
        if character in "*+?{" and _QUANTIFIER.match(self.pattern, start):
            self._raise_error("nothing to repeat", start)
        self.position += 1
        if character == "(":
            return self._parse_group(start)
        if character == "[":
            return self._make_characters(self._parse_class(start), start)
        if character == ".":
            return ANY_CHAR if "s" in self.flags else _IN_LINE
        if character == "^":
            return _LINE_START if "m" in self.flags else START
        if character == "$":
            return self._check_lookahead(_LINE_END if "m" in self.flags else END, start)
        if character == "\\" and (assertion := _ASSERTION_ESCAPES.get(self._peek_character())):
            self.position += 1
            return assertion if assertion is START else self._check_lookahead(assertion, start)
        member = self._parse_escape(start) if character == "\\" else ord(character)
        return self._make_characters(self._fold_case(_make_charset(member)), start)

    def _make_characters(self, charset: CharSet, start: int) -> Expr:
        source = self.pattern[start : self.position]
        if self.disputed_spaces_match is None or ("\\s" in source) == ("\\S" in source):
            return Chars(charset)
        if self.disputed_spaces_match:
            return Chars(charsets.merge_ranges([*charset, *classes.DISPUTED_SPACE]))
        return Chars(charsets.intersect(charset, charsets.complement(classes.DISPUTED_SPACE)))

    def _parse_group(self, start: int) -> Expr:
        outer = self.flags, self.in_lookbehind, self.disputed_spaces_match
        look = ""
        if self._peek_character() == "?":
            kind = self._consume_pattern(_GROUP_KIND) or self._raise_error("unsupported kind of group", start)
            look = kind["look"] or ""
            self.flags = self.flags.union(kind["on"] or "").difference(kind["off"] or "")
        behind = look.startswith("<")
        self.in_lookbehind |= behind
        if look.endswith("!") and self.disputed_spaces_match is not None:
            self.disputed_spaces_match = not self.disputed_spaces_match
        self.depth += 1
        if self.depth > MAX_GROUP_DEPTH:
            self._raise_error(f"groups nest deeper than {MAX_GROUP_DEPTH}", start)
        item = self._parse_alternatives()
        if not self._consume_character(")"):
            self._raise_error("unclosed '('", start)
        self.depth -= 1
        self.flags, self.in_lookbehind, self.disputed_spaces_match = outer
        if not look:
            return item
        assertion = Lookaround(item, negated=look.endswith("!"), behind=behind)
        return assertion if behind else self._check_lookahead(assertion, start)

    def _check_lookahead(self, assertion: Expr, start: int) -> Expr:
        if self.in_lookbehind:
            self._raise_error("a lookahead inside a lookbehind is not supported", start)
        return assertion

    def _parse_class(self, start: int) -> CharSet:
        negated = self._consume_character("^")
        ranges: list[tuple[int, int]] = []
        while not self._consume_character("]"):
            member_start = self.position
            low = self._parse_class_member(start)
            if self._peek_character() != "-" or self.pattern.startswith("-]", self.position):
                ranges += _make_charset(low)
                continue
            self.position += 1
            high = self._parse_class_member(start)
            if not (isinstance(low, int) and isinstance(high, int)):
                # As in `[\w-.]`: next to a shorthand class, the hyphen is a literal.
                ranges += [*_make_charset(low), *_make_charset(ord("-")), *_make_charset(high)]
            elif low > high:
                self._raise_error("a character range is reversed", member_start)
            else:
                ranges.append((low, high))
        charset = self._fold_case(charsets.merge_ranges(ranges))
        return charsets.complement(charset) if negated else charset

    def _parse_class_member(self, class_start: int) -> int | CharSet:
        character = self._peek_character() or self._raise_error("unclosed '['", class_start)
        self.position += 1
        return self._parse_escape(self.position - 1) if character == "\\" else ord(character)

    def _parse_escape(self, start: int) -> int | CharSet:
        """Parses the text after a backslash, and returns a code point or a character set."""
        character = self._peek_character() or self._raise_error("a backslash ends the pattern", start)
        if not (character.isascii() and character.isalnum()):
            self.position += 1
            return ord(character)
        if pair := self._consume_pattern(_SURROGATE_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if digits := self._consume_pattern(_HEX_ESCAPE):
            code_point = int(digits[1] or digits[2] or digits[3], 16)
            if code_point > charsets.MAX_CODE_POINT:
                self._raise_error("a code point is above U+10FFFF", start)
            return code_point
        if control := self._consume_pattern(_CONTROL_ESCAPE):
            return ord(control[1]) % 32
        if octal := self._consume_pattern(_OCTAL_ESCAPE):
            return int(octal[0], 8)
        self.position += 1
        if character in "pP":
            charset = self._parse_property(start)
            return charset if character == "p" else charsets.complement(charset)
        if character.isdigit() or character == "k":
            self._raise_error("backreferences are not supported", start)
        member = classes.SHORTHANDS.get(character) or _LETTER_ESCAPES.get(character)
        return member or self._raise_error(f"unknown escape '\\{character}'", start)

    def _parse_property(self, start: int) -> CharSet:
        name = self._consume_pattern(_PROPERTY)
        charset = classes.get_unicode_property(name[1] or name[2]) if name else None
        return self._raise_error("unknown Unicode property", start) if charset is None else charset

    def _fold_case(self, charset: CharSet) -> CharSet:
        return classes.add_case_variants(charset) if "i" in self.flags else charset

    def _peek_character(self) -> str:
        return self.pattern[self.position : self.position + 1]

    def _consume_character(self, character: str) -> bool:
        found = self.pattern.startswith(character, self.position)
        self.position += found
        return found

    def _consume_pattern(self, token: re.Pattern[str]) -> re.Match[str] | None:
        found = token.match(self.pattern, self.position)
        if found:
            self.position = found.end()
        return found

    def _raise_error(self, reason: str, position: int) -> NoReturn:
        excerpt = self.pattern[position : position + 20]
        raise GrammarError(f"{reason} at position {position} of the regular expression, near {excerpt!r}")


def _make_charset(member: int | CharSet) -> CharSet:
    if not isinstance(member, int):
        return member
    return () if 0xD800 <= member <= 0xDFFF else ((member, member),)
