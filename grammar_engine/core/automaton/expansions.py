"""A state's expansion: its heads, its set of first bytes, and its cached transitions."""

from numba import int64
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from grammar_engine.core.arena.layout import (
    BYTES,
    CONCAT,
    EMPTY,
    FAIL,
    ITEM,
    LEXEME,
    TOKENS,
    UNKNOWN,
    Arena,
    push_word,
    record_work,
    reserve_cache,
)
from grammar_engine.core.arena.nodes import BYTE_SET_WORDS, make_choice, make_concat
from grammar_engine.core.automaton.heads import is_head, push_heads
from grammar_engine.core.jit import inlined, kernel

# An expansion in the cache is a 256-bit mask of the state's first bytes, followed by these words.
MIN_BYTE = 8
MAX_BYTE = 9
TRANSITION_ROW = 10  # cache[this word + byte] is the next state, or UNKNOWN
_HEAD_KINDS = 11  # bit k is set if a head has kind k
HEAD_COUNT = 12
HEADS = 13  # (head, continuation) pairs

# Many states, such as those of a counter, take only one transition, and a row for each would fill the
# cache. Until its second transition, a state uses one of two shared rows of UNKNOWN. They follow the
# default expansion at offset 0, which unexpanded states use and which allows every byte.
_ROW_BEFORE_FIRST_STEP = HEADS
_ROW_BEFORE_SECOND_STEP = HEADS + 1
_SHARED_WORDS = _ROW_BEFORE_SECOND_STEP + 256
_SHORT_ROW = 32

_MAX_TAIL_DEPTH = 8  # bounds the recursion over a run of optional heads


@inlined
def has_bit(arena: Arena, words: int, bit: int) -> bool:
    return arena.cache[words + (bit >> 5)] >> (bit & 31) & 1 != 0


@inlined
def list_has_bit(arena: Arena, node: int, bit: int) -> bool:
    return arena.lists[arena.nodes[node].left + (bit >> 5)] >> (bit & 31) & 1 != 0


@inlined
def find_highest_bit(word: int) -> int:
    return 63 - leading_zeros(word & 0xFFFFFFFF)


@inlined
def find_lowest_bit(word: int) -> int:
    return trailing_zeros(word)


@inlined
def get_head_offsets(arena: Arena, expansion: int) -> range:
    return range(expansion + HEADS, expansion + HEADS + 2 * arena.cache[expansion + HEAD_COUNT], 2)


@kernel
def _record_expansion(arena: Arena, start: int) -> int:
    """Pops the heads from `start` into a new expansion. LEXEME and ITEM heads must be expanded."""
    head_words = arena.stack_top - start
    record_work(arena, head_words * BYTE_SET_WORDS)
    expansion = reserve_cache(arena, HEADS + head_words)
    first_bytes = arena.cache[expansion : expansion + BYTE_SET_WORDS]
    first_bytes[:] = 0
    kinds = 0
    for index in range(0, head_words, 2):
        head = arena.nodes[arena.stack[start + index]]
        arena.cache[expansion + HEADS + index] = arena.stack[start + index]
        arena.cache[expansion + HEADS + index + 1] = arena.stack[start + index + 1]
        kinds |= 1 << head.kind
        if head.kind == BYTES:
            for word in range(BYTE_SET_WORDS):
                first_bytes[word] |= arena.lists[head.left + word]
        elif head.kind != TOKENS:
            inner = arena.nodes[head.left].expansion
            for word in range(BYTE_SET_WORDS):
                first_bytes[word] |= arena.cache[inner + word]
    arena.stack_top = start

    min_byte, max_byte = 256, -1
    for word in range(BYTE_SET_WORDS):
        if first_bytes[word] != 0:
            if max_byte < 0:
                min_byte = 32 * word + find_lowest_bit(first_bytes[word])
            max_byte = 32 * word + find_highest_bit(first_bytes[word])
    arena.cache[expansion + MIN_BYTE], arena.cache[expansion + MAX_BYTE] = min_byte, max_byte
    arena.cache[expansion + TRANSITION_ROW] = _ROW_BEFORE_FIRST_STEP
    arena.cache[expansion + _HEAD_KINDS], arena.cache[expansion + HEAD_COUNT] = kinds, head_words // 2
    return expansion


@kernel
def _expand_state(arena: Arena, state: int, tail_depth: int) -> int:
    if arena.nodes[state].expansion != 0:
        return arena.nodes[state].expansion
    start = arena.stack_top
    first, rest = state, EMPTY
    while arena.nodes[first].kind == CONCAT:
        rest = make_concat(arena, arena.nodes[first].right, rest)
        first = arena.nodes[first].left
    if is_head(arena, first) and tail_depth < _MAX_TAIL_DEPTH:
        # Fast path without a search. The continuation of a nullable head is expanded only once.
        push_word(arena, first)
        push_word(arena, rest)
        if arena.nodes[first].nullable:
            tail = _expand_state(arena, int64(rest), tail_depth + 1)
            for pair in get_head_offsets(arena, tail):
                push_word(arena, arena.cache[pair])
                push_word(arena, arena.cache[pair + 1])
    else:
        push_heads(arena, state)
    for index in range(start, arena.stack_top, 2):
        head = arena.nodes[arena.stack[index]]
        if head.kind == LEXEME or head.kind == ITEM:
            _expand_state(arena, int64(head.left), int64(0))
    expansion = _record_expansion(arena, start)
    arena.nodes[state].expansion = expansion
    return expansion


@inlined
def get_expansion(arena: Arena, state: int) -> int:
    expansion = arena.nodes[state].expansion
    return expansion if expansion != 0 else _expand_state(arena, state, 0)


@kernel
def reset_cache(arena: Arena) -> None:
    arena.cache[:_SHARED_WORDS] = UNKNOWN  # all bits set
    arena.cache[TRANSITION_ROW] = _ROW_BEFORE_FIRST_STEP
    arena.cache_used = _SHARED_WORDS
    get_expansion(arena, FAIL)


@inlined
def has_row(arena: Arena, expansion: int) -> bool:
    return arena.cache[expansion + TRANSITION_ROW] > _ROW_BEFORE_SECOND_STEP


@inlined
def cache_transition(arena: Arena, expansion: int, byte: int, target: int) -> None:
    row = arena.cache[expansion + TRANSITION_ROW]
    if not has_row(arena, expansion):
        min_byte = arena.cache[expansion + MIN_BYTE]
        length = arena.cache[expansion + MAX_BYTE] - min_byte + 1
        if row == _ROW_BEFORE_FIRST_STEP and length > _SHORT_ROW:
            arena.cache[expansion + TRANSITION_ROW] = _ROW_BEFORE_SECOND_STEP
            return
        start = reserve_cache(arena, length)
        arena.cache[start : start + length] = UNKNOWN
        row = arena.cache[expansion + TRANSITION_ROW] = start - min_byte
    arena.cache[row + byte] = target


@inlined
def has_head(arena: Arena, expansion: int, kinds: int) -> bool:
    """`kinds` has bit k set for kind k."""
    return arena.cache[expansion + _HEAD_KINDS] & kinds != 0


@kernel
def select_byte_heads(arena: Arena, expansion: int) -> int:
    """Returns the part of a state whose heads are BYTES nodes."""
    start = arena.stack_top
    for pair in get_head_offsets(arena, expansion):
        if arena.nodes[arena.cache[pair]].kind == BYTES:
            push_word(arena, make_concat(arena, arena.cache[pair], arena.cache[pair + 1]))
    return make_choice(arena, start)


@inlined
def is_first_set_subset(arena: Arena, expansion: int, other: int) -> bool:
    """Whether the first bytes of `expansion` are a subset of those of `other`."""
    outside = 0
    for word in range(BYTE_SET_WORDS):
        outside |= arena.cache[expansion + word] & ~arena.cache[other + word]
    return outside == 0


@inlined
def get_cached_transition(arena: Arena, expansion: int, byte: int) -> int:
    """Returns the state after `byte`, or UNKNOWN."""
    return (
        arena.cache[arena.cache[expansion + TRANSITION_ROW] + byte]
        if has_bit(arena, expansion, byte)
        else FAIL
    )
