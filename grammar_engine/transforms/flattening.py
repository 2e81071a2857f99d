"""Converts expressions to a flat program (see `core.program`), and back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from grammar_engine import expressions as ex
from grammar_engine import limits
from grammar_engine.core import entry_points
from grammar_engine.core import program as opcodes
from grammar_engine.core.arena.layout import UNBOUNDED
from grammar_engine.errors import GrammarError
from grammar_engine.transforms import automaton_tables
from grammar_engine.transforms.member_lists import decode_member_list, encode_member_list, get_member_list

_SIZE_LIMIT_MESSAGE = (
    f"the grammar is too large: it may have {limits.MAX_GRAMMAR_SIZE:,} symbols and bytes of text"
)


@dataclass(slots=True, eq=False)
class Program:
    size: int  # in the units of `limits.MAX_GRAMMAR_SIZE`
    code: np.ndarray
    entries: np.ndarray
    order: np.ndarray  # postorder, ignoring back edges
    leading_order: np.ndarray  # postorder over the children that can match at an entry's start


def _get_bounds(expression: ex.Repeat | ex.Distinct | ex.Automaton | ex.Subset) -> tuple[int, int]:
    minimum, maximum = expression.minimum, expression.maximum
    if minimum > limits.MAX_COUNT:
        raise GrammarError(f"a minimum of {minimum} repetitions is above the limit of {limits.MAX_COUNT:,}")
    return minimum, UNBOUNDED if maximum is None or maximum > limits.MAX_COUNT else maximum


def _get_entry_parts(expression: ex.Expr) -> tuple[int, Sequence[ex.Expr], Sequence[int]]:
    """Returns the opcode, children and numbers of an expression that `_encode_program` does not inline."""
    match expression:
        case ex.Rule(name, body):
            return opcodes.RULE, (body,), name.encode(errors="replace")
        case ex.Chars(charset):
            return opcodes.CHARS, (), list(chain.from_iterable(charset))
        case ex.Repeat(item):
            minimum, maximum = _get_bounds(expression)
            if minimum <= maximum:
                return opcodes.REPEAT, (item,), (minimum, maximum)
        case ex.Subset():
            minimum, maximum = _get_bounds(expression)
            member_list = get_member_list(expression)
            if minimum <= min(maximum, len(member_list.members)):
                return opcodes.SUBSET, (member_list,), (minimum, maximum)
        case ex.MemberList(members):
            return opcodes.MEMBER_LIST, [member.value for member in members], encode_member_list(expression)
        case ex.Unordered(body, separator, terminator):
            return opcodes.UNORDERED, (body, separator, terminator), ()
        case ex.Distinct(item, after, separator, excluded):
            minimum, maximum = _get_bounds(expression)
            if minimum <= maximum:
                return opcodes.DISTINCT, (item, after, separator, excluded), (minimum, maximum)
        case ex.Automaton():
            if encoded := automaton_tables.encode_automaton(expression, _get_bounds(expression)[1]):
                return opcodes.AUTOMATON, *encoded
        case ex.NonEmpty(item):
            return opcodes.NON_EMPTY, (item,), ()
        case ex.TokenTerminal(source):
            return opcodes.TOKEN_TERMINAL, (), source.encode()
        case ex.TokenSet(words):
            return opcodes.TOKENS, (), words
        case ex.ByteRange(low, high):
            return opcodes.BYTE_RANGE, (), (low, high)
        case _:
            raise TypeError(f"a grammar is made of expressions, not of {type(expression).__name__}")
    return opcodes.CHOICE, (), ()


def _encode_program(root: ex.Expr) -> "tuple[array[int], int]":
    """Returns the code and its entry count. This loop is a large part of a schema's compile time."""
    pending: list[Any] = [root]
    index_of = {root: 0}
    words: list[int] = []
    lexemes = []
    for index, expression in enumerate(pending):
        kind = type(expression)
        numbers: Sequence[int] = ()
        if kind is ex.Literal:
            text = expression.text.encode()
            words += (opcodes.LITERAL, 0, len(text))
            words += text
            continue
        if kind is ex.Lexeme:
            words += (opcodes.LEXEME, 1, 0, 0)
            lexemes.append((expression, index, len(words) - 1))
            continue
        if kind is ex.Concat:
            opcode, children = opcodes.CONCAT, expression.items
        elif kind is ex.Choice:
            opcode, children = opcodes.CHOICE, expression.options
        else:
            opcode, children, numbers = _get_entry_parts(expression)
        words += (opcode, len(children), len(numbers))
        for child in children:
            child_index = index_of.get(child)
            if child_index is None:
                child_index = index_of[child] = len(pending)
                pending.append(child)
            words.append(child_index - index)
        words += numbers

    code, entry_count = array("i", words), len(pending)
    for lexeme, index, child_position in lexemes:
        if lexeme.flattened is None:
            lexeme.flattened = _encode_program(lexeme.item)
        code[child_position] = entry_count - index
        code += lexeme.flattened[0]
        entry_count += lexeme.flattened[1]
        if entry_count > limits.MAX_GRAMMAR_SIZE:
            raise GrammarError(_SIZE_LIMIT_MESSAGE)
    return code, entry_count


def flatten_expression(root: ex.Expr) -> Program:
    try:
        words, entry_count = _encode_program(root)
    except UnicodeEncodeError as error:
        raise GrammarError(f"the text {error.object!a} contains a lone surrogate") from None
    return _analyze_code(words, entry_count)


def _analyze_code(words: "array[int]", entry_count: int) -> Program:
    code, entries = np.frombuffer(words, np.int32), np.zeros(entry_count, opcodes.ENTRY)
    size, order, leading_order = entry_points.analyze_program(code, entries)
    if size > limits.MAX_GRAMMAR_SIZE:
        raise GrammarError(_SIZE_LIMIT_MESSAGE)
    return Program(size, code, entries, order, leading_order)


def find_token_terminals(program: Program) -> dict[int, str]:
    """Returns their GBNF sources, by entry index."""
    (indices,) = np.nonzero(program.entries["opcode"] == opcodes.TOKEN_TERMINAL)
    spans = program.entries[indices][["children", "number_count"]].tolist()
    sources = [bytes(program.code[start : start + count].tolist()).decode() for start, count in spans]
    return dict(zip(indices.tolist(), sources, strict=True))


def replace_terminals(program: Program, replacements: dict[int, Program]) -> Program:
    """Appends each replacement, and overwrites its terminal with a rule that refers to it."""
    words, entry_count = array("i", program.code.tobytes()), len(program.entries)
    roots: dict[Program, int] = {}
    for index, replacement in replacements.items():
        if replacement not in roots:
            roots[replacement] = entry_count
            words.frombytes(replacement.code.tobytes())
            entry_count += len(replacement.entries)
        start, count = program.entries[index][["children", "number_count"]].item()
        rule = array("i", (opcodes.RULE, 1, count - 1, roots[replacement] - index))
        words[start - opcodes.HEADER_WORDS : start + 1] = rule
    return _analyze_code(words, entry_count)


def _decode_expression(opcode: int, children: Sequence[ex.Expr], numbers: list[int]) -> ex.Expr:
    match opcode:
        case opcodes.LITERAL:
            return ex.Literal(bytes(numbers).decode())
        case opcodes.CHARS:
            return ex.Chars(tuple(zip(numbers[::2], numbers[1::2], strict=True)))
        case opcodes.CONCAT:
            return ex.Concat(children)
        case opcodes.CHOICE:
            return ex.Choice(children)
        case opcodes.NON_EMPTY:
            return ex.NonEmpty(children[0])
        case opcodes.TOKEN_TERMINAL:
            return ex.TokenTerminal(bytes(numbers).decode())
        case opcodes.LEXEME:
            return ex.Lexeme(children[0])
        case opcodes.MEMBER_LIST:
            return decode_member_list(children, numbers)
        case opcodes.UNORDERED:
            return ex.Unordered(*children)
        case opcodes.RULE:
            return children[0]
    maximum = None if numbers[1] == UNBOUNDED else numbers[1]
    if opcode == opcodes.REPEAT:
        return ex.Repeat(children[0], numbers[0], maximum)
    if opcode == opcodes.SUBSET:
        return ex.Subset(children[0], numbers[0], maximum)
    if opcode == opcodes.DISTINCT:
        item, after, separator, excluded = children
        return ex.Distinct(item, after, separator, excluded, numbers[0], maximum)
    return automaton_tables.decode_automaton(children, numbers, maximum)


def unflatten_program(program: Program) -> list[ex.Rule]:
    """One rule for each entry, nameless unless the entry was a rule. Its children are such rules too."""
    code = program.code.tolist()
    rules = [ex.Rule("") for _ in program.entries]
    for index, (opcode, start, child_count, number_count, *_) in enumerate(program.entries.tolist()):
        children = [rules[index + distance] for distance in code[start : start + child_count]]
        numbers = code[start + child_count : start + child_count + number_count]
        rules[index].body = _decode_expression(opcode, children, numbers)
        if opcode == opcodes.RULE:
            rules[index].name = bytes(numbers).decode()
    return rules
