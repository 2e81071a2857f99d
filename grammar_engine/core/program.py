"""The flat form of a grammar, in which it is analyzed, loaded and sent between processes.

`code` is a sequence of entries, the root first. An entry is its opcode, its child count, its number count,
its children as relative entry indices, and its numbers.
"""

from typing import Annotated, Any

import numba
import numpy as np

from grammar_engine.core.jit import Int32Array, inlined

# Opcodes, with their numbers.
LITERAL = 0  # UTF-8 bytes
CHARS = 1  # (low, high) code points
CONCAT = 2
CHOICE = 3
REPEAT = 4  # minimum, maximum
RULE = 5  # the name's bytes
LEXEME = 6
DISTINCT = 7  # minimum, maximum; the children are the item, after, separator and excluded
AUTOMATON = 8  # minimum, maximum, whether it accepts the empty text, then the words of its table
NON_EMPTY = 9
TOKENS = 10  # a bitmask over the vocabulary
BYTE_RANGE = 11  # low, high
TOKEN_TERMINAL = 12  # the bytes of its GBNF source; replaced by TOKENS when the vocabulary is known
UNORDERED = 13  # the children are the body, separator and terminator
SUBSET = 14  # minimum, maximum; the child is a MEMBER_LIST
# Whether it is ordered, each member's position, then (member index, byte count, bytes) for each key in
# byte order. The children are the values.
MEMBER_LIST = 15

HEADER_WORDS = 3
AUTOMATON_HEADER_WORDS = 3

ENTRY = np.dtype(
    [
        ("opcode", np.int32),
        ("children", np.int32),  # their offset in the code; the numbers follow them
        ("child_count", np.int32),
        ("number_count", np.int32),
        ("productive", np.bool_),  # has a sentence
        ("nullable", np.bool_),
        ("has_text", np.bool_),  # has a non-empty sentence
        ("closes_cycle", np.bool_),
        ("closes_left_cycle", np.bool_),
        ("needs_lexeme", np.bool_),
    ],
    align=True,
)
Entries = Annotated[Any, numba.from_dtype(ENTRY)[::1]]


@inlined
def get_child(code: Int32Array, entries: Entries, index: int, position: int) -> int:
    return index + code[entries[index].children + position]


@inlined
def get_number_slice(entries: Entries, index: int) -> slice:
    start = entries[index].children + entries[index].child_count
    return slice(start, start + entries[index].number_count)
