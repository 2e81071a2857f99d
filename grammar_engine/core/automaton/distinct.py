"""Derivatives of a series of distinct items, which is not context-free.

An ITEM node records its consumed text. When the item ends, every encoding of that value is added to the
exclusions of later items.
"""

from grammar_engine.core.arena.interning import get_cache_entry, intern_node
from grammar_engine.core.arena.layout import (
    COMPARED_STATES,
    EMPTY,
    EXTRA_MEMBER,
    FAIL,
    TEXT,
    Arena,
    push_word,
    start_epoch,
)
from grammar_engine.core.arena.nodes import (
    BYTE_SET_WORDS,
    PART_AFTER,
    PART_ITEM,
    PART_SEPARATOR,
    decrement_maximum,
    get_series_part,
    make_any_bytes,
    make_binary_choice,
    make_concat,
    make_first_item,
    make_series,
    make_series_item,
    unwrap_lexeme,
)
from grammar_engine.core.automaton.derivatives import derive_without_items
from grammar_engine.core.automaton.expansions import find_lowest_bit, get_expansion, is_first_set_subset
from grammar_engine.core.automaton.json_encodings import add_value_encodings
from grammar_engine.core.automaton.unordered import make_extra_tail
from grammar_engine.core.jit import inlined, kernel


@inlined
def can_end_item(arena: Arena, item: int, excluded: int) -> bool:
    return arena.nodes[item].nullable and not arena.nodes[excluded].nullable


@kernel
def can_extend_item(arena: Arena, item: int, excluded: int) -> bool:
    """Whether `item` has a non-empty sentence that is not in `excluded`. First bytes usually decide."""
    start, visited = arena.stack_top, start_epoch(arena)
    while True:
        expansion, other = get_expansion(arena, item), get_expansion(arena, excluded)
        if not is_first_set_subset(arena, expansion, other):
            arena.stack_top = start
            return True
        pair = arena.nodes[get_cache_entry(arena, COMPARED_STATES, item, excluded)]
        if pair.mark != visited and excluded != make_any_bytes(arena):
            pair.mark = visited
            for word in range(BYTE_SET_WORDS):
                first_bytes = arena.cache[expansion + word] & 0xFFFFFFFF
                while first_bytes != 0:
                    byte = 32 * word + find_lowest_bit(first_bytes)
                    first_bytes &= first_bytes - 1
                    push_word(arena, derive_without_items(arena, item, byte))
                    push_word(arena, derive_without_items(arena, excluded, byte))
        if arena.stack_top == start:
            return False
        arena.stack_top -= 2
        item, excluded = arena.stack[arena.stack_top], arena.stack[arena.stack_top + 1]
        if can_end_item(arena, item, excluded):
            arena.stack_top = start
            return True


@kernel
def make_item_continuation(arena: Arena, owner: int, text: int, is_complete: bool) -> int:
    """Returns the continuation after the item `text`.

    Unless `is_complete`, `text` is a prefix, and the result is valid after every completion of it.
    """
    record = arena.nodes[owner]
    rest = EMPTY if record.minimum == 1 else FAIL
    if record.kind == EXTRA_MEMBER:
        seen = add_value_encodings(arena, record.right, text, is_complete)
        key = unwrap_lexeme(arena, get_series_part(arena, owner, PART_ITEM))
        rest = make_extra_tail(arena, owner, seen, can_extend_item(arena, key, seen))
    elif record.maximum > 1:
        seen = add_value_encodings(arena, record.right, text, is_complete)
        next_series = make_series(
            arena, record.left, seen, max(record.minimum - 1, 1), decrement_maximum(record.maximum)
        )
        next_item = arena.nodes[make_first_item(arena, next_series)]
        if can_extend_item(arena, next_item.left, next_item.right):
            rest = make_binary_choice(
                arena, rest, make_concat(arena, get_series_part(arena, owner, PART_SEPARATOR), next_series)
            )
    return make_concat(arena, get_series_part(arena, owner, PART_AFTER), rest)


@kernel
def derive_item(arena: Arena, head: int, byte: int) -> int:
    record = arena.nodes[head]
    item = derive_without_items(arena, record.left, byte)
    if item == FAIL:
        return FAIL
    excluded, owner = derive_without_items(arena, record.right, byte), record.maximum
    is_last = arena.nodes[owner].maximum == 1
    text = EMPTY if is_last else intern_node(arena, TEXT, record.minimum, byte, 0, 0, False, 0)
    target = (
        make_series_item(arena, item, excluded, text, owner)
        if can_extend_item(arena, item, excluded)
        else FAIL
    )
    return (
        make_binary_choice(arena, target, make_item_continuation(arena, owner, text, True))
        if can_end_item(arena, item, excluded)
        else target
    )
