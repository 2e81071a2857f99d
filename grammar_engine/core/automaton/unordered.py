"""Derivatives of members in any order. `docs/internals/key-order.md` describes the method.

The *body* of an UNORDERED node is an expression over SUBSET and SERIES leaves that lists the remaining
members. Consuming a member removes all its occurrences from the body.

These functions run inside the searches for heads and lengths, so they start no epoch and build no CHOICE.
"""

from grammar_engine.core.arena.interning import get_cache_entry, intern_list, intern_node
from grammar_engine.core.arena.layout import (
    BODY_AFTER_MEMBER,
    CONCAT,
    EMPTY,
    EXTRA_MEMBER,
    FAIL,
    KEY_PREFIX,
    NODE_WORK,
    REPEAT,
    RULE,
    SERIES,
    SUBSET,
    TABLE,
    UNBOUNDED,
    UNION,
    UNKNOWN,
    Arena,
    push_word,
    record_work,
)
from grammar_engine.core.arena.member_tables import (
    ENTRY_COUNT,
    IS_ORDERED,
    KEY_LENGTH,
    MEMBER,
    NEXT_ENTRY,
    NO_ENTRY,
    POSITION,
    SHORTEST_ENTRY,
    advance_progress,
    find_entry,
    get_entry_field,
    get_header_field,
    get_key_byte,
    get_key_suffix,
    get_member_field,
    get_value,
    make_subset,
    make_unordered,
    needs_all_members,
)
from grammar_engine.core.arena.nodes import (
    decrement_maximum,
    make_concat,
    make_first_item,
    make_repeat,
    make_series,
)
from grammar_engine.core.jit import inlined, kernel


@inlined
def is_leaf(arena: Arena, node: int) -> bool:
    return arena.nodes[node].kind == SUBSET or arena.nodes[node].kind == SERIES


@kernel
def _push_children(arena: Arena, node: int) -> None:
    record = arena.nodes[node]
    if record.kind == CONCAT:
        push_word(arena, record.left)
        push_word(arena, record.right)
    elif record.kind == REPEAT or record.kind == RULE:
        push_word(arena, record.left)
    else:
        for option in arena.lists[record.left : record.left + record.right]:
            push_word(arena, option)


@kernel
def _get_remainder(arena: Arena, node: int, update: int) -> int:
    """Returns `node` without the member of `update`, FAIL if it has no such member, or UNKNOWN."""
    record, new_state = arena.nodes[node], arena.nodes[update]
    if node == EMPTY or (is_leaf(arena, node) and record.left != new_state.left):
        return FAIL
    if record.kind == SUBSET:
        return make_subset(
            arena, record.left, new_state.right, max(record.minimum - 1, 0), record.maximum - 1
        )
    if record.kind == SERIES:
        next_series = FAIL
        if record.maximum > 1 and new_state.maximum > 0:
            minimum, maximum = max(record.minimum - 1, 1), decrement_maximum(record.maximum)
            next_series = make_series(arena, record.left, new_state.right, minimum, maximum)
        return make_repeat(arena, next_series, 0, 1) if record.minimum == 1 else next_series
    return arena.nodes[get_cache_entry(arena, BODY_AFTER_MEMBER, node, update)].cached_value + UNKNOWN


@kernel
def _combine_remainders(arena: Arena, node: int, start: int) -> int:
    """Pops the remainders of the children of `node` from `start`, and returns that of `node`."""
    record, end, nullable = arena.nodes[node], start, False
    if record.kind == CONCAT:
        left, right = arena.stack[start], arena.stack[start + 1]
        arena.stack_top = start
        return (
            make_concat(arena, left, record.right) if left != FAIL else make_concat(arena, record.left, right)
        )
    for option in arena.stack[start : arena.stack_top]:
        if option != FAIL and (end == start or option != arena.stack[end - 1]):
            arena.stack[end] = option
            nullable |= arena.nodes[option].nullable
            end += 1
    if end - start <= 1:
        arena.stack_top = start
        return arena.stack[start] if end > start else FAIL
    arena.stack_top = end
    return intern_list(arena, UNION, start, end - start, nullable, 0)


@kernel
def remove_member(arena: Arena, body: int, update: int) -> int:
    """Returns `body` after one member. `update` is a leaf with the new state of that member's leaves."""
    start = arena.stack_top
    push_word(arena, body)
    while arena.stack_top > start:
        children = arena.stack_top
        node = arena.stack[children - 1]
        if _get_remainder(arena, node, update) == UNKNOWN:
            _push_children(arena, node)
            children_end = arena.stack_top
            are_children_cached = True
            for child in arena.stack[children:children_end]:
                push_word(arena, _get_remainder(arena, child, update))
                are_children_cached &= arena.stack[arena.stack_top - 1] != UNKNOWN
            if not are_children_cached:
                arena.stack_top = children_end
                continue
            remainder = _combine_remainders(arena, node, children_end)
            arena.nodes[get_cache_entry(arena, BODY_AFTER_MEMBER, node, update)].cached_value = (
                remainder - UNKNOWN
            )
        arena.stack_top = children - 1
    return _get_remainder(arena, body, update)


@kernel
def _make_tail(arena: Arena, unordered: int, update: int) -> int:
    body, separator = arena.nodes[unordered].left, arena.nodes[unordered].right
    return make_unordered(arena, remove_member(arena, body, update), separator, separator, EMPTY)


@inlined
def make_extra_tail(arena: Arena, owner: int, seen: int, has_more_keys: bool) -> int:
    """Returns the continuation after the value of the EXTRA_MEMBER `owner`, with `seen` excluded."""
    record = arena.nodes[owner]
    return _make_tail(
        arena, record.minimum, make_series(arena, record.left, seen, 0, 1 if has_more_keys else 0)
    )


@kernel
def make_extra_key(arena: Arena, unordered: int, leaf: int) -> int:
    record = arena.nodes[leaf]
    owner = intern_node(arena, EXTRA_MEMBER, record.left, record.right, unordered, UNBOUNDED, False, 0)
    return make_first_item(arena, owner)


@kernel
def make_key_context(arena: Arena, unordered: int, subset: int) -> int:
    push_word(arena, unordered)
    push_word(arena, subset)
    return intern_list(arena, TABLE, arena.stack_top - 2, 2, False, 0)


@inlined
def get_context_subset(arena: Arena, context: int) -> int:
    return arena.lists[arena.nodes[context].left + 1]


@kernel
def make_value_and_tail(arena: Arena, context: int, entry: int) -> int:
    """Returns the continuation after the key of `entry`."""
    unordered, subset = arena.lists[arena.nodes[context].left], get_context_subset(arena, context)
    table = arena.nodes[subset].left
    member = get_entry_field(arena, table, entry, MEMBER)
    update = intern_node(arena, SUBSET, table, advance_progress(arena, subset, member), 0, 0, True, 0)
    return make_concat(arena, get_value(arena, table, member), _make_tail(arena, unordered, update))


@inlined
def _make_key_prefix(arena: Arena, context: int, offset: int, start: int, end: int) -> int:
    return intern_node(arena, KEY_PREFIX, context, offset, start, end, False, 0)


@kernel
def _push_key_edge(arena: Arena, context: int, entry: int, offset: int) -> None:
    """The member is removed from the body only when a token reaches the end of its key."""
    table = arena.nodes[get_context_subset(arena, context)].left
    push_word(arena, get_key_suffix(arena, table, entry, offset))
    key_length = get_entry_field(arena, table, entry, KEY_LENGTH)
    push_word(arena, _make_key_prefix(arena, context, key_length, entry, entry + 1))


@kernel
def _find_byte_range_end(arena: Arena, table: int, offset: int, start: int, end: int) -> int:
    """Returns the first entry in `[start, end)` whose byte at `offset` differs from that of `start`."""
    byte = get_key_byte(arena, table, start, offset)
    while start + 1 < end:
        middle = (start + end) >> 1
        if get_key_byte(arena, table, middle, offset) == byte:
            start = middle
        else:
            end = middle
    return end


@kernel
def push_key_prefix_edges(arena: Arena, node: int) -> None:
    """Pushes a (child, continuation) pair for each alternative start of the KEY_PREFIX `node`."""
    record = arena.nodes[node]
    context, offset, end = record.left, record.right, record.maximum
    subset = get_context_subset(arena, context)
    table = arena.nodes[subset].left
    if offset == get_entry_field(arena, table, record.minimum, KEY_LENGTH):
        push_word(arena, make_value_and_tail(arena, context, record.minimum))
        push_word(arena, EMPTY)
        return
    entry = find_entry(arena, subset, record.minimum, end)
    while entry < end:
        range_end = _find_byte_range_end(arena, table, offset, entry, end)
        if find_entry(arena, subset, entry + 1, range_end) == range_end:
            _push_key_edge(arena, context, entry, offset)
        else:
            push_word(arena, get_key_byte(arena, table, entry, offset))
            push_word(arena, _make_key_prefix(arena, context, offset + 1, entry, range_end))
        entry = find_entry(arena, subset, range_end, end)


@inlined
def _visit_node(arena: Arena, node: int, unordered: int) -> bool:
    """Returns whether this is the first visit to `node` for `unordered` in the current search."""
    record = arena.nodes[node]
    is_first_visit = record.mark != arena.epoch or record.visit != unordered
    record.mark, record.visit = arena.epoch, unordered
    return is_first_visit


@kernel
def _push_leaves(arena: Arena, unordered: int) -> None:
    """Pushes one leaf of the body for each table. Leaves with the same table allow the same members next."""
    index = leaves_end = arena.stack_top
    push_word(arena, arena.nodes[unordered].left)
    while index < arena.stack_top:
        node = arena.stack[index]
        index += 1
        record_work(arena, NODE_WORK)
        if is_leaf(arena, node):
            if _visit_node(arena, arena.nodes[node].left, unordered):
                arena.stack[leaves_end] = node
                leaves_end += 1
        elif node != EMPTY and _visit_node(arena, node, unordered):
            _push_children(arena, node)
    arena.stack_top = leaves_end


@kernel
def _get_next_position(arena: Arena, leaf: int) -> int:
    """Returns the position of the first remaining member of an ordered leaf, and UNBOUNDED for others."""
    record = arena.nodes[leaf]
    if record.kind != SUBSET or not get_header_field(arena, record.left, IS_ORDERED):
        return UNBOUNDED
    return get_member_field(arena, record.left, arena.nodes[record.right].minimum, POSITION)


@kernel
def push_unordered_edges(arena: Arena, unordered: int) -> None:
    """Pushes a (child, continuation) pair for each alternative start of `unordered`."""
    start = arena.stack_top
    _push_leaves(arena, unordered)
    leaves_end, first_position = arena.stack_top, UNBOUNDED
    for leaf in arena.stack[start:leaves_end]:
        first_position = min(first_position, _get_next_position(arena, leaf))
    for leaf in arena.stack[start:leaves_end]:
        table, position = arena.nodes[leaf].left, _get_next_position(arena, leaf)
        if arena.nodes[leaf].kind == SERIES:
            push_word(arena, make_extra_key(arena, unordered, leaf))
            push_word(arena, EMPTY)
        elif position == UNBOUNDED or not needs_all_members(arena, leaf):
            context = make_key_context(arena, unordered, leaf)
            entry_count = get_header_field(arena, table, ENTRY_COUNT)
            push_word(arena, _make_key_prefix(arena, context, 0, 0, entry_count))
            push_word(arena, EMPTY)
        elif position == first_position:
            entry = get_member_field(
                arena, table, arena.nodes[arena.nodes[leaf].right].minimum, SHORTEST_ENTRY
            )
            while entry != NO_ENTRY:
                _push_key_edge(arena, make_key_context(arena, unordered, leaf), entry, 0)
                entry = get_entry_field(arena, table, entry, NEXT_ENTRY)
    for index in range(leaves_end, arena.stack_top):
        arena.stack[index - (leaves_end - start)] = arena.stack[index]
    arena.stack_top -= leaves_end - start
