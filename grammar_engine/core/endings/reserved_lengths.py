"""The reserved length of a node: its shortest text, plus an allowance for the values that a model chooses.

Required values over a narrow alphabet (numbers, dates), the longest option of a choice and optional spaces
get an allowance. Free text and optional structure get none. It is a heuristic, in bytes, and never decides
whether a text can be completed.
"""

from numba import int64

from grammar_engine.core.arena.interning import get_cache_entry
from grammar_engine.core.arena.layout import (
    BYTES,
    CHOICE,
    CONCAT,
    CONSTANT,
    EXTRA_MEMBER,
    ITEM,
    LEXEME,
    REPEAT,
    RULE,
    SERIES,
    TOKENS,
    WALK,
    Arena,
    push_word,
)
from grammar_engine.core.arena.nodes import BYTE_SET_WORDS, PART_AFTER, PART_ITEM, get_series_part
from grammar_engine.core.automaton.expansions import get_expansion, has_head
from grammar_engine.core.automaton.unordered import make_extra_tail
from grammar_engine.core.endings.lengths import compute_min_length
from grammar_engine.core.endings.shortest import push_shortest_parts
from grammar_engine.core.jit import Int32Array, inlined, kernel

_WIDE_BYTE_COUNT = 24  # more than the hexadecimal digits in both cases, fewer than the letters
_VALUE_LENGTH = 17  # reserved for a number
_MAX_OPTION_ALLOWANCE = 255  # limits the share of the token budget that one long option can reserve
_MAX_LENGTH = (1 << 18) - 1

# The context of a node. Contexts use the cache ids from `_FIRST_CACHE_ID` to 37.
_IN_LEXEME, _IN_RULE = 1, 2
_CONTEXT_COUNT = 4
_FIRST_CACHE_ID = 34

# A summary packs these flags, the longest text's length (8 bits) and the reserved length.
_IS_KNOWN, _IS_WIDE, _HAS_LOOP, _HAS_NON_SPACE = 1, 2, 4, 8
_FLAGS = 15
_SPACE_BITS = (1 << 9) | (1 << 10) | (1 << 13)  # tab, line feed and carriage return; a space is bit 32


@inlined
def _pack_summary(flags: int, max_length: int, reserved_length: int) -> int:
    return _IS_KNOWN | flags & _FLAGS | min(max_length, 255) << 4 | min(reserved_length, _MAX_LENGTH) << 12


@inlined
def _unpack_max_length(summary: int) -> int:
    return summary >> 4 & 255


@inlined
def _unpack_reserved_length(summary: int) -> int:
    return summary >> 12


@kernel
def _is_wide_set(words: Int32Array) -> bool:
    byte_count = 0
    for word in words:
        bits = word & 0xFFFFFFFF
        while bits != 0 and byte_count < _WIDE_BYTE_COUNT:
            bits &= bits - 1
            byte_count += 1
    return byte_count >= _WIDE_BYTE_COUNT


@kernel
def is_wide_state(arena: Arena, state: int) -> bool:
    """Whether the next byte comes from an alphabet as large as that of free text."""
    expansion = get_expansion(arena, state)
    first_bytes = arena.cache[expansion : expansion + BYTE_SET_WORDS]
    return has_head(arena, expansion, 1 << TOKENS) or _is_wide_set(first_bytes)


@kernel
def get_min_length(arena: Arena, node: int) -> int:
    return 0 if arena.nodes[node].nullable else compute_min_length(arena, node)


@kernel
def _request_summary(arena: Arena, node: int, context: int) -> int:
    """Returns the cached summary. Otherwise pushes the node, to be summarized, and returns 0."""
    summary = arena.nodes[get_cache_entry(arena, _FIRST_CACHE_ID + context, node, 0)].cached_value
    if summary == 0:
        push_word(arena, node * _CONTEXT_COUNT + context)
    return summary


@kernel
def _request_allowance(arena: Arena, node: int, context: int) -> int:
    return max(
        _unpack_reserved_length(_request_summary(arena, node, context)) - get_min_length(arena, node), 0
    )


@kernel
def _summarize_bytes(arena: Arena, node: int) -> int:
    words = arena.lists[arena.nodes[node].left : arena.nodes[node].left + BYTE_SET_WORDS]
    non_space_bits = words[0] & ~_SPACE_BITS | words[1] & ~1
    for word in words[2:]:
        non_space_bits |= word
    return _pack_summary(_IS_WIDE * _is_wide_set(words) | _HAS_NON_SPACE * (non_space_bits != 0), 1, 1)


@kernel
def _summarize_options(arena: Arena, list_owner: int, context: int) -> int:
    record = arena.nodes[list_owner]
    flags, max_length, min_reserved, max_reserved = 0, 0, _MAX_LENGTH, 0
    for option in arena.lists[record.left : record.left + record.right]:
        summary = _request_summary(arena, option, context)
        flags |= summary
        max_length = max(max_length, _unpack_max_length(summary))
        min_reserved = min(min_reserved, _unpack_reserved_length(summary))
        max_reserved = max(max_reserved, _unpack_reserved_length(summary))
    return _pack_summary(flags, max_length, min(max_reserved, min_reserved + _MAX_OPTION_ALLOWANCE))


@kernel
def _compute_series_allowance(arena: Arena, node: int, context: int) -> int:
    record = arena.nodes[node]
    series = int64(record.maximum) if record.kind == ITEM else node
    item = get_series_part(arena, series, PART_ITEM)
    item_allowance = first_allowance = _request_allowance(arena, item, context)
    if record.kind == ITEM:
        is_lexeme = arena.nodes[item].kind == LEXEME
        first_allowance = _request_allowance(arena, record.left, context | _IN_LEXEME * is_lexeme)
    after_allowance = _request_allowance(arena, get_series_part(arena, series, PART_AFTER), context)
    if arena.nodes[series].kind == EXTRA_MEMBER:
        tail = make_extra_tail(arena, series, arena.nodes[series].right, True)
        return first_allowance + after_allowance + _request_allowance(arena, tail, context)
    remaining_count = arena.nodes[series].minimum - 1
    return first_allowance + after_allowance + remaining_count * (item_allowance + after_allowance)


@kernel
def _compute_parts_allowance(arena: Arena, node: int, context: int) -> int:
    """For any other kind of node, such as UNORDERED: the allowances of the parts of its shortest text."""
    start, allowance = arena.stack_top, 0
    push_shortest_parts(arena, node, compute_min_length(arena, node))
    end = arena.stack_top
    for index in range(start, end):
        allowance += _request_allowance(arena, arena.stack[index], context)
    for index in range(end, arena.stack_top):  # keeps the requests, and drops the parts
        arena.stack[start + index - end] = arena.stack[index]
    arena.stack_top -= end - start
    return allowance


@kernel
def _summarize_node(arena: Arena, node: int, context: int) -> int:
    """The result is valid only if this pushed no request."""
    record, min_length = arena.nodes[node], get_min_length(arena, node)
    flags, max_length, reserved_length = _IS_WIDE, 0, min_length
    if record.kind == CONSTANT:
        return _pack_summary(0, 0, 0)
    if record.kind == BYTES:
        return _summarize_bytes(arena, node)
    if record.kind == LEXEME:
        return _request_summary(arena, record.left, context | _IN_LEXEME)
    if record.kind == CONCAT:
        left = _request_summary(arena, record.left, context)
        right = _request_summary(arena, record.right, context)
        flags, max_length = left | right, _unpack_max_length(left) + _unpack_max_length(right)
        reserved_length = _unpack_reserved_length(left) + _unpack_reserved_length(right)
    elif record.kind == RULE:
        # Every cycle passes through a rule. Only the outermost is expanded, so the recursion ends.
        if context & _IN_RULE:
            reserved_length += _VALUE_LENGTH * (not record.nullable)
        else:
            reserved_length += _request_allowance(arena, record.left, context | _IN_RULE)
    elif record.kind == TOKENS or (record.nullable and not context & _IN_LEXEME):
        pass
    elif record.kind == CHOICE:
        flags = _summarize_options(arena, node, context)
        max_length = _unpack_max_length(flags)
        if not record.nullable:
            reserved_length = _unpack_reserved_length(flags)
    elif record.kind == REPEAT:
        item = _request_summary(arena, record.left, context)
        flags = item | _HAS_LOOP * (record.maximum > 1)
        max_length = record.maximum * _unpack_max_length(item)
        reserved_length = record.minimum * _unpack_reserved_length(item)
    elif record.kind == WALK:
        flags, max_length = _summarize_options(arena, record.left, context) | _HAS_LOOP, int64(record.maximum)
        context |= _IN_LEXEME
    elif record.kind in (SERIES, ITEM):
        reserved_length += _compute_series_allowance(arena, node, context)
    else:
        reserved_length += _compute_parts_allowance(arena, node, context)

    if context & _IN_LEXEME and not flags & _IS_WIDE:
        if not flags & _HAS_NON_SPACE:
            reserved_length = max(min_length, 1)
        elif flags & _HAS_LOOP:
            # Doubled, since filler such as "aaaa" takes fewer tokens than a real value.
            reserved_length = max(2 * min_length, min(max_length, _VALUE_LENGTH))
        else:
            reserved_length = max(min_length, max_length)
    return _pack_summary(flags, max_length, reserved_length)


@kernel
def compute_reserved_length(arena: Arena, state: int) -> int:
    start = arena.stack_top
    _request_summary(arena, state, 0)
    while arena.stack_top > start:
        top = arena.stack_top
        node, context = divmod(arena.stack[top - 1], _CONTEXT_COUNT)
        key = arena.nodes[get_cache_entry(arena, _FIRST_CACHE_ID + context, node, 0)]
        summary = int64(key.cached_value) if key.cached_value != 0 else _summarize_node(arena, node, context)
        if arena.stack_top == top:
            key.cached_value = summary
            arena.stack_top -= 1
    return _unpack_reserved_length(_request_summary(arena, state, 0))
