"""The table of a `MemberList`, and the SUBSET nodes that track which of its members remain.

A table has one *entry* for each encoding of a key. Entries are sorted by their bytes, so the keys with a
common prefix are a range of entries.
"""

from grammar_engine.core.arena.index_sets import add_index, find_absent_index, get_capacity
from grammar_engine.core.arena.interning import intern_list, intern_node
from grammar_engine.core.arena.layout import (
    CONCAT,
    EMPTY,
    FAIL,
    FIRST_BYTE_NODE,
    INDEX_SET,
    SUBSET,
    TABLE,
    UNORDERED,
    Arena,
    push_word,
    record_work,
)
from grammar_engine.core.arena.nodes import get_table_start, make_concat, make_repeat
from grammar_engine.core.jit import Int32Array, inlined, kernel

# The table's nodes are each member's value, then each suffix of each entry. Its numbers are a header, a
# record for each member and a record for each entry.
MEMBER_COUNT, ENTRY_COUNT, IS_ORDERED, _HEADER_WORDS = range(4)
POSITION, SHORTEST_ENTRY, _MEMBER_WORDS = range(3)
MEMBER, NEXT_ENTRY, KEY_LENGTH, _SUFFIX_OFFSET, _BLOCK_MAX_MEMBER, _ENTRY_WORDS = range(6)

NO_ENTRY = -1
_DROPPED = -1
_BLOCK_SIZE = 64  # entries; the first of a block records the block's largest member index


@inlined
def get_header_field(arena: Arena, table: int, field: int) -> int:
    return arena.lists[get_table_start(arena, table) + field]


@inlined
def get_member_field(arena: Arena, table: int, member: int, field: int) -> int:
    return arena.lists[get_table_start(arena, table) + _HEADER_WORDS + _MEMBER_WORDS * member + field]


@inlined
def get_entry_field(arena: Arena, table: int, entry: int, field: int) -> int:
    member_words = _MEMBER_WORDS * get_header_field(arena, table, MEMBER_COUNT)
    return arena.lists[
        get_table_start(arena, table) + _HEADER_WORDS + member_words + _ENTRY_WORDS * entry + field
    ]


@inlined
def get_value(arena: Arena, table: int, member: int) -> int:
    return arena.lists[arena.nodes[table].left + member]


@inlined
def get_key_suffix(arena: Arena, table: int, entry: int, offset: int) -> int:
    if offset == get_entry_field(arena, table, entry, KEY_LENGTH):
        return EMPTY
    return arena.lists[
        arena.nodes[table].left + get_entry_field(arena, table, entry, _SUFFIX_OFFSET) - offset
    ]


@inlined
def get_key_byte(arena: Arena, table: int, entry: int, offset: int) -> int:
    """Returns the node of the byte. Those nodes are numbered in byte order."""
    suffix = get_key_suffix(arena, table, entry, offset)
    return arena.nodes[suffix].left if arena.nodes[suffix].kind == CONCAT else suffix


@kernel
def _push_records(arena: Arena, numbers: Int32Array, source_count: int, member_count: int) -> None:
    """`arena.path` maps the `source_count` members of `numbers` to their indices in the table."""
    header = arena.stack_top
    push_word(arena, member_count)
    push_word(arena, 0)
    push_word(arena, numbers[0])
    for source_index in range(source_count):
        if arena.path[source_index] != _DROPPED:
            push_word(arena, numbers[1 + source_index])
            push_word(arena, NO_ENTRY)
    entries, entry, suffix_offset = arena.stack_top, 0, member_count - 1
    offset = 1 + source_count
    while offset < len(numbers):
        member, key_length = arena.path[numbers[offset]], numbers[offset + 1]
        offset += 2 + key_length
        if member == _DROPPED:
            continue
        suffix_offset += key_length
        # A member's entries form a linked list that is sorted by key length.
        link = header + _HEADER_WORDS + _MEMBER_WORDS * member + SHORTEST_ENTRY
        while arena.stack[link] != NO_ENTRY:
            record = entries + _ENTRY_WORDS * arena.stack[link]
            if arena.stack[record + KEY_LENGTH] > key_length:
                break
            link = record + NEXT_ENTRY
        push_word(arena, member)
        push_word(arena, arena.stack[link])
        push_word(arena, key_length)
        push_word(arena, suffix_offset)
        push_word(arena, member)
        arena.stack[link] = entry
        block_max = entries + _ENTRY_WORDS * (entry & -_BLOCK_SIZE) + _BLOCK_MAX_MEMBER
        arena.stack[block_max] = max(arena.stack[block_max], member)
        entry += 1
    arena.stack[header + ENTRY_COUNT] = entry


@kernel
def build_member_table(arena: Arena, start: int, numbers: Int32Array) -> int:
    """Pops the values from `start`, and drops the members whose value is FAIL."""
    source_count, member_count = arena.stack_top - start, 0
    for source_index in range(source_count):
        value = arena.stack[start + source_index]
        arena.path[source_index] = _DROPPED if value == FAIL else member_count
        arena.stack[start + member_count] = value
        member_count += value != FAIL
    arena.stack_top = start + member_count
    offset = 1 + source_count
    while offset < len(numbers):
        key_end = offset + 2 + numbers[offset + 1]
        if arena.path[numbers[offset]] != _DROPPED:
            suffix = EMPTY
            for byte in numbers[offset + 2 : key_end][::-1]:
                suffix = make_concat(arena, FIRST_BYTE_NODE + byte, suffix)
                push_word(arena, suffix)
        offset = key_end
    node_words = arena.stack_top - start
    _push_records(arena, numbers, source_count, member_count)
    return intern_list(arena, TABLE, start, node_words, False, 0)


@inlined
def count_remaining(arena: Arena, table: int, progress: int) -> int:
    return get_header_field(arena, table, MEMBER_COUNT) - arena.nodes[progress].minimum


@kernel
def make_subset(arena: Arena, table: int, progress: int, minimum: int, maximum: int) -> int:
    """`progress` is FAIL or comes from `advance_progress`."""
    maximum = min(maximum, 0 if table == FAIL else count_remaining(arena, table, progress))
    if minimum > maximum:
        return FAIL
    if maximum == 0:
        return EMPTY
    return intern_node(arena, SUBSET, table, progress, minimum, maximum, minimum == 0, 0)


@inlined
def needs_all_members(arena: Arena, subset: int) -> bool:
    record = arena.nodes[subset]
    return record.minimum == count_remaining(arena, record.left, record.right)


@kernel
def advance_progress(arena: Arena, subset: int, member: int) -> int:
    """Returns the progress of `subset` after `member`.

    Its `minimum` counts the members that are no longer available. Its `left` is the set of their entries,
    except in an ordered table, where they are the first members.
    """
    table, progress = arena.nodes[subset].left, arena.nodes[arena.nodes[subset].right]
    if get_header_field(arena, table, IS_ORDERED):
        return intern_node(arena, INDEX_SET, FAIL, FAIL, member + 1, 0, False, 0)
    used_entries, capacity = progress.left, get_capacity(get_header_field(arena, table, ENTRY_COUNT))
    entry = get_member_field(arena, table, member, SHORTEST_ENTRY)
    while entry != NO_ENTRY:
        used_entries = add_index(arena, used_entries, capacity, entry)
        entry = get_entry_field(arena, table, entry, NEXT_ENTRY)
    return intern_node(arena, INDEX_SET, used_entries, FAIL, progress.minimum + 1, 0, False, 0)


@kernel
def find_entry(arena: Arena, subset: int, start: int, end: int) -> int:
    """Returns the first entry in `[start, end)` whose member may come next in `subset`, or `end`."""
    table, progress = arena.nodes[subset].left, arena.nodes[arena.nodes[subset].right]
    if not get_header_field(arena, table, IS_ORDERED):
        capacity = get_capacity(get_header_field(arena, table, ENTRY_COUNT))
        return find_absent_index(arena, progress.left, capacity, start, end)
    last_member = get_header_field(arena, table, MEMBER_COUNT) - max(arena.nodes[subset].minimum, 1)
    while start < end:
        record_work(arena, 1)
        block_start = start & -_BLOCK_SIZE
        if get_entry_field(arena, table, block_start, _BLOCK_MAX_MEMBER) < progress.minimum:
            start = block_start + _BLOCK_SIZE
        elif progress.minimum <= get_entry_field(arena, table, start, MEMBER) <= last_member:
            return start
        else:
            start += 1
    return end


@kernel
def is_remaining(arena: Arena, subset: int, member: int) -> bool:
    table = arena.nodes[subset].left
    if get_header_field(arena, table, IS_ORDERED):
        return member >= arena.nodes[arena.nodes[subset].right].minimum
    entry = get_member_field(arena, table, member, SHORTEST_ENTRY)
    return find_entry(arena, subset, entry, entry + 1) == entry


@kernel
def make_unordered(arena: Arena, body: int, prefix: int, separator: int, suffix: int) -> int:
    """Returns `prefix`, one or more members of `body` and `suffix`; optional if `body` is nullable."""
    if body == FAIL or body == EMPTY:
        return body
    members = intern_node(arena, UNORDERED, body, separator, 0, 0, False, 0)
    sequence = make_concat(arena, prefix, make_concat(arena, members, suffix))
    return make_repeat(arena, sequence, 0, 1) if arena.nodes[body].nullable else sequence
