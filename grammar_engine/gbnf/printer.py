"""Prints a grammar as GBNF, in the subset that llama.cpp parses too."""

import re
import string
from collections import Counter
from typing import NamedTuple

from grammar_engine import charsets
from grammar_engine import expressions as ex
from grammar_engine.charsets import CharSet
from grammar_engine.transforms.flattening import Program, unflatten_program
from grammar_engine.transforms.lowering import lower_program

_DISTINCTNESS_NOTE = (
    "# GBNF cannot say that keys or array items must differ from each other.\n"
    "# This text lacks that check, which the grammar that it was printed from makes.\n"
)
_LINE_WIDTH = 100
_MAX_DUPLICATED_LENGTH = 40  # a longer expression that is used twice becomes a rule
_MAX_INLINE_DEPTH = 20
# llama.cpp rejects a repetition if its count times the rules generated for its operand exceeds this,
# and reads a larger maximum as unbounded.
_MAX_REPEATED_RULES = 2000
_BLOCK_SIZE = 1000  # larger counts are printed in this radix

_CHOICE, _SEQUENCE, _REPEAT, _ATOM = range(4)  # precedence levels
_OPERATORS = {(0, None): "*", (1, None): "+", (0, 1): "?"}
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\"}
_IN_LITERAL = _ESCAPES | {'"': '\\"'}
_IN_CLASS = _ESCAPES | {"[": "\\[", "]": "\\]", "-": "\\x2D", "^": "\\x5E"}


class _Text(NamedTuple):
    parts: list[str]  # the alternatives
    precedence: int
    depth: int = 0
    rule_count: int = 1  # an upper bound on the rules that llama.cpp generates for it as an operand

    def format_operand(self, precedence: int) -> str:
        text = " | ".join(self.parts)
        return text if self.precedence >= precedence else f"({text})"


_EMPTY = _Text(['""'], _ATOM)


def _escape_character(character: str, escapes: dict[str, str]) -> str:
    if character in escapes or character.isprintable():
        return escapes.get(character, character)
    code = ord(character)
    return f"\\x{code:02X}" if code < 0x100 else f"\\u{code:04X}" if code < 0x10000 else f"\\U{code:08X}"


def _join_escapes(pieces: list[str]) -> str:
    """Some parsers consume all hexadecimal digits after `\\x`, so a `\\u` escape is used before a digit."""
    for index, next_piece in enumerate(pieces[1:]):
        if pieces[index].startswith("\\x") and next_piece in string.hexdigits:
            pieces[index] = "\\u00" + pieces[index][2:]
    return "".join(pieces)


def _format_literal(text: str) -> str:
    return '"' + _join_escapes([_escape_character(character, _IN_LITERAL) for character in text]) + '"'


def _format_character_class(charset: CharSet) -> str:
    if charset == charsets.ANY:
        return "."
    if len(charset) == 1 and charset[0][0] == charset[0][1]:
        return _format_literal(chr(charset[0][0]))
    negated = charset[-1][1] == charsets.MAX_CODE_POINT
    pieces = ["^"] if negated else []
    for low, high in charsets.complement(charset) if negated else charset:
        pieces.append(_escape_character(chr(low), _IN_CLASS))
        if high > low + 1:
            pieces.append("-")
        if high > low:
            pieces.append(_escape_character(chr(high), _IN_CLASS))
    return f"[{_join_escapes(pieces)}]"


def _format_operator(minimum: int, maximum: int | None) -> str:
    if minimum == maximum:
        return f"{{{minimum}}}"
    return _OPERATORS.get((minimum, maximum), f"{{{minimum},{'' if maximum is None else maximum}}}")


def _combine_texts(texts: list[_Text], precedence: int) -> _Text:
    """The sequence or the choice of `texts`."""
    if precedence == _SEQUENCE:
        texts = [text for text in texts if text != _EMPTY] or [_EMPTY]
        parts = [" ".join(text.format_operand(_SEQUENCE) for text in texts)]
    else:
        parts = [part for text in texts for part in text.parts]
    if len(texts) == 1:
        return texts[0]
    depth = 1 + max(text.depth for text in texts)
    return _Text(parts, precedence, depth, 1 + sum(text.rule_count for text in texts))


class _Printer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.rules = unflatten_program(program)
        self.texts: dict[ex.Expr, _Text] = {}  # only for productive expressions
        self.name_counts = Counter({"root": 1})
        # By the requested name and the body, since lexemes repeat rules.
        self.names: dict[tuple[str, str], str] = {}
        self.lines: dict[str, str] = {}

    def _allocate_name(self, requested: str, is_part: bool) -> str:
        name = stem = (
            re.sub(r"[^A-Za-z0-9]+", "-", f"{requested}-part" if is_part else requested).strip("-") or "rule"
        )
        while self.name_counts[name]:
            self.name_counts[stem] += 1
            name = f"{stem}-{self.name_counts[stem]}"
        self.name_counts[name] = 1
        return name

    def _format_body(self, body: ex.Expr) -> _Text:
        match body:
            case ex.Literal(text):
                return _Text([_format_literal(text)], _ATOM)
            case ex.Chars(charset):
                return _Text([_format_character_class(charset)], _ATOM)
            case ex.TokenTerminal(source):
                return _Text([source], _ATOM)
            case ex.Lexeme(item):
                return self.texts[item]
            case ex.Repeat(item, minimum, maximum):
                return self._format_repeat(self.texts.get(item, _EMPTY), minimum, maximum)
            case ex.Concat(items):
                return _combine_texts([self.texts[item] for item in items], _SEQUENCE)
            case ex.Choice(options):
                return _combine_texts(
                    [self.texts[option] for option in options if option in self.texts], _CHOICE
                )
        return self.texts[body]

    def _format_repeat(self, item: _Text, minimum: int, maximum: int | None) -> _Text:
        if item == _EMPTY or maximum == 0:
            return _EMPTY
        count = maximum or minimum or 1
        if count > _MAX_REPEATED_RULES:
            return self._format_repeat_in_blocks(self._extract_rule(item), minimum, maximum)
        if count * item.rule_count > _MAX_REPEATED_RULES:
            item = self._extract_rule(item)
        rule_count = item.rule_count + 1 + (1 if maximum is None else maximum - minimum)
        return _Text(
            [item.format_operand(_ATOM) + _format_operator(minimum, maximum)],
            _REPEAT,
            item.depth + 1,
            rule_count,
        )

    def _format_repeat_in_blocks(self, item: _Text, minimum: int, maximum: int | None) -> _Text:
        """Each count has one derivation, so a parser tracks few stacks."""
        if minimum and minimum != maximum:
            optional = self._format_repeat(item, 0, maximum and maximum - minimum)
            return _combine_texts([self._format_repeat(item, minimum, minimum), optional], _SEQUENCE)
        block = self._extract_rule(self._format_repeat(item, _BLOCK_SIZE, _BLOCK_SIZE))
        block_count, remainder = divmod(maximum or minimum, _BLOCK_SIZE)
        last_items = self._format_repeat(item, remainder if minimum else 0, remainder)
        all_blocks = _combine_texts(
            [self._format_repeat(block, block_count, block_count), last_items], _SEQUENCE
        )
        if minimum:
            return all_blocks
        fewer_blocks = [
            self._format_repeat(block, 0, block_count - 1),
            self._format_repeat(item, 0, _BLOCK_SIZE - 1),
        ]
        return _combine_texts([_combine_texts(fewer_blocks, _SEQUENCE), all_blocks], _CHOICE)

    def _extract_rule(self, text: _Text) -> _Text:
        """A reference to a rule with `text` as its body. llama.cpp counts it as one rule."""
        if text.precedence == _ATOM:
            return text
        key = ("repeated", text.format_operand(_CHOICE))
        if key not in self.names:
            self.names[key] = self._allocate_name("repeated", False)
            self._define_rule(self.names[key], text)
        return _Text([self.names[key]], _ATOM)

    def _define_rule(self, name: str, text: _Text) -> None:
        line = f"{name} ::= {text.format_operand(_CHOICE)}"
        if len(line) > _LINE_WIDTH and len(text.parts) > 1:
            line = f"{name} ::=\n  " + " |\n  ".join(text.parts)
        self.lines[name] = line

    def print_rules(self) -> str:
        entries, root = self.program.entries, self.rules[0]
        uses = Counter(child for rule in self.rules for child in _get_children(rule.body))
        # An unnamed expression is named after its enclosing rule.
        stems: dict[ex.Expr, str] = {}
        for index in self.program.order[::-1]:
            rule = self.rules[index]
            stems[rule] = rule.name or stems.get(rule, "")
            stems |= {child: stems[rule] for child in _get_children(rule.body) if child not in stems}
        for index in (entries["closes_cycle"] & entries["productive"]).nonzero()[0]:
            rule = self.rules[index]
            name = "root" if rule is root else self._allocate_name(stems[rule], not rule.name)
            self.texts[rule] = _Text([name], _ATOM)
        self.texts[root] = _Text(["root"], _ATOM)

        for index in self.program.order[entries["productive"][self.program.order]]:
            rule = self.rules[index]
            text = self._format_body(rule.body)
            body = text.format_operand(_CHOICE)
            if rule in self.texts:
                self._define_rule(self.texts[rule].parts[0], text)
                continue
            repeated = uses[rule] > 1 and len(body) > _MAX_DUPLICATED_LENGTH
            if rule.name or repeated or text.depth > _MAX_INLINE_DEPTH:
                if (rule.name, body) not in self.names:
                    self.names[rule.name, body] = self._allocate_name(stems[rule], not rule.name)
                    self._define_rule(self.names[rule.name, body], text)
                text = _Text([self.names[rule.name, body]], _ATOM)
            self.texts[rule] = text
        return "".join(f"{line}\n" for line in reversed(self.lines.values()))


def _get_children(body: ex.Expr) -> list[ex.Expr]:
    match body:
        case ex.Concat(children) | ex.Choice(children):
            return list(children)
        case ex.Repeat(item) | ex.Lexeme(item):
            return [item]
    return [body]


def print_gbnf(program: Program) -> str:
    lowered, is_superset = lower_program(program)
    return (_DISTINCTNESS_NOTE if is_superset else "") + _Printer(lowered).print_rules()
