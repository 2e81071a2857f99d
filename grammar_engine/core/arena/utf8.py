"""Converts character sets to nodes that match their UTF-8 encodings."""

from grammar_engine.core.arena.layout import EMPTY, Arena, push_word
from grammar_engine.core.arena.nodes import (
    BYTE_SET_WORDS,
    make_byte_range,
    make_byte_set,
    make_choice,
    make_concat,
)
from grammar_engine.core.jit import Int32Array, kernel

_LAST_ASCII = 0x7F
_LAST_CODE_POINT_OF_LENGTH = (-1, 0x7F, 0x7FF, 0xFFFF, 0x10FFFF)
_LEAD_BYTE_OF_LENGTH = (0, 0x00, 0xC0, 0xE0, 0xF0)
_CONTINUATION = 0x80


@kernel
def _push_sequences(arena: Arena, low: int, high: int, length: int) -> None:
    """Pushes the code points of one encoded `length` as: fixed bytes, a byte range, continuation bytes."""
    while low <= high:
        free_bytes = 0
        while free_bytes < length - 1:
            block = 1 << 6 * (free_bytes + 1)
            if low % block != 0 or low + block - 1 > high:
                break
            free_bytes += 1
        first = low >> 6 * free_bytes
        last = min(((high + 1) >> 6 * free_bytes) - 1, first | 0x3F)
        low = (last + 1) << 6 * free_bytes
        sequence = EMPTY
        for from_end in range(length):
            prefix = _LEAD_BYTE_OF_LENGTH[length] if from_end == length - 1 else _CONTINUATION
            if from_end < free_bytes:
                byte = make_byte_range(arena, prefix, prefix | 0x3F)
            else:
                byte = make_byte_range(arena, prefix | first & 0x3F, prefix | last & 0x3F)
                first = last = first >> 6
            sequence = make_concat(arena, byte, sequence)
        push_word(arena, sequence)


@kernel
def push_code_points(arena: Arena, low: int, high: int) -> None:
    if low <= min(high, _LAST_ASCII):
        push_word(arena, make_byte_range(arena, low, min(high, _LAST_ASCII)))
    for length in range(2, 5):
        first, last = _LAST_CODE_POINT_OF_LENGTH[length - 1] + 1, _LAST_CODE_POINT_OF_LENGTH[length]
        _push_sequences(arena, max(low, first), min(high, last), length)


@kernel
def make_characters(arena: Arena, ranges: Int32Array) -> int:
    start = arena.stack_top
    if ranges[0] <= _LAST_ASCII:  # all ASCII ranges form one byte set
        for _ in range(BYTE_SET_WORDS):
            push_word(arena, 0)
        for index in range(0, len(ranges), 2):
            for byte in range(ranges[index], min(ranges[index + 1], _LAST_ASCII) + 1):
                arena.stack[start + (byte >> 5)] |= 1 << (byte & 31)
        push_word(arena, make_byte_set(arena))
    for index in range(0, len(ranges), 2):
        push_code_points(arena, max(ranges[index], _LAST_ASCII + 1), ranges[index + 1])
    return make_choice(arena, start)
