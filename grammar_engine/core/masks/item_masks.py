"""The part of a mask that an item of a distinct series allows.

The item's lexeme mask decides all tokens but the context-dependent ones: those that encode an excluded
value, and those that reach the next item, which depends on this item's text. They are pushed as ~token and
then checked individually.
"""

from grammar_engine.core.arena.interning import get_cache_entry
from grammar_engine.core.arena.layout import (
    EMPTY,
    EXTRA_MEMBER,
    FAIL,
    FIRST_BYTE_NODE,
    TOKENS_CROSSING_MEMBER,
    TOKENS_CROSSING_SEPARATOR,
    Arena,
    push_word,
    reserve_cache,
    start_epoch,
)
from grammar_engine.core.arena.nodes import (
    PART_AFTER,
    PART_ITEM,
    PART_SEPARATOR,
    get_series_part,
    make_any_bytes,
    make_binary_choice,
    make_concat,
    unwrap_lexeme,
)
from grammar_engine.core.automaton.derivatives import derive_without_items
from grammar_engine.core.automaton.distinct import can_end_item, can_extend_item, make_item_continuation
from grammar_engine.core.automaton.expansions import get_expansion, has_bit
from grammar_engine.core.automaton.unordered import make_extra_tail
from grammar_engine.core.jit import kernel
from grammar_engine.core.masks.lexeme_masks import NO_BLOCKED_EXITS, enqueue_exits
from grammar_engine.core.masks.trie import (
    enqueue_node,
    get_candidate_children,
    process_queue,
    require_queue_capacity,
)

_MAX_CHECKED_TOKENS = 12  # each costs a pass over the item's text
_QUOTE, _LETTER = b'"z'


@kernel
def _traverse_exclusions(arena: Arena, top: int, item: int, excluded: int) -> int:
    """Pushes the tokens that lead only to excluded values, as context-dependent.

    Returns the trie mark of the exits that follow an excluded value.
    """
    blocked = start_epoch(arena)
    index = queue_start = arena.queue_end
    require_queue_capacity(arena, 1)
    enqueue_node(arena, top, excluded)
    arena.state_at[top] = item
    while index < arena.queue_end:
        parent, excluded = arena.queue[index].trie_node, arena.queue[index].state
        record, expansion = arena.trie[parent], get_expansion(arena, excluded)
        if arena.nodes[excluded].nullable:
            arena.trie_mark[record.first_child : record.first_child + record.child_count] = blocked
        require_queue_capacity(arena, record.child_count)
        for child in get_candidate_children(arena, parent, expansion):
            byte, token = arena.trie[child].byte, arena.trie[child].token
            if not has_bit(arena, expansion, byte):
                continue
            item = derive_without_items(arena, arena.state_at[parent], byte)
            if item != FAIL:
                rest = derive_without_items(arena, excluded, byte)
                if token >= 0 and not (can_end_item(arena, item, rest) or can_extend_item(arena, item, rest)):
                    push_word(arena, ~token)
                if arena.trie[child].child_count > 0:
                    arena.state_at[child] = item
                    enqueue_node(arena, child, rest)
        index += 1
    arena.queue_end = queue_start
    return blocked


@kernel
def _find_exit_tokens(arena: Arena, lexeme_mask: int, continuation: int) -> None:
    queue_start = arena.queue_end
    enqueue_exits(arena, lexeme_mask, continuation, NO_BLOCKED_EXITS)
    process_queue(arena, queue_start, False)
    arena.queue_end = queue_start


@kernel
def _find_tokens_crossing_separator(arena: Arena, lexeme_mask: int, owner: int) -> int:
    """Returns the cache offset of their count, which their ids follow."""
    is_member = arena.nodes[owner].kind == EXTRA_MEMBER
    cache_id = TOKENS_CROSSING_MEMBER if is_member else TOKENS_CROSSING_SEPARATOR
    key = arena.nodes[get_cache_entry(arena, cache_id, arena.nodes[owner].left, lexeme_mask)]
    if key.cached_value != 0:
        return key.cached_value
    after, start = get_series_part(arena, owner, PART_AFTER), arena.found_end
    _find_exit_tokens(arena, lexeme_mask, after)
    ends_before_separator = start_epoch(arena)
    for token in arena.found[start : arena.found_end]:
        arena.token_mark[token] = ends_before_separator
    arena.found_end = start
    next_item = make_concat(
        arena, EMPTY if is_member else get_series_part(arena, owner, PART_ITEM), make_any_bytes(arena)
    )
    separated = make_concat(arena, get_series_part(arena, owner, PART_SEPARATOR), next_item)
    _find_exit_tokens(arena, lexeme_mask, make_concat(arena, after, separated))
    tokens, count = reserve_cache(arena, 1 + arena.found_end - start), 0
    for token in arena.found[start : arena.found_end]:
        if arena.token_mark[token] != ends_before_separator:
            count += 1
            arena.cache[tokens + count] = token
    arena.found_end = start
    arena.cache[tokens], key.cached_value = count, tokens
    return tokens


@kernel
def _make_key_independent_tail(arena: Arena, owner: int, continuation: int) -> int:
    """Returns texts that may follow the value of the EXTRA_MEMBER `owner`, independently of its key.

    If the set of keys is infinite, that includes the separator and the next opening quote. Few tokens are
    longer, so few are context-dependent.
    """
    tail = make_extra_tail(arena, owner, arena.nodes[owner].right, True)
    independent_tail = continuation if arena.nodes[tail].nullable else FAIL
    content = derive_without_items(
        arena, unwrap_lexeme(arena, get_series_part(arena, owner, PART_ITEM)), _QUOTE
    )
    if tail != EMPTY and content != FAIL and derive_without_items(arena, content, _LETTER) == content:
        next_key = make_concat(arena, get_series_part(arena, owner, PART_SEPARATOR), FIRST_BYTE_NODE + _QUOTE)
        independent_tail = make_binary_choice(arena, independent_tail, next_key)
    return EMPTY if independent_tail == FAIL else independent_tail


@kernel
def enqueue_item_exits(arena: Arena, trie_node: int, head: int, lexeme_mask: int, continuation: int) -> None:
    item, owner = arena.nodes[head], arena.nodes[head].maximum
    dependent_count = 0
    if arena.nodes[owner].maximum > 1:
        tokens = _find_tokens_crossing_separator(arena, lexeme_mask, owner)
        dependent_count = arena.cache[tokens]
        for token in arena.cache[tokens + 1 : tokens + 1 + dependent_count]:
            push_word(arena, ~token)
    blocked = _traverse_exclusions(arena, trie_node, item.left, item.right)
    rest = get_series_part(arena, owner, PART_AFTER)
    if arena.nodes[owner].kind == EXTRA_MEMBER:
        rest = make_concat(arena, rest, _make_key_independent_tail(arena, owner, continuation))
    elif arena.nodes[owner].minimum == 1:
        rest = make_concat(arena, rest, continuation)
    enqueue_exits(arena, lexeme_mask, rest, blocked)
    if dependent_count > _MAX_CHECKED_TOKENS:
        # Most of them are allowed even if all items with this item's prefix are excluded.
        rest = make_concat(arena, make_item_continuation(arena, owner, item.minimum, False), continuation)
        enqueue_exits(arena, lexeme_mask, rest, blocked)
