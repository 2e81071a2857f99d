"""The shortest ending of a state, as a linked list that shares its tail with those of earlier states.

Measuring a state costs time only for the part of its ending that is new. A cell is a CACHE_ENTRY node:

    left          a symbol, as in `shortest`
    right         the next cell, or EMPTY
    cached_value  the minimum token count of the text that starts at this cell
    visit         the first token of that tokenization
    expansion     the cell after that token
"""

from grammar_engine import limits
from grammar_engine.core.arena.interning import get_cache_entry
from grammar_engine.core.arena.layout import (
    BYTES,
    EMPTY,
    FIRST_BYTE_NODE,
    ITEM,
    TOKENS,
    Arena,
    push_word,
    record_work,
)
from grammar_engine.core.endings.lengths import INFINITE_LENGTH, compute_min_length
from grammar_engine.core.endings.shortest import (
    FIRST_TERMINAL,
    get_first_symbol,
    push_shortest_parts,
    write_item,
)
from grammar_engine.core.jit import inlined, kernel
from grammar_engine.core.masks.trie import ROOT, find_child

# Cache ids.
_ENDING_CELL = 32
_ENDING_BEFORE_CELL = 33


@inlined
def get_token_count(arena: Arena, cell: int) -> int:
    return 0 if cell == EMPTY else arena.nodes[cell].cached_value


@kernel
def _prepend_symbol(arena: Arena, symbol: int, tail: int) -> int:
    cell = get_cache_entry(arena, _ENDING_CELL, symbol, tail)
    record = arena.nodes[cell]
    if record.cached_value != 0:
        return cell
    token_count, trie_node, cursor = INFINITE_LENGTH, ROOT, cell
    if symbol >= FIRST_TERMINAL:
        token_count = min(get_token_count(arena, tail) + 1, INFINITE_LENGTH)
        record.visit, record.expansion = symbol - FIRST_TERMINAL, tail
    while cursor != EMPTY:
        trie_node = find_child(arena, trie_node, arena.nodes[cursor].left)
        if trie_node == ROOT:
            break
        record_work(arena, 1)
        cursor = arena.nodes[cursor].right
        if arena.trie[trie_node].token >= 0 and get_token_count(arena, cursor) < token_count:
            token_count = get_token_count(arena, cursor) + 1
            record.visit, record.expansion = arena.trie[trie_node].token, cursor
    record.cached_value = token_count
    return cell


@inlined
def _reverse_stack(arena: Arena, start: int) -> None:
    for offset in range((arena.stack_top - start) // 2):
        low, high = start + offset, arena.stack_top - 1 - offset
        arena.stack[low], arena.stack[high] = arena.stack[high], arena.stack[low]


@kernel
def build_ending(arena: Arena, state: int) -> int:
    """Returns the first cell. Builds from right to left, and caches each (node, following cell) pair."""
    start, cell = arena.stack_top, EMPTY
    if not arena.nodes[state].nullable:
        push_word(arena, state)
    while arena.stack_top > start:
        arena.stack_top -= 1
        node = arena.stack[arena.stack_top]
        if node < 0:  # the cache entry of a node whose parts are complete
            arena.nodes[~node].cached_value = cell
            continue
        kind = arena.nodes[node].kind
        if kind in (BYTES, TOKENS):
            cell = _prepend_symbol(arena, get_first_symbol(arena, node), cell)
            continue
        key = get_cache_entry(arena, _ENDING_BEFORE_CELL, node, cell)
        if arena.nodes[key].cached_value != 0:
            cell = arena.nodes[key].cached_value
            continue
        push_word(arena, ~key)
        parts_start = arena.stack_top
        if kind == ITEM:
            for index in range(write_item(arena, node, 0, limits.MAX_ENDING_BYTES) - 1, -1, -1):
                push_word(arena, FIRST_BYTE_NODE + arena.found[index])
        else:
            push_shortest_parts(arena, node, compute_min_length(arena, node))
        _reverse_stack(arena, parts_start)
    return cell
