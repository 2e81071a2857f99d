"""Parses a Lark grammar into expressions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NoReturn

from grammar_engine import charsets, limits
from grammar_engine.errors import GrammarError, LarkError, get_line_and_column
from grammar_engine.expressions import Chars, Choice, Concat, Expr, Literal, Repeat, Rule, make_concat
from grammar_engine.lark.common import COMMON_TERMINALS
from grammar_engine.lark.lexer import Token, decode_string, iterate_tokens
from grammar_engine.lark.limits import MAX_LARK_CHARACTERS, MAX_LARK_NESTING
from grammar_engine.lark.patterns import parse_pattern
from grammar_engine.lark.terminals import IgnoredText, TerminalExpander
from grammar_engine.transforms.tail_recursion import remove_tail_recursion

_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_ATOM_KINDS = {"name", "string", "regex", *_CLOSING_BRACKETS}
_TEMPLATE_REASON = "templates are not supported"
_REASONS_BY_KIND = {
    '"': "this string is never closed",
    "'": "a string needs double quotes",
    "/": "this regular expression is never closed",
    "<": "special tokens are not supported in Lark; use GBNF's token terminals",
    "&": "the intersection of terminals is not supported",
    "::=": "'::=' is GBNF; a Lark definition uses ':'",
}
_EXCERPT_LENGTH = 40


class LarkParser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LARK_CHARACTERS:
            raise GrammarError(f"the grammar is longer than {MAX_LARK_CHARACTERS:,} characters")
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        self._tokens = iterate_tokens(self._text)
        self._token = next(self._tokens)
        self._depth = 0  # of brackets
        self._is_in_terminal = False
        self._symbols: dict[str, Rule] = {}  # rules and named terminals
        self._last_use_offsets: dict[str, int] = {}
        self._imports: dict[str, str] = {}
        self._ignored: list[tuple[Expr, int]] = []
        # The terminals that rules use, by source text. Their bodies are completed after the last line.
        self._used_terminals: dict[str, tuple[Rule, int]] = {}
        self._first_use_offsets: dict[str, int] = {}
        self.definition_offsets: dict[str, int] = {}

    def raise_error(self, reason: str, offset: int) -> NoReturn:
        excerpt = self._text[offset : offset + _EXCERPT_LENGTH].partition("\n")[0]
        end = "the end of the grammar" if offset >= len(self._text) else "the end of the line"
        location = get_line_and_column(self._text, offset)
        raise LarkError(f"{reason}, at {repr(excerpt) if excerpt else end}", *location) from None

    @contextmanager
    def _locate_errors(self, offset: int) -> Iterator[None]:
        try:
            yield
        except LarkError:
            raise
        except GrammarError as error:
            self.raise_error(str(error), offset)
        except RecursionError:
            self.raise_error("this is nested too deeply", offset)

    def _advance_token(self) -> Token:
        token, self._token = self._token, next(self._tokens)
        while self._depth and self._token.kind == "newline":
            self._token = next(self._tokens)
        return token

    def _accept_token(self, kind: str) -> Token | None:
        return self._advance_token() if self._token.kind == kind else None

    def _expect_token(self, kind: str, description: str) -> Token:
        return self._accept_token(kind) or self._reject_token(f"expected {description}")

    def _reject_token(self, default_reason: str) -> NoReturn:
        token = self._token
        if token.kind == "directive" and token.text not in ("%import", "%ignore"):
            self.raise_error(f"{token.text[:_EXCERPT_LENGTH]} is not supported", token.offset)
        self.raise_error(_REASONS_BY_KIND.get(token.kind, default_reason), token.offset)

    def parse(self) -> Expr:
        while self._token.kind != "end":
            if not self._accept_token("newline"):
                with self._locate_errors(self._token.offset):
                    self._parse_statement()
                self._expect_token("newline", "the end of the line")
        for name, offset in self._first_use_offsets.items():
            if name not in self.definition_offsets:
                self.raise_error(f"{name!r} is not defined{self._suggest_definition(name)}", offset)
        if "start" not in self.definition_offsets:
            self.raise_error("the grammar has no rule named 'start'", 0)
        return self._complete_terminals()

    def _suggest_definition(self, name: str) -> str:
        if name in COMMON_TERMINALS:
            return f" (add '%import common.{name}')"
        similar = get_close_matches(name[:_EXCERPT_LENGTH], self.definition_offsets, 1)
        return f" (did you mean {similar[0]!r}?)" if similar else ""

    def _complete_terminals(self) -> Expr:
        expander = TerminalExpander()
        ignored_terminals, ignored = [], None
        for body, offset in self._ignored:
            with self._locate_errors(offset):
                ignored_terminals.append(expander.expand_terminal(body))
        if ignored_terminals:
            with self._locate_errors(self._ignored[0][1]):
                ignored = IgnoredText(ignored_terminals)
        for source, (terminal, offset) in self._used_terminals.items():
            with self._locate_errors(self.definition_offsets.get(source, offset)):
                body = expander.expand_terminal(terminal.body)
                terminal.body = ignored.prepend_to(body) if ignored else body
        start = self._symbols["start"]
        return Concat((start, ignored.optional_sequence)) if ignored else start

    def _parse_statement(self) -> None:
        if self._token.text == "%import":
            self._parse_import()
        elif self._token.text == "%ignore":
            offset = self._advance_token().offset
            if self._token.kind not in _ATOM_KINDS:
                self._reject_token("expected a terminal after %ignore")
            self._is_in_terminal = True
            self._ignored.append((self._parse_alternatives(), offset))
        else:
            self._parse_definition()

    def _parse_definition(self) -> None:
        # Prefixes, priorities and aliases affect only the parse tree.
        while self._token.kind in ("?", "!"):
            self._advance_token()
        name = self._expect_token("name", "the name of a rule or terminal")
        if self._token.kind == "{":
            self._reject_token(_TEMPLATE_REASON)
        if self._token.kind == "[":
            self._reject_token("rule options such as [lazy] are not supported")
        if self._accept_token("."):
            self._expect_token("number", "a priority")
        self._expect_token(":", f"':' after {name.text!r}")
        self._is_in_terminal = self._is_terminal_name(name)
        symbol = self._define_symbol(name)
        symbol.body = self._parse_alternatives()
        if not self._is_in_terminal and self._last_use_offsets.get(name.text, -1) > name.offset:
            symbol.body = remove_tail_recursion(symbol)

    def _is_terminal_name(self, name: Token) -> bool:
        if not (name.text.isupper() or name.text.islower()):
            self.raise_error("a name is lowercase for a rule, or uppercase for a terminal", name.offset)
        return name.text.isupper()

    def _define_symbol(self, name: Token) -> Rule:
        if name.text in self.definition_offsets:
            line, _ = get_line_and_column(self._text, self.definition_offsets[name.text])
            self.raise_error(f"{name.text!r} is already defined on line {line}", name.offset)
        self.definition_offsets[name.text] = name.offset
        return self._symbols.setdefault(name.text, Rule(name.text))

    def _parse_import(self) -> None:
        self._advance_token()
        if self._token.text != "common":
            self._reject_token("only the terminals of 'common' can be imported")
        self._advance_token()
        if self._accept_token("("):
            while True:
                name = self._expect_token("name", "the name of a terminal")
                self._import_terminal(name, name)
                if not self._accept_token(","):
                    break
            self._expect_token(")", "',' or ')'")
        else:
            self._expect_token(".", "'.NAME' or '(NAME, ...)' after 'common'")
            name = self._expect_token("name", "the name of a terminal")
            alias = self._expect_token("name", "a name after '->'") if self._accept_token("->") else name
            self._import_terminal(name, alias)

    def _import_terminal(self, name: Token, alias: Token) -> None:
        if name.text not in COMMON_TERMINALS:
            self.raise_error(f"'common' has no terminal {name.text!r}", name.offset)
        if not self._is_terminal_name(alias):
            self.raise_error("the name of a terminal must be uppercase", alias.offset)
        if self._imports.get(alias.text) != name.text:
            self._define_symbol(alias).body = parse_pattern(COMMON_TERMINALS[name.text])
            self._imports[alias.text] = name.text

    def _parse_alternatives(self) -> Expr:
        options = [self._parse_sequence()]
        while self._accept_token("|"):
            options.append(self._parse_sequence())
        return options[0] if len(options) == 1 else Choice(options)

    def _parse_sequence(self) -> Expr:
        items = []
        while self._token.kind in _ATOM_KINDS:
            items.append(self._parse_repetition(self._parse_atom()))
        if not self._is_in_terminal and self._accept_token("->"):
            self._expect_token("name", "an alias after '->'")
        return make_concat(*items)

    def _parse_repetition(self, item: Expr) -> Expr:
        offset = self._token.offset
        maximum: int | None
        if self._token.kind in _OPERATORS:
            return Repeat(item, *_OPERATORS[self._advance_token().kind])
        if self._accept_token("~"):
            minimum = self._parse_count()
            maximum = self._parse_count() if self._accept_token("..") else minimum
        elif self._accept_token("{"):  # llguidance's syntax
            if self._token.kind in _ATOM_KINDS:
                self.raise_error(_TEMPLATE_REASON, offset)
            minimum = maximum = 0 if self._token.kind == "," else self._parse_count()
            if self._accept_token(","):
                maximum = None if self._token.kind == "}" else self._parse_count()
            self._expect_token("}", "'}'")
        else:
            return item
        if maximum is not None and maximum < minimum:
            self.raise_error(f"the repetition's maximum {maximum} is below its minimum {minimum}", offset)
        return Repeat(item, minimum, maximum)

    def _parse_count(self) -> int:
        count = self._expect_token("number", "a repetition count")
        if len(count.text) > _EXCERPT_LENGTH or not 0 <= int(count.text) <= limits.MAX_COUNT:
            self.raise_error(f"a repetition count must be from 0 to {limits.MAX_COUNT:,}", count.offset)
        return int(count.text)

    def _parse_atom(self) -> Expr:
        if self._token.kind in _CLOSING_BRACKETS:
            return self._parse_group()
        token = self._advance_token()
        range_end = None
        if token.kind == "string" and self._accept_token(".."):
            range_end = self._expect_token("string", "a string after '..'")
        if token.kind == "name" and not self._is_terminal_name(token):
            if self._is_in_terminal:
                self.raise_error(f"a terminal cannot use the rule {token.text!r}", token.offset)
            return self._reference_symbol(token)
        if self._is_in_terminal:
            return self._build_terminal(token, range_end)
        source = f"{token.text}..{range_end.text}" if range_end else token.text
        if source not in self._used_terminals:
            terminal = Rule(source if token.kind == "name" else "", self._build_terminal(token, range_end))
            self._used_terminals[source] = terminal, token.offset
        return self._used_terminals[source][0]

    def _parse_group(self) -> Expr:
        self._depth += 1
        opening = self._advance_token()
        if self._depth > MAX_LARK_NESTING:
            self.raise_error(f"groups are nested more than {MAX_LARK_NESTING} deep", opening.offset)
        group = self._parse_alternatives()
        self._depth -= 1
        if self._token.kind in ("end", ":"):
            self.raise_error(f"this {opening.text!r} is never closed", opening.offset)
        closing = _CLOSING_BRACKETS[opening.kind]
        self._expect_token(closing, repr(closing))
        return group if opening.kind == "(" else Repeat(group, 0, 1)

    def _reference_symbol(self, name: Token) -> Rule:
        self._first_use_offsets.setdefault(name.text, name.offset)
        self._last_use_offsets[name.text] = name.offset
        return self._symbols.setdefault(name.text, Rule(name.text))

    def _build_terminal(self, token: Token, range_end: Token | None) -> Expr:
        if token.kind == "name":
            return self._reference_symbol(token)
        with self._locate_errors(token.offset):
            if token.kind == "regex":
                pattern, _, flags = token.text[1:].rpartition("/")
                if "\n" in pattern and "x" not in flags:
                    raise GrammarError("a regular expression needs the flag 'x' to span several lines")
                return parse_pattern(pattern, flags)
            text = decode_string(token.text)
            if range_end is None:
                return parse_pattern(re.escape(text), "i") if token.text.endswith("i") else Literal(text)
            last = decode_string(range_end.text)
            if len(text) != 1 or len(last) != 1 or text > last or "i" in (token.text[-1], range_end.text[-1]):
                raise GrammarError("a range needs two single characters in ascending order, without flags")
            return Chars(charsets.merge_ranges([(ord(text), ord(last))]))
