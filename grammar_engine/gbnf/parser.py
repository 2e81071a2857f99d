"""Parses GBNF text into expressions."""

import re
from collections import Counter
from difflib import get_close_matches
from typing import NoReturn

from grammar_engine import charsets, limits
from grammar_engine.charsets import CharSet
from grammar_engine.errors import GbnfError, GrammarError, get_line_and_column
from grammar_engine.expressions import (
    EMPTY,
    Chars,
    Choice,
    Expr,
    Literal,
    Repeat,
    Rule,
    TokenTerminal,
    make_concat,
)
from grammar_engine.gbnf.token_terminals import TOKEN_TERMINAL, parse_id_ranges
from grammar_engine.transforms.tail_recursion import remove_tail_recursion

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SPACE_IN_LINE = re.compile(r"(?:[ \t\r]+|#[^\r\n]*)*+")
_SPACE = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_QUOTED_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"?|\[(?:[^]\\]|\\.)*+\]?|#[^\r\n]*')
_DEFINITION = re.compile(rf"{_NAME.pattern}+[ \t]*::=")
_PLAIN_TEXT = re.compile(r'[^"\\\ud800-\udfff]+')
_PLAIN_LITERAL = re.compile(f'"{_PLAIN_TEXT.pattern}+"')
_BOUNDS = re.compile(r"\{\s*([0-9]*)\s*(,?)\s*([0-9]*)\s*\}")
_HEX = re.compile(r"[0-9A-Fa-f]+")

_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONTROL_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_CLASS_ESCAPES = {"d": charsets.DIGIT, "w": charsets.WORD, "s": charsets.ASCII_SPACE}
_CLASS_ESCAPES |= {letter.upper(): charsets.complement(members) for letter, members in _CLASS_ESCAPES.items()}
_EXCERPT_LENGTH = 40
_MAX_BOUND_DIGITS = 30


class GbnfParser:
    def __init__(self, text: str) -> None:
        if len(text) > limits.MAX_GBNF_CHARACTERS:
            raise GrammarError(f"the grammar is longer than {limits.MAX_GBNF_CHARACTERS:,} characters")
        self.text = text.removeprefix("\ufeff")
        # A raw CR in a literal or class is significant, unless the line endings between rules are CRLF too.
        if "\r\n" in text and "\r\n" in _QUOTED_OR_COMMENT.sub("", text):
            self.text = self.text.replace("\r\n", "\n")
        self.position = 0
        self.rules: dict[str, Rule] = {}
        self.defined_at: dict[str, int] = {}
        self.first_used_at: dict[str, int] = {}
        self.uses: Counter[str] = Counter()
        self.token_terminals: set[str] = set()
        self.symbol_count = 0

    def raise_error(self, reason: str, position: int | None = None) -> NoReturn:
        position = self.position if position is None else position
        line, column = get_line_and_column(self.text, position)
        excerpt = self.text[position : position + _EXCERPT_LENGTH].partition("\n")[0]
        end = "the end of the grammar" if position >= len(self.text) else "the end of the line"
        raise GbnfError(f"{reason}, at {repr(excerpt) if excerpt else end}", line, column)

    def _peek_character(self) -> str:
        return self.text[self.position : self.position + 1]

    def _consume_pattern(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.position)
        if match is None:
            return ""
        self.position = match.end()
        return match.group()

    def _get_rule(self, name: str) -> Rule:
        if name not in self.rules:
            self.rules[name] = Rule(name)
        return self.rules[name]

    def parse(self) -> Rule:
        self._consume_pattern(_SPACE)
        while self._peek_character():
            start = self.position
            try:
                self._parse_definition()
            except RecursionError:  # repetitions on each of many groups add up to more than the limit
                self.raise_error("this rule is nested too deeply", start)
            self._consume_pattern(_SPACE)
        for name, position in self.first_used_at.items():
            if name not in self.defined_at:
                similar = get_close_matches(name[:_EXCERPT_LENGTH], self.defined_at, 1)
                hint = f" (did you mean {similar[0]!r}?)" if similar else ""
                self.raise_error(f"the rule {name!r} is not defined{hint}", position)
        if "root" not in self.rules:
            self.raise_error("the grammar has no rule named 'root'", 0)
        return self.rules["root"]

    def _parse_definition(self) -> None:
        start = self.position
        name = self._consume_pattern(_NAME) or self.raise_error("expected a rule name")
        self._consume_pattern(_SPACE)
        if not self.text.startswith("::=", self.position):
            self.raise_error(f"expected '::=' after the rule name {name!r}")
        self.position += len("::=")
        rule, uses_before = self._get_rule(name), self.uses[name]
        body = self._parse_alternatives(0)
        if name in self.defined_at and not _adds_alternatives(rule.body, body):
            line, _ = get_line_and_column(self.text, self.defined_at[name])
            self.raise_error(f"the rule {name!r} is already defined on line {line}", start)
        self.defined_at[name], rule.body = start, body
        if self.uses[name] > uses_before:
            rule.body = remove_tail_recursion(rule)
        if self._peek_character() not in ("", "\n") and not _DEFINITION.match(self.text, self.position):
            self.raise_error(f"unexpected {self._peek_character()!r} in the rule {name!r}")

    def _parse_alternatives(self, depth: int) -> Expr:
        options = [self._parse_sequence(depth)]
        while True:
            end = self.position
            self._consume_pattern(_SPACE)
            if self._peek_character() != "|":
                self.position = end
                return options[0] if len(options) == 1 else Choice(options)
            self.position += 1
            options.append(self._parse_sequence(depth))

    def _parse_sequence(self, depth: int) -> Expr:
        """Outside parentheses, a line break ends a sequence unless it comes before the first item."""
        space = _SPACE if depth else _SPACE_IN_LINE
        items = []
        self._consume_pattern(_SPACE)
        while (item := self._parse_item(depth)) is not None:
            self._consume_pattern(space)
            repetitions = 0
            while bounds := self._parse_bounds():
                repetitions += 1
                self._check_depth(depth + repetitions)
                item = Repeat(item, *bounds)
                self._consume_pattern(space)
            items.append(item)
            self._count_symbols(1 + repetitions)
        return make_concat(*items) if items else EMPTY

    def _count_symbols(self, count: int) -> None:
        """An early size check. Flattening counts exactly, but takes seconds and 1 GB on a huge grammar."""
        self.symbol_count += count
        if self.symbol_count > limits.MAX_GRAMMAR_SIZE:
            self.raise_error(f"the grammar is too large: it may have {limits.MAX_GRAMMAR_SIZE:,} symbols")

    def _check_depth(self, depth: int) -> None:
        if depth > limits.MAX_GBNF_NESTING:
            self.raise_error(f"groups and repetitions are nested more than {limits.MAX_GBNF_NESTING} deep")

    def _parse_item(self, depth: int) -> Expr | None:
        start, first = self.position, self._peek_character()
        if first == '"':
            return self._parse_literal()
        if first == "[":
            return self._parse_character_class()
        if first == "\\":
            return _make_terminal(self._parse_character())
        if first in ("<", "!"):
            return self._parse_token_terminal()
        if first == ".":
            self.position += 1
            return Chars(charsets.ANY)
        if first == "(":
            self._check_depth(depth + 1)
            self.position += 1
            group = self._parse_alternatives(depth + 1)
            if not self._peek_character() or _DEFINITION.match(self.text, self.position):
                self.raise_error("this '(' is never closed", start)
            if self._peek_character() != ")":
                self.raise_error(f"unexpected {self._peek_character()!r} in a group")
            self.position += 1
            return group
        if _DEFINITION.match(self.text, start) or not (name := self._consume_pattern(_NAME)):
            return None
        self.first_used_at.setdefault(name, start)
        self.uses[name] += 1
        return self._get_rule(name)

    def _parse_bounds(self) -> tuple[int, int | None] | None:
        if (first := self._peek_character()) in _OPERATORS:
            self.position += 1
            return _OPERATORS[first]
        if first != "{":
            return None
        match = _BOUNDS.match(self.text, self.position)
        low, comma, high = match.groups() if match else ("", "", "")
        if not match or not (low or high) or (high and not comma):
            self.raise_error("expected a repetition such as {2}, {2,}, {,5} or {2,5}")
        if max(len(low), len(high)) > _MAX_BOUND_DIGITS or int(low or 0) > limits.MAX_COUNT:
            self.raise_error(f"a repetition's count is above the limit of {limits.MAX_COUNT:,}")
        minimum = int(low or 0)
        maximum = int(high) if high else None if comma else minimum
        if maximum is not None and maximum < minimum:
            self.raise_error(f"the repetition's maximum {maximum} is below its minimum {minimum}")
        self.position = match.end()
        return minimum, maximum

    def _parse_token_terminal(self) -> Expr:
        start = self.position
        source = self._consume_pattern(TOKEN_TERMINAL) or self.raise_error(
            "expected a token such as <think>, <[42]> or !<[42]>"
        )
        try:
            parse_id_ranges(source)
        except GrammarError as error:
            self.raise_error(str(error), start)
        self.token_terminals.add(source)
        if len(self.token_terminals) > limits.MAX_TOKEN_TERMINALS:
            self.raise_error(
                f"there are more than {limits.MAX_TOKEN_TERMINALS} different token terminals", start
            )
        return TokenTerminal(source)

    def _parse_literal(self) -> Expr:
        if plain := self._consume_pattern(_PLAIN_LITERAL):
            return Literal(plain[1:-1])
        start = self.position
        self.position += 1
        items: list[Expr] = []
        pieces: list[str] = []
        while self._peek_character() != '"':
            if not self._peek_character():
                self.raise_error("this string is never closed", start)
            piece = self._consume_pattern(_PLAIN_TEXT) or self._parse_character()
            if isinstance(piece, str):
                pieces.append(piece)
            else:
                items += [Literal("".join(pieces)), Chars(piece)]
                pieces = []
        self.position += 1
        return make_concat(*items, Literal("".join(pieces)))

    def _parse_character_class(self) -> Expr:
        start = self.position
        negated = self.text.startswith("[^", start)
        self.position += 2 if negated else 1
        ranges: list[tuple[int, int]] = []
        while self._peek_character() != "]":
            if not self._peek_character():
                self.raise_error("this character class is never closed", start)
            member_start = self.position
            low = high = self._parse_character(in_class=True)
            if not isinstance(low, str):
                ranges += low
                continue
            if self._peek_character() == "-" and self.text[self.position + 1 : self.position + 2] not in (
                "]",
                "",
            ):
                self.position += 1
                high = self._parse_character(in_class=True)
            if not isinstance(high, str):
                self.raise_error("a range cannot end in a class such as \\d", member_start)
            if low <= high:
                ranges.append((ord(low), ord(high)))
            elif low.isalnum() and high.isalnum():
                # Between other characters it matches nothing, as in llama.cpp: published grammars have some.
                self.raise_error("this range is reversed", member_start)
        self.position += 1
        members = charsets.merge_ranges(ranges)
        return _make_terminal(charsets.complement(members) if negated else members)

    def _parse_character(self, in_class: bool = False) -> str | CharSet:
        """One character, escaped or not, or the set of an escape such as \\d."""
        start, character = self.position, self._peek_character()
        self.position += 1
        if character == "\\":
            letter = self._peek_character()
            self.position += 1
            if letter in _CLASS_ESCAPES:
                return _CLASS_ESCAPES[letter]
            if letter in _HEX_DIGITS:
                character = self._parse_hex_character(_HEX_DIGITS[letter], start)
            elif letter in _CONTROL_ESCAPES:
                character = _CONTROL_ESCAPES[letter]
            elif " " <= letter <= "~" and not letter.isalnum():
                character = letter
            else:
                self.raise_error("unknown escape", start)
        # A range such as [^\uD800-\uDFFF] may name surrogates, though they never match.
        if "\ud800" <= character <= "\udfff" and not in_class:
            self.raise_error("a surrogate is not a character; write the code point as \\UXXXXXXXX", start)
        return character

    def _parse_hex_character(self, digit_count: int, start: int) -> str:
        digits = self.text[self.position : self.position + digit_count]
        if len(digits) < digit_count or not _HEX.fullmatch(digits):
            self.raise_error(f"this escape needs {digit_count} hexadecimal digits", start)
        if int(digits, 16) > charsets.MAX_CODE_POINT:
            self.raise_error("this escape is above U+10FFFF", start)
        self.position += digit_count
        return chr(int(digits, 16))


def _make_terminal(piece: str | CharSet) -> Expr:
    if isinstance(piece, str):
        return Literal(piece)
    return Literal(chr(piece[0][0])) if len(piece) == 1 and piece[0][0] == piece[0][1] else Chars(piece)


def _adds_alternatives(first: Expr, second: Expr) -> bool:
    """Such a redefinition means the same whether it replaces the first, as in llama.cpp, or extends it."""
    old, new = (
        set(map(repr, body.options if isinstance(body, Choice) else [body])) for body in (first, second)
    )
    return old < new
