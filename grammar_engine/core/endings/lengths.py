"""The length in bytes of a node's shortest non-empty text.

An automaton is measured along its path with the fewest edges, and distinct items without exclusions. In the
body of an UNORDERED, each declared member counts one more byte, for its separator.
"""

from numba import int64

from grammar_engine.core.arena.interning import get_cache_entry
from grammar_engine.core.arena.layout import (
    BYTES,
    CHOICE,
    CONCAT,
    CONSTANT,
    EXTRA_MEMBER,
    FAIL,
    ITEM,
    KEY_PREFIX,
    MIN_LENGTH,
    NODE_WORK,
    REPEAT,
    RULE,
    SCRATCH_SIZE,
    SERIES,
    SUBSET,
    TOKENS,
    UNION,
    UNORDERED,
    WALK,
    Arena,
    push_word,
    record_work,
    require_capacity,
    start_epoch,
)
from grammar_engine.core.arena.member_tables import (
    ENTRY_COUNT,
    IS_ORDERED,
    KEY_LENGTH,
    MEMBER,
    MEMBER_COUNT,
    SHORTEST_ENTRY,
    advance_progress,
    find_entry,
    get_entry_field,
    get_header_field,
    get_key_suffix,
    get_member_field,
    get_value,
    is_remaining,
    make_subset,
    needs_all_members,
)
from grammar_engine.core.arena.nodes import (
    EDGE_STARTS,
    PART_AFTER,
    PART_ITEM,
    PART_SEPARATOR,
    decrement_maximum,
    get_min_edge_count,
    get_series_part,
    get_table_start,
    make_concat,
    make_walk,
)
from grammar_engine.core.automaton.unordered import (
    get_context_subset,
    is_leaf,
    make_extra_key,
    make_extra_tail,
    make_key_context,
    make_value_and_tail,
)
from grammar_engine.core.jit import inlined, kernel

INFINITE_LENGTH = 1 << 30  # also represents any larger length
_NO_SEARCH = -2  # an epoch that differs from every mark
_MAX_COMPARED_KEYS = 64  # after this many with one prefix, only shorter keys are measured


@inlined
def _estimate_length(arena: Arena, node: int, epoch: int) -> int:
    """Returns the cached length or the current estimate. Pushes an unvisited node for measurement."""
    record = arena.nodes[node]
    if record.kind == BYTES or record.kind == TOKENS:
        return 1
    if record.kind == CONSTANT:
        return INFINITE_LENGTH
    if record.mark == epoch:
        return record.visit
    cached = arena.nodes[get_cache_entry(arena, MIN_LENGTH, node, 0)].cached_value
    if cached == 0:
        push_word(arena, node)
    return cached if cached != 0 else INFINITE_LENGTH


@inlined
def _estimate_length_or_zero(arena: Arena, node: int, epoch: int) -> int:
    return 0 if arena.nodes[node].nullable else _estimate_length(arena, node, epoch)


@kernel
def _find_best_edge(arena: Arena, node: int, epoch: int) -> tuple[int, int, int]:
    """Returns the length, the first label and the continuation of the shortest text of a WALK."""
    record, best = arena.nodes[node], (INFINITE_LENGTH, FAIL, FAIL)
    table, minimum = record.left, max(record.minimum - 1, 0)
    start = get_table_start(arena, table)
    remaining_edges = get_min_edge_count(arena, table, record.right, record.minimum) - 1
    edge_starts = start + EDGE_STARTS + record.right
    for pair in range(start + arena.lists[edge_starts], start + arena.lists[edge_starts + 1], 2):
        if (
            record.nullable
            or get_min_edge_count(arena, table, arena.lists[pair + 1], minimum) == remaining_edges
        ):
            label = int64(arena.lists[arena.nodes[table].left + arena.lists[pair]])
            rest = make_walk(arena, table, arena.lists[pair + 1], minimum, decrement_maximum(record.maximum))
            length = _estimate_length(arena, label, epoch) + _estimate_length_or_zero(arena, rest, epoch)
            if length < best[0]:
                best = (length, label, rest)
    return best


@kernel
def _measure_after_item(arena: Arena, series: int, epoch: int) -> int:
    after = _estimate_length_or_zero(arena, get_series_part(arena, series, PART_AFTER), epoch)
    if arena.nodes[series].kind == EXTRA_MEMBER:
        tail = make_extra_tail(arena, series, arena.nodes[series].right, True)
        return after + _estimate_length_or_zero(arena, tail, epoch)
    item = _estimate_length(arena, get_series_part(arena, series, PART_ITEM), epoch)
    separator = _estimate_length_or_zero(arena, get_series_part(arena, series, PART_SEPARATOR), epoch)
    return after + (arena.nodes[series].minimum - 1) * min(separator + item + after, INFINITE_LENGTH)


@kernel
def _measure_member(arena: Arena, table: int, member: int, epoch: int) -> int:
    key_length = get_entry_field(
        arena, table, get_member_field(arena, table, member, SHORTEST_ENTRY), KEY_LENGTH
    )
    return min(
        key_length + _estimate_length(arena, get_value(arena, table, member), epoch) + 1, INFINITE_LENGTH
    )


@kernel
def _find_first_member(arena: Arena, subset: int) -> int:
    table = arena.nodes[subset].left
    if get_header_field(arena, table, IS_ORDERED):
        return arena.nodes[arena.nodes[subset].right].minimum
    entry = find_entry(arena, subset, 0, get_header_field(arena, table, ENTRY_COUNT))
    return get_entry_field(arena, table, entry, MEMBER)


@kernel
def _select_shortest_members(arena: Arena, subset: int, epoch: int) -> tuple[int, int]:
    """Returns the total length of the shortest members that `subset` needs, and the first of them."""
    table, needed_count = arena.nodes[subset].left, max(arena.nodes[subset].minimum, 1)
    member_count = get_header_field(arena, table, MEMBER_COUNT)
    total = previous_length = 0
    first_member = member_count
    while needed_count > 0 and total < INFINITE_LENGTH:
        next_length, tie_count, first_tie = INFINITE_LENGTH + 1, 0, 0
        for member in range(member_count):
            length = (
                _measure_member(arena, table, member, epoch) if is_remaining(arena, subset, member) else 0
            )
            if previous_length < length < next_length:
                next_length, tie_count, first_tie = length, 0, member
            tie_count += length == next_length
        total += min(tie_count, needed_count) * next_length
        needed_count -= tie_count
        previous_length, first_member = next_length, min(first_member, first_tie)
    return total, first_member


@kernel
def _measure_subset(arena: Arena, subset: int, epoch: int) -> int:
    if not needs_all_members(arena, subset):
        return _select_shortest_members(arena, subset, epoch)[0]
    # Recurses through the next subset, which is cached, so that a complete ending takes linear time.
    table, remaining_count = arena.nodes[subset].left, arena.nodes[subset].minimum - 1
    member = _find_first_member(arena, subset)
    next_subset = make_subset(
        arena, table, advance_progress(arena, subset, member), remaining_count, remaining_count
    )
    return _measure_member(arena, table, member, epoch) + _estimate_length_or_zero(arena, next_subset, epoch)


@kernel
def _find_best_entry(arena: Arena, key_prefix: int, epoch: int) -> tuple[int, int]:
    """Returns the length of the shortest text of a KEY_PREFIX, and the entry of its key."""
    record = arena.nodes[key_prefix]
    subset = get_context_subset(arena, record.left)
    entry = find_entry(arena, subset, record.minimum, record.maximum)
    best, compared_count, min_key_length = (INFINITE_LENGTH, entry), 0, INFINITE_LENGTH
    while entry < record.maximum:
        key_length = get_entry_field(arena, arena.nodes[subset].left, entry, KEY_LENGTH) - record.right
        if compared_count < _MAX_COMPARED_KEYS or key_length < min_key_length:
            length = key_length + _estimate_length(
                arena, make_value_and_tail(arena, record.left, entry), epoch
            )
            if length < best[0]:
                best = (length, entry)
            compared_count, min_key_length = compared_count + 1, min(min_key_length, key_length)
        entry = find_entry(arena, subset, entry + 1, record.maximum)
    return best


@kernel
def _measure_parts(arena: Arena, node: int, epoch: int) -> int:
    record, length = arena.nodes[node], INFINITE_LENGTH
    record_work(arena, NODE_WORK)
    if record.kind == CONCAT and record.nullable:
        length = min(
            _estimate_length(arena, record.left, epoch), _estimate_length(arena, record.right, epoch)
        )
    elif record.kind == CONCAT:
        length = _estimate_length_or_zero(arena, record.left, epoch) + _estimate_length_or_zero(
            arena, record.right, epoch
        )
    elif record.kind == CHOICE or record.kind == UNION:
        for option in arena.lists[record.left : record.left + record.right]:
            length = min(length, _estimate_length(arena, option, epoch))
    elif record.kind == REPEAT:
        length = max(record.minimum, 1) * _estimate_length(arena, record.left, epoch)
    elif record.kind == WALK:
        length = _find_best_edge(arena, node, epoch)[0]
    elif record.kind == SERIES:
        item = get_series_part(arena, node, PART_ITEM)
        length = _estimate_length(arena, item, epoch) + _measure_after_item(arena, node, epoch)
    elif record.kind == UNORDERED:
        length = _estimate_length(arena, record.left, epoch)
        length -= 1 < length < INFINITE_LENGTH  # the last member has no separator
    elif record.kind == SUBSET:
        length = _measure_subset(arena, node, epoch)
    elif record.kind == KEY_PREFIX:
        length = _find_best_entry(arena, node, epoch)[0]
    elif record.kind == ITEM:
        length = _estimate_length(arena, record.left, epoch) + _measure_after_item(
            arena, record.maximum, epoch
        )
    else:
        length = _estimate_length(arena, record.left, epoch)
    return min(length, INFINITE_LENGTH)


@kernel
def compute_min_length(arena: Arena, state: int) -> int:
    """Lists the unmeasured nodes in postorder, then lowers their estimates to a fixed point."""
    start, count = arena.stack_top, 0
    length = _estimate_length(arena, state, _NO_SEARCH)
    if arena.stack_top == start:
        return length
    epoch = start_epoch(arena)
    while arena.stack_top > start:
        arena.stack_top -= 1
        node = arena.stack[arena.stack_top]
        if node < 0:
            require_capacity(count < SCRATCH_SIZE)
            arena.finished[count] = ~node
            count += 1
        elif arena.nodes[node].mark != epoch:
            arena.nodes[node].mark, arena.nodes[node].visit = epoch, INFINITE_LENGTH
            push_word(arena, ~node)
            _measure_parts(arena, node, epoch)
    has_changed = True
    while has_changed:
        has_changed = False
        for node in arena.finished[:count]:
            length = _measure_parts(arena, node, epoch)
            has_changed |= length != arena.nodes[node].visit
            arena.nodes[node].visit = length
    for node in arena.finished[:count]:
        arena.nodes[get_cache_entry(arena, MIN_LENGTH, node, 0)].cached_value = arena.nodes[node].visit
    return arena.nodes[state].visit


@inlined
def find_shortest_edge(arena: Arena, node: int) -> tuple[int, int]:
    """Returns the first label of a measured WALK's shortest text, and its continuation."""
    return _find_best_edge(arena, node, _NO_SEARCH)[1:]


@kernel
def _find_shortest_leaf(arena: Arena, body: int) -> int:
    """Returns the first leaf on the path of the shortest text of a measured `body`."""
    node = body
    while not is_leaf(arena, node):
        record, length = arena.nodes[node], compute_min_length(arena, node)
        if record.kind == CONCAT and record.nullable:
            node = record.left if compute_min_length(arena, record.left) == length else record.right
        elif record.kind == CONCAT:
            node = record.right if arena.nodes[record.left].nullable else record.left
        elif record.kind == REPEAT or record.kind == RULE:
            node = record.left
        else:
            index = record.left
            while compute_min_length(arena, arena.lists[index]) != length:
                index += 1
            node = arena.lists[index]
    return node


@kernel
def select_shortest_member(arena: Arena, node: int) -> int:
    """Restricts a measured UNORDERED or KEY_PREFIX to the key that its shortest text starts with."""
    record = arena.nodes[node]
    if record.kind == KEY_PREFIX:
        context = int64(record.left)
        offset = int64(record.right)
        entry = _find_best_entry(arena, node, _NO_SEARCH)[1]
    else:
        leaf = _find_shortest_leaf(arena, record.left)
        if arena.nodes[leaf].kind == SERIES:
            return make_extra_key(arena, node, leaf)
        if needs_all_members(arena, leaf):
            member = _find_first_member(arena, leaf)
        else:
            member = _select_shortest_members(arena, leaf, _NO_SEARCH)[1]
        context, offset = make_key_context(arena, node, leaf), 0
        entry = get_member_field(arena, arena.nodes[leaf].left, member, SHORTEST_ENTRY)
    key = get_key_suffix(arena, arena.nodes[get_context_subset(arena, context)].left, entry, offset)
    return make_concat(arena, key, make_value_and_tail(arena, context, entry))
