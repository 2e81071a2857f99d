"""Slices: regular languages that contain most tokens, and that many lexemes allow entirely.

For such a lexeme, the slice's tokens are precomputed, and only the trie paths to other tokens are scanned.
llguidance slices its vocabulary similarly.
"""

import numpy as np

from grammar_engine.core.arena.interning import get_cache_entry
from grammar_engine.core.arena.layout import (
    COMPARED_STATES,
    FAIL,
    SLICE_TOKENS,
    UNBOUNDED,
    Arena,
    push_word,
    start_epoch,
)
from grammar_engine.core.arena.nodes import make_choice, make_repeat
from grammar_engine.core.arena.utf8 import push_code_points
from grammar_engine.core.automaton.derivatives import derive_without_items
from grammar_engine.core.automaton.expansions import (
    MAX_BYTE,
    MIN_BYTE,
    get_expansion,
    has_bit,
    is_first_set_subset,
)
from grammar_engine.core.jit import inlined, kernel
from grammar_engine.core.masks.token_sets import allocate_dense_set, pop_found
from grammar_engine.core.masks.trie import ROOT
from grammar_engine.core.masks.trie_scan import scan_trie_levels

# Rows of (slice, low, high), the widest slice first.
_RANGES = np.array(
    [
        # Strings, comments and unanchored patterns: no quote, backslash, control, U+2028 or U+2029.
        *((0, 0x20, 0x21), (0, 0x23, 0x5B), (0, 0x5D, 0x7E)),
        *((0, 0xA0, 0x2027), (0, 0x202A, 0xD7FF), (0, 0xE000, 0x10FFFF)),
        # Text up to some punctuation mark: the same, without any in ASCII.
        *((1, 0x20, 0x20), (1, 0x30, 0x39), (1, 0x41, 0x5A), (1, 0x61, 0x7A)),
        *((1, 0xA0, 0x2027), (1, 0x202A, 0xD7FF), (1, 0xE000, 0x10FFFF)),
        # Names.
        *((2, 0x41, 0x5A), (2, 0x61, 0x7A)),
        (3, 0x61, 0x7A),
    ]
)
SLICE_COUNT = 4
NO_SLICE = -1
_MAX_COMPARED_STATES = 2000
_ALLOWED, _NOT_ALLOWED = 1, 2  # cached results of `_allows_all_prefixes`


@kernel
def _make_slice_node(arena: Arena, slice_index: int) -> int:
    start = arena.stack_top
    for row in range(len(_RANGES)):
        if _RANGES[row, 0] == slice_index:
            push_code_points(arena, _RANGES[row, 1], _RANGES[row, 2])
    return make_repeat(arena, make_choice(arena, start), 0, UNBOUNDED)


@kernel
def _allows_all_prefixes(arena: Arena, state: int, texts: int) -> bool:
    """Whether `state` allows every prefix of `texts`. False beyond `_MAX_COMPARED_STATES` state pairs."""
    start, visited = arena.stack_top, start_epoch(arena)
    first = get_cache_entry(arena, COMPARED_STATES, texts, state)
    push_word(arena, first)
    index, result = start, _ALLOWED
    while index < arena.stack_top:
        pair = arena.nodes[arena.stack[index]]
        index += 1
        if pair.cached_value == _ALLOWED:
            continue
        expansion, other = get_expansion(arena, pair.left), get_expansion(arena, pair.right)
        if (
            pair.cached_value == _NOT_ALLOWED
            or index - start > _MAX_COMPARED_STATES
            or not is_first_set_subset(arena, expansion, other)
        ):
            result = _NOT_ALLOWED
            break
        previous = (0, 0)
        for byte in range(arena.cache[expansion + MIN_BYTE], arena.cache[expansion + MAX_BYTE] + 1):
            if has_bit(arena, expansion, byte):
                targets = (
                    derive_without_items(arena, pair.left, byte),
                    derive_without_items(arena, pair.right, byte),
                )
                if targets != previous:
                    previous, key = targets, get_cache_entry(arena, COMPARED_STATES, *targets)
                    if arena.nodes[key].mark != visited:
                        arena.nodes[key].mark = visited
                        push_word(arena, key)
    for key in arena.stack[start : arena.stack_top if result == _ALLOWED else start + 1]:
        arena.nodes[key].cached_value = result
    arena.stack_top = start
    return result == _ALLOWED


@kernel
def find_widest_slice(arena: Arena, trie_node: int, state: int) -> int:
    """Only the root and the tokens that start with a space are large enough to be sliced."""
    if trie_node != ROOT and trie_node != arena.space_node:
        return NO_SLICE
    probe = state
    for _ in range(arena.max_token_length):  # a fast check for a length limit
        probe = derive_without_items(arena, probe, ord("z"))
        if probe == FAIL:
            return NO_SLICE
    for slice_index in range(SLICE_COUNT):
        if _allows_all_prefixes(arena, state, _make_slice_node(arena, slice_index)):
            return slice_index
    return NO_SLICE


@inlined
def get_slice_flag(trie_node: int, slice_index: int) -> int:
    return 1 << (2 * slice_index + (trie_node != ROOT))


@kernel
def get_slice_tokens(arena: Arena, trie_node: int, slice_index: int) -> int:
    """Returns a dense token set, and flags the trie nodes that lead to tokens outside the slice."""
    key = arena.nodes[get_cache_entry(arena, SLICE_TOKENS, trie_node, slice_index)]
    if key.cached_value == 0:
        start, flag = arena.found_end, get_slice_flag(trie_node, slice_index)
        scan_trie_levels(arena, trie_node, _make_slice_node(arena, slice_index), 0, 0)
        tokens = pop_found(arena, start, allocate_dense_set(arena))
        for node in range(arena.trie_size - 1, ROOT, -1):
            record = arena.trie[node]
            if record.token >= 0 and not has_bit(arena, tokens + 1, record.token):
                record.outside_slices |= flag
            arena.trie[record.parent].outside_slices |= record.outside_slices
        key.cached_value = tokens
    return key.cached_value


@kernel
def prepare_slices(arena: Arena) -> None:
    for slice_index in range(SLICE_COUNT):
        get_slice_tokens(arena, ROOT, slice_index)
        get_slice_tokens(arena, arena.space_node, slice_index)
