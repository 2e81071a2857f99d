"""The shortest text that completes a state, and its minimal tokenization.

The text is written to `found` as symbols: bytes, and from `FIRST_TERMINAL` on, the tokens of terminals.
"""

from grammar_engine import limits
from grammar_engine.core.arena.interning import get_cache_entry, intern_node
from grammar_engine.core.arena.layout import (
    BYTES,
    CHOICE,
    CONCAT,
    EXHAUSTED_SEARCH_LENGTH,
    ITEM,
    KEY_PREFIX,
    REPEAT,
    SERIES,
    TEXT,
    TOKENS,
    UNORDERED,
    WALK,
    Arena,
    push_word,
    record_work,
)
from grammar_engine.core.arena.nodes import make_first_item, make_repeat
from grammar_engine.core.automaton.derivatives import derive_without_items
from grammar_engine.core.automaton.distinct import can_end_item, make_item_continuation
from grammar_engine.core.automaton.expansions import find_lowest_bit, get_expansion, has_bit, list_has_bit
from grammar_engine.core.endings.lengths import (
    INFINITE_LENGTH,
    compute_min_length,
    find_shortest_edge,
    select_shortest_member,
)
from grammar_engine.core.jit import Int32Array, inlined, kernel
from grammar_engine.core.masks.trie import ROOT, find_child

NO_ENDING = -1
FIRST_TERMINAL = 256
_FIRST_LETTER, _FIRST_DIGIT = ord("a"), ord("0")


@inlined
def _get_byte_by_rank(rank: int) -> int:
    """Orders letters and digits first: as filler they are more readable and need fewer tokens."""
    if rank < 256 - _FIRST_LETTER:
        return _FIRST_LETTER + rank
    return (rank - (256 - _FIRST_LETTER) + _FIRST_DIGIT) % _FIRST_LETTER


@kernel
def get_first_symbol(arena: Arena, node: int) -> int:
    index, words = 0, arena.nodes[node].left
    if arena.nodes[node].kind == BYTES:
        while not list_has_bit(arena, node, _get_byte_by_rank(index)):
            index += 1
        return _get_byte_by_rank(index)
    while arena.lists[words + index] == 0:
        index += 1
    return FIRST_TERMINAL + 32 * index + find_lowest_bit(arena.lists[words + index])


@kernel
def _find_unused_value(arena: Arena, head: int, start: int, end: int) -> int:
    """Searches depth first for a suffix of the ITEM `head` that is not excluded and ends by `end`.

    Returns the suffix's end offset, or `NO_ENDING`.
    """
    items, exclusions, ranks = arena.state_at, arena.rejected, arena.found
    items[start], exclusions[start], ranks[start] = arena.nodes[head].left, arena.nodes[head].right, -1
    offset = start
    while offset >= start:
        ranks[offset] += 1
        if ranks[offset] == 256:
            key = get_cache_entry(arena, EXHAUSTED_SEARCH_LENGTH, items[offset], exclusions[offset])
            arena.nodes[key].cached_value = end - offset
            offset -= 1
            continue
        byte = _get_byte_by_rank(ranks[offset])
        if not has_bit(arena, get_expansion(arena, items[offset]), byte):
            continue
        item = derive_without_items(arena, items[offset], byte)
        excluded = derive_without_items(arena, exclusions[offset], byte)
        if can_end_item(arena, item, excluded):
            for index in range(start, offset + 1):
                arena.found[index] = _get_byte_by_rank(ranks[index])
            return offset + 1
        capacity = end - offset - 1
        if compute_min_length(arena, item) > capacity:
            continue
        if (
            arena.nodes[get_cache_entry(arena, EXHAUSTED_SEARCH_LENGTH, item, excluded)].cached_value
            < capacity
        ):
            offset += 1
            items[offset], exclusions[offset], ranks[offset] = item, excluded, -1
    return NO_ENDING


@kernel
def write_item(arena: Arena, head: int, start: int, capacity: int) -> int:
    """Writes the item's shortest suffix, pushes its continuation, and returns the end offset."""
    for max_end in range(start + compute_min_length(arena, arena.nodes[head].left), capacity + 1):
        end = _find_unused_value(arena, head, start, max_end)
        if end != NO_ENDING:
            text = arena.nodes[head].minimum
            for byte in arena.found[start:end]:
                text = intern_node(arena, TEXT, text, byte, 0, 0, False, 0)
            _push_unless_nullable(arena, make_item_continuation(arena, arena.nodes[head].maximum, text, True))
            return end
    return capacity + 1


@inlined
def _push_unless_nullable(arena: Arena, node: int) -> None:
    if not arena.nodes[node].nullable:
        push_word(arena, node)


@kernel
def push_shortest_parts(arena: Arena, node: int, length: int) -> None:
    """Pushes the parts of the shortest text of `node`, with the first part on top."""
    record = arena.nodes[node]
    if record.kind == CONCAT and record.nullable:
        push_word(arena, record.left if compute_min_length(arena, record.left) == length else record.right)
    elif record.kind == CONCAT:
        _push_unless_nullable(arena, record.right)
        _push_unless_nullable(arena, record.left)
    elif record.kind == CHOICE:
        index = record.left
        while compute_min_length(arena, arena.lists[index]) != length:
            index += 1
        push_word(arena, arena.lists[index])
    elif record.kind == REPEAT:
        if record.minimum > 1:
            push_word(arena, make_repeat(arena, record.left, record.minimum - 1, record.minimum - 1))
        push_word(arena, record.left)
    elif record.kind == UNORDERED or record.kind == KEY_PREFIX:
        push_word(arena, select_shortest_member(arena, node))
    elif record.kind == WALK:
        label, rest = find_shortest_edge(arena, node)
        _push_unless_nullable(arena, rest)
        push_word(arena, label)
    else:
        push_word(arena, make_first_item(arena, node) if record.kind == SERIES else record.left)


@kernel
def _write_text(arena: Arena, state: int, capacity: int) -> int:
    start, length = arena.stack_top, 0
    _push_unless_nullable(arena, state)
    while arena.stack_top > start:
        arena.stack_top -= 1
        node = arena.stack[arena.stack_top]
        min_length = compute_min_length(arena, node)
        if length + min_length > capacity:
            return NO_ENDING
        if arena.nodes[node].kind == BYTES or arena.nodes[node].kind == TOKENS:
            arena.found[length] = get_first_symbol(arena, node)
            length += 1
        elif arena.nodes[node].kind == ITEM:
            length = write_item(arena, node, length, capacity)
        else:
            push_shortest_parts(arena, node, min_length)
    return length if length <= capacity else NO_ENDING


@kernel
def _choose_tokens(arena: Arena, length: int) -> int:
    """Computes for each offset in `found` the minimum token count of the suffix, and its first token."""
    counts, first_tokens = arena.state_at, arena.rejected
    counts[length] = 0
    for start in range(length - 1, -1, -1):
        counts[start], node = INFINITE_LENGTH, ROOT
        if arena.found[start] >= FIRST_TERMINAL:
            counts[start], first_tokens[start] = counts[start + 1] + 1, ~(arena.found[start] - FIRST_TERMINAL)
        for end in range(start + 1, length + 1):
            node = find_child(arena, node, arena.found[end - 1])
            if node == ROOT:
                break
            record_work(arena, 1)
            if arena.trie[node].token >= 0 and counts[end] < counts[start]:
                counts[start], first_tokens[start] = counts[end] + 1, arena.trie[node].token
    return counts[0]


@kernel
def write_shortest_ending(arena: Arena, state: int, tokens: Int32Array) -> int:
    """Returns the token count, or `NO_ENDING` if it exceeds `len(tokens)`."""
    length = _write_text(
        arena, state, min(len(tokens) * max(arena.max_token_length, 1), limits.MAX_ENDING_BYTES)
    )
    if length == NO_ENDING or _choose_tokens(arena, length) > len(tokens):
        return NO_ENDING
    counts, first_tokens, offset = arena.state_at, arena.rejected, 0
    for index in range(counts[0]):
        token = first_tokens[offset]
        tokens[index] = token if token >= 0 else ~token
        offset += arena.token_start[token + 1] - arena.token_start[token] if token >= 0 else 1
    return counts[0]
