"""Lexeme masks: the context-independent tokens of a lexeme under one trie node, shared by all grammars.

A lexeme mask contains the tokens that stay inside the lexeme, and its exits: the trie nodes one byte after
a position where the lexeme may end. Only tokens under an exit depend on the lexeme's continuation.
"""

from grammar_engine.core.arena.interning import get_cache_entry
from grammar_engine.core.arena.layout import (
    FAIL,
    LEXEME_MASK,
    UNBOUNDED,
    Arena,
    push_word,
    record_work,
    reserve_cache,
    start_epoch,
)
from grammar_engine.core.arena.nodes import BYTE_SET_WORDS
from grammar_engine.core.automaton.expansions import find_lowest_bit, get_expansion
from grammar_engine.core.automaton.transitions import derive_expanded
from grammar_engine.core.jit import inlined, kernel
from grammar_engine.core.masks.bound_relaxation import canonicalize_for_mask, relax_bounds
from grammar_engine.core.masks.slices import NO_SLICE, find_widest_slice, get_slice_flag, get_slice_tokens
from grammar_engine.core.masks.token_sets import DENSE, pop_found, select_shorter_tokens
from grammar_engine.core.masks.trie import ROOT, accept_node, require_queue_capacity
from grammar_engine.core.masks.trie_scan import scan_trie_levels

# A lexeme mask in the cache is a 256-bit mask of the exits' bytes, followed by these words.
INNER_TOKENS = 8
_EXIT_STARTS = 9  # 257 words: the offset of each byte's exits
_EXITS = _EXIT_STARTS + 257

NO_BLOCKED_EXITS = -1
_SHORT_TOKEN = 6  # bytes


@kernel
def _push_exits(arena: Arena, top: int, rejected_count: int) -> int:
    """Pushes the exits on paths to rejected nodes. All tokens under other exits are inner tokens.

    Returns the trie mark of the nodes on those paths.
    """
    visited = start_epoch(arena)
    for rejected_node in arena.rejected[:rejected_count]:
        node, parent = rejected_node, arena.trie[rejected_node].parent
        while parent != top and arena.trie_mark[node] != visited:
            arena.trie_mark[node] = visited
            if arena.nodes[arena.state_at[parent]].nullable:
                push_word(arena, node)
            node, parent = parent, arena.trie[parent].parent
    return visited


@kernel
def _scan_outside_slice(arena: Arena, trie_node: int, state: int, slice_index: int) -> int:
    """Like the next two functions, returns the set of inner tokens and pushes the exits."""
    slice_set = select_shorter_tokens(arena, get_slice_tokens(arena, trie_node, slice_index), UNBOUNDED)
    start = arena.found_end
    _push_exits(
        arena,
        trie_node,
        scan_trie_levels(arena, trie_node, state, UNBOUNDED, get_slice_flag(trie_node, slice_index)),
    )
    return pop_found(arena, start, slice_set)


@kernel
def _scan_long_tokens(arena: Arena, state: int, similar: int, bound: int) -> int:
    """`similar` is a dense lexeme mask of the root that is exact for tokens shorter than `bound`."""
    start = arena.found_end
    visited = _push_exits(arena, ROOT, scan_trie_levels(arena, ROOT, state, bound, 0))
    for exit_node in arena.cache[similar + _EXITS : similar + _EXITS + arena.cache[similar + _EXITS - 1]]:
        if arena.trie[exit_node].depth < bound and arena.trie_mark[exit_node] != visited:
            push_word(arena, exit_node)
    return pop_found(arena, start, select_shorter_tokens(arena, arena.cache[similar + INNER_TOKENS], bound))


@kernel
def _scan_all_tokens(arena: Arena, trie_node: int, state: int) -> int:
    start = arena.found_end
    _push_exits(arena, trie_node, scan_trie_levels(arena, trie_node, state, 0, 0))
    return pop_found(arena, start, 0)


@kernel
def _record_lexeme_mask(arena: Arena, inner_tokens: int, stack_start: int) -> int:
    """Pops the exits into a new lexeme mask."""
    exits = arena.stack[stack_start : arena.stack_top]
    arena.stack_top = stack_start
    record_work(arena, len(exits))
    lexeme_mask = reserve_cache(arena, _EXITS + len(exits))
    arena.cache[lexeme_mask : lexeme_mask + _EXITS] = 0
    arena.cache[lexeme_mask + INNER_TOKENS] = inner_tokens
    # Counting sort by byte: each start is initialized to its group's end, and decremented per exit.
    starts = arena.cache[lexeme_mask + _EXIT_STARTS : lexeme_mask + _EXITS]
    for exit_node in exits:
        byte = arena.trie[exit_node].byte
        starts[byte] += 1
        arena.cache[lexeme_mask + (byte >> 5)] |= 1 << (byte & 31)
    for byte in range(256):
        starts[byte + 1] += starts[byte]
    for exit_node in exits:
        byte = arena.trie[exit_node].byte
        starts[byte] -= 1
        arena.cache[lexeme_mask + _EXITS + starts[byte]] = exit_node
    return lexeme_mask


@kernel
def _find_lexeme_mask(arena: Arena, trie_node: int, state: int, may_relax: bool) -> int:
    key = arena.nodes[get_cache_entry(arena, LEXEME_MASK, state, trie_node)]
    if key.cached_value != 0:
        return key.cached_value
    start, inner_tokens = arena.stack_top, 0
    slice_index = find_widest_slice(arena, trie_node, state)
    if slice_index != NO_SLICE:
        inner_tokens = _scan_outside_slice(arena, trie_node, state, slice_index)
    elif trie_node == ROOT and may_relax and arena.nodes[state].max_bound > _SHORT_TOKEN:
        # Near a bound every count has its own mask, but they agree on short tokens, the majority.
        relaxed, bound = relax_bounds(arena, state, _SHORT_TOKEN)
        similar = _find_lexeme_mask(arena, trie_node, relaxed, not may_relax)
        if arena.cache[arena.cache[similar + INNER_TOKENS]] == DENSE:
            inner_tokens = _scan_long_tokens(arena, state, similar, bound)
    if inner_tokens == 0:
        inner_tokens = _scan_all_tokens(arena, trie_node, state)
    key.cached_value = _record_lexeme_mask(arena, inner_tokens, start)
    return key.cached_value


@inlined
def get_lexeme_mask(arena: Arena, trie_node: int, state: int) -> int:
    return _find_lexeme_mask(arena, trie_node, canonicalize_for_mask(arena, state), True)


@kernel
def enqueue_exits(arena: Arena, lexeme_mask: int, continuation: int, blocked: int) -> None:
    """Enqueues each exit with the state `continuation`, except those whose trie mark is `blocked`."""
    expansion = get_expansion(arena, continuation)
    for word in range(BYTE_SET_WORDS):
        shared_bytes = arena.cache[lexeme_mask + word] & arena.cache[expansion + word] & 0xFFFFFFFF
        while shared_bytes != 0:
            byte = 32 * word + find_lowest_bit(shared_bytes)
            shared_bytes &= shared_bytes - 1
            target = derive_expanded(arena, continuation, expansion, byte)
            if target == FAIL:
                continue
            first = arena.cache[lexeme_mask + _EXIT_STARTS + byte]
            end = arena.cache[lexeme_mask + _EXIT_STARTS + byte + 1]
            require_queue_capacity(arena, end - first)
            for exit_node in arena.cache[lexeme_mask + _EXITS + first : lexeme_mask + _EXITS + end]:
                if blocked == NO_BLOCKED_EXITS or arena.trie_mark[exit_node] != blocked:
                    accept_node(arena, exit_node, target)
