"""Selects lexemes in a grammar that marks none, such as one written in GBNF.

The selection affects only speed. A good lexeme allows many tokens and occurs in many contexts: a name, a
number, a string, whitespace. A sequence of several would repeat the work of each.
"""

import numpy as np

from grammar_engine.core.jit import Int32Array, allocating, kernel
from grammar_engine.core.program import (
    AUTOMATON,
    CHARS,
    CONCAT,
    DISTINCT,
    LEXEME,
    LITERAL,
    MEMBER_LIST,
    REPEAT,
    TOKENS,
    Entries,
    get_child,
    get_number_slice,
)

_WIDE_CLASS = 8  # characters
_KEYWORD_LENGTH = 3
_MAX_LOOPS = 6
_MAX_SIZE = 2000


@kernel
def _is_wide_class(ranges: Int32Array) -> bool:
    size = 0
    for index in range(0, len(ranges), 2):
        size += ranges[index + 1] - ranges[index] + 1
    return size >= _WIDE_CLASS


@allocating
def select_lexemes(code: Int32Array, entries: Entries, order: Int32Array) -> None:
    """Sets `needs_lexeme` on the largest entries that allow many tokens and contain no keyword."""
    count = len(entries)
    sizes, loops, fixed_lengths = np.zeros((3, count), np.int32)
    is_eligible, is_wide, has_keyword, is_covered = np.zeros((4, count), np.bool_)
    for index in order:
        entry, numbers = entries[index], code[get_number_slice(entries, index)]
        size, loop_count, fixed_length = 1, 0, 0
        may_be_lexeme = not entry.closes_cycle and entry.opcode not in (LEXEME, DISTINCT, TOKENS, MEMBER_LIST)
        for position in range(entry.child_count):
            child = get_child(code, entries, index, position)
            size += sizes[child]
            loop_count += loops[child]
            fixed_length += fixed_lengths[child]
            may_be_lexeme &= is_eligible[child]
            is_wide[index] |= is_wide[child]
            has_keyword[index] |= has_keyword[child]
        if entry.opcode == LITERAL:
            fixed_lengths[index] = len(numbers)
        elif entry.opcode == CHARS:
            is_wide[index] = _is_wide_class(numbers)
            fixed_lengths[index] = not is_wide[index] and len(numbers) <= 4  # as in a keyword's [sS]
        elif entry.opcode == AUTOMATON:
            size, loop_count = 1, 1
            is_wide[index], has_keyword[index] = True, False
        elif entry.opcode == REPEAT and numbers[1] > 1:
            loop_count += 1
            is_wide[index] |= not has_keyword[index]
            has_keyword[index] &= loop_count > 1 or not is_wide[index]
        has_keyword[index] |= fixed_lengths[index] >= _KEYWORD_LENGTH
        if entry.opcode == CONCAT:
            has_keyword[index] |= fixed_length > _KEYWORD_LENGTH
        is_eligible[index] = may_be_lexeme and size <= _MAX_SIZE and loop_count <= _MAX_LOOPS
        sizes[index], loops[index] = min(size, _MAX_SIZE), min(loop_count, _MAX_LOOPS)

    for index in order[::-1]:
        entry = entries[index]
        entry.needs_lexeme = (
            is_eligible[index] and is_wide[index] and not has_keyword[index] and not is_covered[index]
        )
        if entry.opcode == LEXEME or is_covered[index]:
            for position in range(entry.child_count):
                is_covered[get_child(code, entries, index, position)] = True
