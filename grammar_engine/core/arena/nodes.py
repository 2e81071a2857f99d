"""Simplifying node constructors. Every node except FAIL is productive, so there are no dead ends."""

from grammar_engine.core.arena.interning import get_list_length, intern_list, intern_node
from grammar_engine.core.arena.layout import (
    BYTES,
    CHOICE,
    CONCAT,
    EMPTY,
    FAIL,
    ITEM,
    LEXEME,
    REPEAT,
    SERIES,
    UNBOUNDED,
    WALK,
    Arena,
    push_word,
    record_work,
    start_epoch,
)
from grammar_engine.core.jit import inlined, kernel

BYTE_SET_WORDS = 8

# An automaton's list contains its labels, these two words, each state's edge offset, the edges as (label
# index, target), and for each minimum and state the length of the shortest accepted path.
STATE_COUNT = 0
SLACK = 1  # the maximum by which such a path exceeds its minimum
EDGE_STARTS = 2

PART_ITEM, PART_AFTER, PART_SEPARATOR = range(3)  # of a series


@kernel
def push_byte_range(arena: Arena, low: int, high: int) -> None:
    for word in range(BYTE_SET_WORDS):
        first, last = max(low - 32 * word, 0), min(high - 32 * word, 31)
        push_word(arena, (2 << last) - (1 << first) if first <= last else 0)


@kernel
def make_byte_set(arena: Arena) -> int:
    """Pops a 256-bit mask."""
    return intern_list(arena, BYTES, arena.stack_top - BYTE_SET_WORDS, 0, False, 0)


@kernel
def make_byte_range(arena: Arena, low: int, high: int) -> int:
    push_byte_range(arena, low, high)
    return make_byte_set(arena)


@inlined
def unwrap_lexeme(arena: Arena, node: int) -> int:
    return arena.nodes[node].left if arena.nodes[node].kind == LEXEME else node


@kernel
def make_concat(arena: Arena, left: int, right: int) -> int:
    if left == FAIL or right == FAIL:
        return FAIL
    if left == EMPTY:
        return right
    if right == EMPTY:
        return left
    first, rest = arena.nodes[left], arena.nodes[right]
    if first.nullable and (right == left or (rest.kind == CONCAT and rest.left == left)):
        # x* x* equals x*. Otherwise recursion that ends in optional whitespace would accumulate copies.
        inner = arena.nodes[unwrap_lexeme(arena, left)]
        if inner.kind == REPEAT and inner.maximum == UNBOUNDED:
            return right
    bound = max(first.max_bound, rest.max_bound)
    return intern_node(arena, CONCAT, left, right, 0, 0, first.nullable and rest.nullable, bound)


@kernel
def make_choice(arena: Arena, start: int) -> int:
    """Pops the stack from `start` and returns the union of those nodes."""
    end = arena.stack_top
    if end - start == 1:
        arena.stack_top = start
        return arena.stack[start]
    index = start
    while index < arena.stack_top:
        option = arena.stack[index]
        if arena.nodes[option].kind == CHOICE:
            arena.stack[index] = FAIL
            record_work(arena, get_list_length(arena, option))
            for position in range(get_list_length(arena, option)):
                push_word(arena, arena.lists[arena.nodes[option].left + position])
        index += 1

    epoch = start_epoch(arena)
    nullable, bound = False, 0
    end = start
    for index in range(start, arena.stack_top):
        option = arena.stack[index]
        record = arena.nodes[option]
        if option != FAIL and record.mark != epoch:
            record.mark = epoch
            nullable |= record.nullable
            bound = max(bound, record.max_bound)
            arena.stack[end] = option
            end += 1
    if end - start <= 1:
        arena.stack_top = start
        return arena.stack[start] if end > start else FAIL
    arena.stack_top = end
    return intern_list(arena, CHOICE, start, end - start, nullable, bound)


@inlined
def decrement_maximum(maximum: int) -> int:
    return maximum if maximum == UNBOUNDED else maximum - 1


@kernel
def make_repeat(arena: Arena, item: int, minimum: int, maximum: int) -> int:
    if item == FAIL:
        return EMPTY if minimum == 0 else FAIL
    if item == EMPTY or maximum == 0:
        return EMPTY
    if arena.nodes[item].nullable:
        if maximum == 1:
            return item
        minimum = 0  # only iterations that consume input are counted
    if minimum == 1 and maximum == 1:
        return item
    bound = max(arena.nodes[item].max_bound, minimum if maximum == UNBOUNDED else maximum)
    return intern_node(arena, REPEAT, item, 0, minimum, maximum, minimum == 0, bound)


@kernel
def make_any_bytes(arena: Arena) -> int:
    return make_repeat(arena, make_byte_range(arena, 0, 255), 0, UNBOUNDED)


@inlined
def get_table_start(arena: Arena, table: int) -> int:
    return arena.nodes[table].left + arena.nodes[table].right


@inlined
def get_min_edge_count(arena: Arena, table: int, state: int, minimum: int) -> int:
    start = get_table_start(arena, table)
    state_count = arena.lists[start + STATE_COUNT]
    edges_end = arena.lists[start + EDGE_STARTS + state_count]
    return arena.lists[start + edges_end + minimum * state_count + state]


@kernel
def make_walk(arena: Arena, table: int, state: int, minimum: int, maximum: int) -> int:
    shortest = get_min_edge_count(arena, table, state, minimum)
    if shortest == UNBOUNDED or shortest > maximum:
        return FAIL
    if maximum == 0:
        return EMPTY
    # Within `bound` edges, the maximum excludes no path that the minimum allows.
    bound = maximum - arena.lists[get_table_start(arena, table) + SLACK]
    if maximum == UNBOUNDED or bound < minimum:
        bound = 0
    return intern_node(arena, WALK, table, state, minimum, maximum, shortest == 0, bound)


@kernel
def make_lexeme(arena: Arena, item: int) -> int:
    record = arena.nodes[item]
    if item == FAIL or item == EMPTY or record.kind == LEXEME:
        return item
    return intern_node(arena, LEXEME, item, 0, 0, 0, record.nullable, record.max_bound)


@kernel
def make_binary_choice(arena: Arena, first: int, second: int) -> int:
    push_word(arena, first)
    push_word(arena, second)
    return make_choice(arena, arena.stack_top - 2)


@inlined
def get_series_part(arena: Arena, series: int, part: int) -> int:
    return arena.lists[arena.nodes[arena.nodes[series].left].left + part]


@inlined
def make_series(arena: Arena, parts: int, seen: int, minimum: int, maximum: int) -> int:
    return intern_node(arena, SERIES, parts, seen, minimum, maximum, False, 0)


@inlined
def make_series_item(arena: Arena, item: int, excluded: int, text: int, owner: int) -> int:
    return intern_node(arena, ITEM, item, excluded, text, owner, False, 0)


@kernel
def make_first_item(arena: Arena, owner: int) -> int:
    item, excluded = get_series_part(arena, owner, PART_ITEM), arena.nodes[owner].right
    return make_series_item(arena, unwrap_lexeme(arena, item), unwrap_lexeme(arena, excluded), EMPTY, owner)
