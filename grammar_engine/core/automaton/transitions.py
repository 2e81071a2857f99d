"""Transitions of a state over bytes and tokens: a lazily built automaton."""

from grammar_engine.core.arena.layout import ENDED, FAIL, ITEM, TOKENS, UNKNOWN, Arena, push_word
from grammar_engine.core.arena.nodes import make_choice, make_concat
from grammar_engine.core.automaton.derivatives import derive_without_items
from grammar_engine.core.automaton.distinct import derive_item
from grammar_engine.core.automaton.expansions import (
    MAX_BYTE,
    MIN_BYTE,
    cache_transition,
    get_cached_transition,
    get_expansion,
    get_head_offsets,
    has_head,
    list_has_bit,
)
from grammar_engine.core.jit import Bytes, inlined, kernel


@kernel
def _derive_uncached(arena: Arena, state: int, expansion: int, byte: int) -> int:
    if not has_head(arena, expansion, 1 << ITEM):
        return derive_without_items(arena, state, byte)
    start = arena.stack_top
    push_word(arena, derive_without_items(arena, state, byte))
    for pair in get_head_offsets(arena, expansion):
        if arena.nodes[arena.cache[pair]].kind == ITEM:
            push_word(
                arena, make_concat(arena, derive_item(arena, arena.cache[pair], byte), arena.cache[pair + 1])
            )
    target = make_choice(arena, start)
    cache_transition(arena, expansion, byte, target)
    return target


@inlined
def derive_expanded(arena: Arena, state: int, expansion: int, byte: int) -> int:
    target = get_cached_transition(arena, expansion, byte)
    return target if target != UNKNOWN else _derive_uncached(arena, state, expansion, byte)


@kernel
def derive_byte(arena: Arena, state: int, byte: int) -> int:
    return derive_expanded(arena, state, get_expansion(arena, state), byte)


@kernel
def derive_token(arena: Arena, state: int, token: int) -> int:
    if token < 0 or token >= arena.token_count:
        return FAIL
    text_start, text_end = arena.token_start[token], arena.token_start[token + 1]
    target = FAIL
    if text_start < text_end:
        target = state
        for position in range(text_start, text_end):
            target = derive_byte(arena, target, arena.token_text[position])
            if target == FAIL:
                break
    elif arena.nodes[state].nullable:
        for index in range(arena.end_token_count):
            if arena.end_tokens[index] == token:
                return ENDED

    expansion = get_expansion(arena, state)
    if not has_head(arena, expansion, 1 << TOKENS):
        return target
    start = arena.stack_top
    push_word(arena, target)
    for pair in get_head_offsets(arena, expansion):
        if arena.nodes[arena.cache[pair]].kind == TOKENS and list_has_bit(arena, arena.cache[pair], token):
            push_word(arena, arena.cache[pair + 1])
    return make_choice(arena, start)


@kernel
def write_forced_bytes(arena: Arena, state: int, buffer: Bytes) -> int:
    for length in range(len(buffer)):
        expansion = get_expansion(arena, state)
        byte = arena.cache[expansion + MIN_BYTE]
        has_one_first_byte = byte == arena.cache[expansion + MAX_BYTE]
        if arena.nodes[state].nullable or has_head(arena, expansion, 1 << TOKENS) or not has_one_first_byte:
            return length
        buffer[length] = byte
        state = derive_byte(arena, state, byte)
    return len(buffer)
