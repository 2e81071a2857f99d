"""A state's token mask, cached as a mask descriptor: token sets to unite, and tokens to remove."""

from grammar_engine.core.arena.layout import (
    FAIL,
    ITEM,
    LEXEME,
    TOKENS,
    Arena,
    push_word,
    reserve_cache,
    start_epoch,
)
from grammar_engine.core.automaton.expansions import get_expansion, get_head_offsets, select_byte_heads
from grammar_engine.core.automaton.transitions import derive_token
from grammar_engine.core.jit import Int32Array, inlined, kernel
from grammar_engine.core.masks.bound_relaxation import canonicalize_for_mask
from grammar_engine.core.masks.item_masks import enqueue_item_exits
from grammar_engine.core.masks.lexeme_masks import (
    INNER_TOKENS,
    NO_BLOCKED_EXITS,
    enqueue_exits,
    get_lexeme_mask,
)
from grammar_engine.core.masks.token_sets import (
    DENSE,
    add_to_mask,
    clear_bit,
    copy_to_mask,
    make_terminal_set,
    pop_found,
    pop_union,
    set_bit,
)
from grammar_engine.core.masks.trie import (
    ROOT,
    enqueue_node,
    process_queue,
    require_queue_capacity,
    should_use_lexeme_masks,
)
from grammar_engine.core.masks.trie_scan import scan_trie_levels

# The layout of a mask descriptor in the cache. If there is a dense set, it is the first.
_SET_COUNT = 0
_REJECTED_COUNT = 1
_SETS = 2  # followed by the rejected tokens
_MAX_SETS = 8


@kernel
def _apply_lexeme_masks(arena: Arena, trie_node: int, expansion: int) -> None:
    for pair in get_head_offsets(arena, expansion):
        head, continuation = arena.nodes[arena.cache[pair]], arena.cache[pair + 1]
        if head.kind == LEXEME or head.kind == ITEM:
            lexeme_mask = get_lexeme_mask(arena, trie_node, head.left)
            if arena.cache[arena.cache[lexeme_mask + INNER_TOKENS]] != 0:
                push_word(arena, arena.cache[lexeme_mask + INNER_TOKENS])
            if head.kind == ITEM:
                enqueue_item_exits(arena, trie_node, arena.cache[pair], lexeme_mask, continuation)
            else:
                enqueue_exits(arena, lexeme_mask, continuation, NO_BLOCKED_EXITS)


@kernel
def _collect_tokens(arena: Arena, state: int) -> None:
    """Adds allowed tokens to `found`, and pushes token sets. Pushes ~token if it is context-dependent."""
    arena.queue_end = arena.found_end = 0
    enqueue_node(arena, ROOT, state)
    index = process_queue(arena, 0, True)
    while index < arena.queue_end:
        position = arena.queue[index]
        expansion = get_expansion(arena, position.state)
        if should_use_lexeme_masks(arena, position.trie_node, expansion):
            _apply_lexeme_masks(arena, position.trie_node, expansion)
            position.state = select_byte_heads(arena, expansion)
        else:
            scan_trie_levels(arena, position.trie_node, position.state, 0, 0)
            index += 1
        index = process_queue(arena, index, True)
    for pair in get_head_offsets(arena, get_expansion(arena, state)):
        if arena.nodes[arena.cache[pair]].kind == TOKENS:
            push_word(arena, make_terminal_set(arena, arena.cache[pair]))


@inlined
def _has_dependent_tokens(arena: Arena, start: int) -> bool:
    minimum = 0
    for entry in arena.stack[start : arena.stack_top]:
        minimum = min(minimum, entry)
    return minimum < 0


@kernel
def _check_dependent_tokens(arena: Arena, state: int, start: int) -> int:
    """Moves context-dependent tokens from the stack to `found` or `rejected`. Returns the rejected count."""
    rejected_count, sets_end, checked = 0, start, start_epoch(arena)
    require_queue_capacity(arena, arena.stack_top - start)
    for token in arena.found[: arena.found_end]:
        arena.token_mark[token] = checked
    for index in range(start, arena.stack_top):
        token = ~arena.stack[index]
        if token < 0:
            arena.stack[sets_end] = arena.stack[index]
            sets_end += 1
        elif arena.token_mark[token] != checked:
            arena.token_mark[token] = checked
            if derive_token(arena, state, token) != FAIL:
                arena.found[arena.found_end] = token
                arena.found_end += 1
                continue
            while token >= 0:
                arena.rejected[rejected_count] = token
                rejected_count += 1
                token = arena.next_duplicate[token]
    arena.stack_top = sets_end
    return rejected_count


@kernel
def _build_mask_descriptor(arena: Arena, state: int) -> int:
    start = arena.stack_top
    _collect_tokens(arena, state)
    rejected_count = (
        _check_dependent_tokens(arena, state, start) if _has_dependent_tokens(arena, start) else 0
    )
    push_word(arena, pop_found(arena, 0, 0))
    if arena.stack_top - start > _MAX_SETS:
        push_word(arena, pop_union(arena, start))

    set_count = arena.stack_top - start
    arena.stack_top = start
    descriptor = reserve_cache(arena, _SETS + set_count + rejected_count)
    arena.cache[descriptor + _SET_COUNT] = set_count
    arena.cache[descriptor + _REJECTED_COUNT] = rejected_count
    sets = arena.cache[descriptor + _SETS : descriptor + _SETS + set_count]
    for index in range(set_count):
        sets[index] = arena.stack[start + index]
        if arena.cache[sets[index]] == DENSE:
            sets[0], sets[index] = sets[index], sets[0]
    for index in range(rejected_count):
        arena.cache[descriptor + _SETS + set_count + index] = arena.rejected[index]
    return descriptor


@kernel
def fill_mask(arena: Arena, state: int, mask: Int32Array) -> None:
    record = arena.nodes[state]
    if record.cached_value == 0:
        relaxed = canonicalize_for_mask(arena, state)
        if arena.nodes[relaxed].cached_value == 0:
            arena.nodes[relaxed].cached_value = _build_mask_descriptor(arena, relaxed)
        record.cached_value = arena.nodes[relaxed].cached_value

    next_set = record.cached_value + _SETS
    sets_end = next_set + arena.cache[record.cached_value + _SET_COUNT]
    if arena.cache[arena.cache[next_set]] == DENSE:
        copy_to_mask(arena, arena.cache[next_set], mask)
        mask[arena.mask_words :] = 0
        next_set += 1
    else:
        mask[:] = 0
    for token_set in arena.cache[next_set:sets_end]:
        add_to_mask(arena, token_set, mask)
    for token in arena.cache[sets_end : sets_end + arena.cache[record.cached_value + _REJECTED_COUNT]]:
        clear_bit(mask, token)
    if record.nullable:
        for token in arena.end_tokens[: arena.end_token_count]:
            set_bit(mask, token)
