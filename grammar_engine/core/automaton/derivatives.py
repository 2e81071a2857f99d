"""The derivative of a state by a byte (Brzozowski, 1964), over all heads except ITEM."""

from numba import int64

from grammar_engine.core.arena.layout import BYTES, ITEM, LEXEME, UNKNOWN, Arena, push_word, record_work
from grammar_engine.core.arena.nodes import make_choice, make_concat, make_lexeme
from grammar_engine.core.automaton.expansions import (
    HEAD_COUNT,
    TRANSITION_ROW,
    cache_transition,
    find_lowest_bit,
    get_cached_transition,
    get_expansion,
    get_head_offsets,
    has_bit,
    has_head,
    has_row,
    list_has_bit,
)
from grammar_engine.core.jit import kernel


@kernel
def _cache_equivalent_bytes(arena: Arena, expansion: int, byte: int, target: int) -> None:
    """Caches `target` for the bytes that the same heads accept as `byte`, within one bitmask word."""
    if not has_row(arena, expansion):
        return
    word = byte >> 5
    equivalent_bytes = arena.cache[expansion + word] & 0xFFFFFFFF
    for pair in get_head_offsets(arena, expansion):
        head = arena.nodes[arena.cache[pair]]
        if head.kind == BYTES:
            members = arena.lists[head.left + word]
            equivalent_bytes &= members if members >> (byte & 31) & 1 else ~members
    while equivalent_bytes != 0:
        arena.cache[
            arena.cache[expansion + TRANSITION_ROW] + 32 * word + find_lowest_bit(equivalent_bytes)
        ] = target
        equivalent_bytes &= equivalent_bytes - 1


@kernel
def derive_without_items(arena: Arena, state: int, byte: int) -> int:
    expansion = get_expansion(arena, state)
    target = get_cached_transition(arena, expansion, byte)
    if target != UNKNOWN:
        return target
    start = arena.stack_top
    record_work(arena, arena.cache[expansion + HEAD_COUNT])
    for pair in get_head_offsets(arena, expansion):
        head, continuation = arena.nodes[arena.cache[pair]], arena.cache[pair + 1]
        if head.kind == BYTES and list_has_bit(arena, arena.cache[pair], byte):
            push_word(arena, continuation)
        elif head.kind == LEXEME and has_bit(arena, arena.nodes[head.left].expansion, byte):
            rest = make_lexeme(arena, derive_without_items(arena, int64(head.left), byte))
            push_word(arena, make_concat(arena, rest, continuation))
    target = make_choice(arena, start)
    if has_head(arena, expansion, 1 << ITEM):
        return target  # not cached, since it omits the ITEM heads
    cache_transition(arena, expansion, byte, target)
    if not has_head(arena, expansion, 1 << LEXEME):
        _cache_equivalent_bytes(arena, expansion, byte, target)
    return target
