"""The token trie of a vocabulary, and its breadth-first traversal with a state."""

import numpy as np

from grammar_engine import limits
from grammar_engine.core.arena.layout import (
    FAIL,
    ITEM,
    LEXEME,
    QUEUE_SIZE,
    Arena,
    record_work,
    require_capacity,
)
from grammar_engine.core.automaton.expansions import MAX_BYTE, MIN_BYTE, get_expansion, has_head
from grammar_engine.core.automaton.transitions import derive_expanded
from grammar_engine.core.jit import Int32Array, allocating, inlined, kernel

ROOT = 0
_LARGE_SUBTREE = 128  # tokens
_MAX_LINEAR_SEARCH = 8
_LOWER_CASE_BITS = (2**26 - 1) << (ord("a") & 31)


@allocating
def build_trie(arena: Arena, sorted_tokens: Int32Array) -> None:
    """`sorted_tokens` are the tokens that have text, sorted by their bytes."""
    # A node covers a run of the sorted tokens, which share their first `depth` bytes.
    capacity = min(arena.token_start[arena.token_count] + 1, limits.MAX_TRIE_NODES)
    range_starts, range_ends = np.zeros((2, capacity), np.int32)
    range_ends[ROOT] = len(sorted_tokens)
    node, node_count = ROOT, 1
    while node < node_count:
        record = arena.trie[node]
        index, end, depth = range_starts[node], range_ends[node], record.depth
        record.token, record.first_child = -1, node_count
        record.is_large = node == ROOT or end - index >= _LARGE_SUBTREE
        previous_byte = -1
        while index < end:
            token = sorted_tokens[index]
            position = arena.token_start[token] + depth
            record.max_length = max(
                record.max_length, arena.token_start[token + 1] - arena.token_start[token]
            )
            if position == arena.token_start[token + 1]:
                arena.has_duplicates |= record.token >= 0
                arena.next_duplicate[token], record.token = record.token, token
            else:
                if arena.token_text[position] != previous_byte:
                    if node_count == capacity:
                        raise ValueError("the vocabulary has too many distinct token prefixes")
                    arena.trie[node_count].byte = previous_byte = arena.token_text[position]
                    arena.trie[node_count].parent = node
                    if node == ROOT and previous_byte == ord(" "):
                        arena.space_node = node_count
                    range_starts[node_count], arena.trie[node_count].depth = index, depth + 1
                    node_count += 1
                range_ends[node_count - 1] = index + 1
            index += 1
        record.child_count = node_count - record.first_child
        node += 1
    arena.trie_size = node_count


@inlined
def enqueue_node(arena: Arena, trie_node: int, state: int) -> None:
    arena.queue[arena.queue_end].trie_node, arena.queue[arena.queue_end].state = trie_node, state
    arena.queue_end += 1


@inlined
def accept_node(arena: Arena, trie_node: int, state: int) -> None:
    """Records that the bytes up to `trie_node` are allowed and lead to `state`."""
    record = arena.trie[trie_node]
    # Branchless: always written, and conditionally counted. A branch would be mispredicted half the time.
    arena.found[arena.found_end] = record.token
    arena.found_end += record.token >= 0
    arena.queue[arena.queue_end].trie_node, arena.queue[arena.queue_end].state = trie_node, state
    arena.queue_end += record.child_count > 0


@inlined
def require_queue_capacity(arena: Arena, entry_count: int) -> None:
    record_work(arena, entry_count)
    require_capacity(max(arena.queue_end, arena.found_end) + entry_count < QUEUE_SIZE)


@inlined
def _bisect_children(arena: Arena, low: int, high: int, byte: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        if arena.trie[middle].byte < byte:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def find_child(arena: Arena, trie_node: int, byte: int) -> int:
    """Returns ROOT if `trie_node` has no child for `byte`."""
    end = arena.trie[trie_node].first_child + arena.trie[trie_node].child_count
    child = _bisect_children(arena, arena.trie[trie_node].first_child, end, byte)
    return child if child < end and arena.trie[child].byte == byte else ROOT


@inlined
def get_candidate_children(arena: Arena, trie_node: int, expansion: int) -> range:
    """Returns a superset of the children whose byte is a first byte of `expansion`."""
    start = arena.trie[trie_node].first_child
    end = start + arena.trie[trie_node].child_count
    if end - start > _MAX_LINEAR_SEARCH:
        start = _bisect_children(arena, start, end, arena.cache[expansion + MIN_BYTE])
        end = _bisect_children(arena, start, end, arena.cache[expansion + MAX_BYTE] + 1)
    return range(start, end)


@inlined
def should_use_lexeme_masks(arena: Arena, trie_node: int, expansion: int) -> bool:
    """Always true for an ITEM head, which has a new state for every text and so is slow to traverse."""
    return has_head(arena, expansion, 1 << ITEM | arena.trie[trie_node].is_large << LEXEME)


@inlined
def _should_scan(arena: Arena, trie_node: int, expansion: int) -> bool:
    """A state that allows all lowercase letters allows most of a subtree.

    The root is never scanned, since lexemes may start after the first letter.
    """
    allows_letters = arena.cache[expansion + (ord("a") >> 5)] & _LOWER_CASE_BITS == _LOWER_CASE_BITS
    return allows_letters and arena.trie[trie_node].is_large and trie_node != ROOT


@kernel
def process_queue(arena: Arena, index: int, stops_at_fast_paths: bool) -> int:
    """Traverses the trie breadth first from the queue's `index`, and adds allowed tokens to `found`.

    Returns the index at which it stopped: the queue's end, or an entry that needs lexeme masks or a scan.
    """
    while index < arena.queue_end:
        trie_node, state = arena.queue[index].trie_node, arena.queue[index].state
        expansion = get_expansion(arena, state)
        if stops_at_fast_paths and (
            should_use_lexeme_masks(arena, trie_node, expansion) or _should_scan(arena, trie_node, expansion)
        ):
            break
        require_queue_capacity(arena, arena.trie[trie_node].child_count)
        for child in get_candidate_children(arena, trie_node, expansion):
            target = derive_expanded(arena, state, expansion, arena.trie[child].byte)
            if target != FAIL:
                accept_node(arena, child, target)
        index += 1
    return index
