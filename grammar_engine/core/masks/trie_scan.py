"""Scans a large subtree of the trie level by level, several times faster per node than the queue.

The children of adjacent nodes are adjacent, so each level of a subtree is a few long ranges. Scanning a
range has no data-dependent branch: under a rejected byte, the state is FAIL.
"""

from numba import uint64 as unsigned  # an unsigned index has no wraparound check

from grammar_engine.core.arena.layout import FAIL, UNKNOWN, Arena
from grammar_engine.core.automaton.expansions import TRANSITION_ROW, find_highest_bit, find_lowest_bit
from grammar_engine.core.automaton.transitions import derive_byte
from grammar_engine.core.jit import inlined, kernel
from grammar_engine.core.masks.trie import require_queue_capacity

_BLOCK_SIZE = 32  # a range is trimmed to its live nodes in blocks of this size


@inlined
def _derive_block(arena: Arena, start: int, end: int) -> tuple[int, int]:
    """Sets `state_at`. Returns bitmasks of the live nodes and of those with a live parent, from `start`."""
    cache = arena.cache
    live = with_live_parent = 0
    for node in range(end - 1, start - 1, -1):
        record = arena.trie[unsigned(node)]
        byte, state = record.byte, arena.state_at[unsigned(record.parent)]
        expansion = arena.nodes[unsigned(state)].expansion
        allowed = cache[unsigned(expansion + (byte >> 5))] >> (byte & 31) & 1
        target = cache[unsigned(cache[unsigned(expansion + TRANSITION_ROW)] + byte)] & -allowed
        if target == UNKNOWN:
            target = derive_byte(arena, state, byte)
        arena.state_at[unsigned(node)] = target
        live = 2 * live + (target != FAIL)
        with_live_parent = 2 * with_live_parent + (state != FAIL)
    return live, with_live_parent


@inlined
def _find_tokens(arena: Arena, start: int, end: int, live: int, min_length: int, flag: int) -> int:
    """Adds tokens to `found`. Returns the live nodes whose subtrees still need to be scanned."""
    found_end, relevant = arena.found_end, 0
    for node in range(start, end):
        record = arena.trie[unsigned(node)]
        arena.found[unsigned(found_end)] = record.token
        found_end += live >> (node - start) & (record.token >= 0)
        is_relevant = (record.max_length >= min_length) | (record.outside_slices & flag != 0)
        relevant |= is_relevant << (node - start)
    arena.found_end = found_end
    return live & relevant


@kernel
def scan_trie_levels(arena: Arena, top: int, state: int, min_length: int, flag: int) -> int:
    """Adds to `found` the tokens under `top` that `state` allows, and sets `state_at`.

    It may skip tokens shorter than `min_length`, unless they are outside the slice of `flag`. Lists in
    `rejected` the nodes whose byte is the first rejected one on their path, and returns their count.
    """
    trie, ranges = arena.trie, arena.ranges
    arena.state_at[top] = state
    ranges[0].start, ranges[0].end = trie[top].first_child, trie[top].first_child + trie[top].child_count
    range_index, range_count, rejected_count = 0, 1, 0
    while range_index < range_count:
        require_queue_capacity(arena, ranges[range_index].end - ranges[range_index].start)
        for block in range(ranges[range_index].start, ranges[range_index].end, _BLOCK_SIZE):
            block_end = min(block + _BLOCK_SIZE, ranges[range_index].end)
            live, with_live_parent = _derive_block(arena, block, block_end)
            newly_rejected = with_live_parent & ~live
            while newly_rejected != 0:
                arena.rejected[rejected_count] = block + find_lowest_bit(newly_rejected)
                rejected_count += 1
                newly_rejected &= newly_rejected - 1
            if live != 0:
                live = _find_tokens(arena, block, block_end, live, min_length, flag)
            if live == 0:
                continue
            first, last = trie[block + find_lowest_bit(live)], trie[block + find_highest_bit(live)]
            start, end = first.first_child, last.first_child + last.child_count
            if range_count - 1 > range_index and ranges[range_count - 1].end == start:
                ranges[range_count - 1].end = end
            elif start < end:
                ranges[range_count].start, ranges[range_count].end = start, end
                range_count += 1
        range_index += 1
    return rejected_count
