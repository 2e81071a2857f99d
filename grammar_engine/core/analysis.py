"""Linear-time analysis of a program: productivity, nullability and recursion of each entry."""

from typing import Any

import numpy as np

from grammar_engine.core.jit import Int32Array, allocating, inlined, kernel
from grammar_engine.core.program import (
    AUTOMATON,
    CHARS,
    CHOICE,
    CONCAT,
    DISTINCT,
    HEADER_WORDS,
    LEXEME,
    LITERAL,
    MEMBER_LIST,
    NON_EMPTY,
    REPEAT,
    RULE,
    SUBSET,
    UNORDERED,
    Entries,
    get_child,
    get_number_slice,
)

_UNSATISFIABLE = 2**30
_PRODUCTIVE, _NULLABLE, _HAS_TEXT = range(3)


@kernel
def read_entries(code: Int32Array, entries: Entries) -> int:
    """Sets the opcode and code offsets of each entry. Returns the grammar's size."""
    position = size = 0
    for entry in entries:
        entry.opcode, entry.children = code[position], position + HEADER_WORDS
        entry.child_count, entry.number_count = code[position + 1], code[position + 2]
        position += HEADER_WORDS + entry.child_count + entry.number_count
        has_text = entry.opcode in (LITERAL, CHARS, MEMBER_LIST)
        size += max(1, entry.child_count, entry.number_count if has_text else 0)
    return size


@kernel
def _count_required_children(code: Int32Array, entries: Entries, index: int, property_id: int) -> int:
    """Returns the number of children that must have `property_id` for the entry `index` to have it."""
    entry, numbers = entries[index], code[get_number_slice(entries, index)]
    if property_id == _HAS_TEXT and (
        not entry.productive or (entry.opcode in (REPEAT, SUBSET) and numbers[1] == 0)
    ):
        return _UNSATISFIABLE
    if entry.opcode == CONCAT:
        return 1 if property_id == _HAS_TEXT else entry.child_count
    if entry.opcode == SUBSET and property_id == _PRODUCTIVE and numbers[0] > 0:
        return 1 + numbers[0]  # the member list, and `minimum` of its values
    if entry.opcode == MEMBER_LIST and property_id == _PRODUCTIVE:
        return 1
    if entry.opcode in (REPEAT, SUBSET):
        return 1 if property_id == _HAS_TEXT or numbers[0] > 0 else 0
    if entry.opcode in (CHOICE, RULE, LEXEME, UNORDERED):
        return 1
    if entry.opcode == DISTINCT and property_id == _PRODUCTIVE:
        return _count_relevant_children(entries, index)
    if entry.opcode == NON_EMPTY:
        return _UNSATISFIABLE if property_id == _NULLABLE else 1
    if entry.opcode == LITERAL and len(numbers) == 0:
        return _UNSATISFIABLE if property_id == _HAS_TEXT else 0
    if entry.opcode == CHARS and len(numbers) == 0:
        return _UNSATISFIABLE
    if entry.opcode == AUTOMATON and numbers[2]:
        return 0
    return _UNSATISFIABLE if property_id == _NULLABLE else 0


@kernel
def _count_relevant_children(entries: Entries, index: int) -> int:
    """Returns the number of children that decide productivity.

    They are the item and `after` of a DISTINCT, the body of an UNORDERED, and all children otherwise.
    """
    if entries[index].opcode == UNORDERED:
        return 1
    return 2 if entries[index].opcode == DISTINCT else entries[index].child_count


@inlined
def _count_child(required_counts: Int32Array, queue: Int32Array, tail: int, index: int) -> int:
    """Enqueues the entry `index` if it needs no more children. Returns the new `tail`."""
    required_counts[index] -= 1
    if required_counts[index] != 0:
        return tail
    queue[tail] = index
    return tail + 1


@allocating
def find_properties(code: Int32Array, entries: Entries) -> None:
    """Sets `productive`, `nullable` and `has_text`, each a least fixed point."""
    count = len(entries)
    # Each entry's parents, as a linked list indexed by the code offsets that refer to the entry.
    first_use = np.zeros(count, np.int32)
    next_use, parents = np.empty(len(code), np.int32), np.empty(len(code), np.int32)
    for index in range(count):
        for position in range(_count_relevant_children(entries, index)):
            child, use = get_child(code, entries, index, position), entries[index].children + position
            next_use[use], parents[use], first_use[child] = first_use[child], index, use

    required_counts, queue = np.empty(count, np.int32), np.empty(count, np.int32)
    for property_id in range(3):
        head = tail = 0
        for index in range(count):
            required_counts[index] = _count_required_children(code, entries, index, property_id)
            if required_counts[index] == 0:
                queue[tail] = index
                tail += 1
        while head < tail:
            entry, use = entries[queue[head]], first_use[queue[head]]
            head += 1
            entry.productive |= property_id == _PRODUCTIVE
            entry.nullable |= property_id == _NULLABLE
            entry.has_text |= property_id == _HAS_TEXT
            while use != 0:
                tail = _count_child(required_counts, queue, tail, parents[use])
                if property_id == _PRODUCTIVE and entries[parents[use]].opcode == MEMBER_LIST:
                    subset_use = first_use[parents[use]]
                    while subset_use != 0:
                        tail = _count_child(required_counts, queue, tail, parents[subset_use])
                        subset_use = next_use[subset_use]
                use = next_use[use]


@kernel
def _count_leading_children(code: Int32Array, entries: Entries, index: int) -> int:
    """Returns the number of children that can match at the start of the entry `index`."""
    entry = entries[index]
    if not entry.has_text or entry.opcode in (LEXEME, DISTINCT, AUTOMATON, UNORDERED, MEMBER_LIST):
        return 0
    if entry.opcode == CONCAT:
        for position in range(entry.child_count):
            if not entries[get_child(code, entries, index, position)].nullable:
                return position + 1
    return entry.child_count


@allocating
def sort_postorder(code: Int32Array, entries: Entries, leading_only: bool) -> Any:
    """Returns the entries in depth-first postorder, and flags the targets of back edges."""
    count = len(entries)
    order, path = np.empty(count, np.int32), np.empty(count, np.int32)
    remaining_children = np.empty(count, np.int32)
    unvisited, on_path, done = 0, 1, 2
    status = np.zeros(count, np.uint8)
    finished = 0
    for start in range(count):
        index, depth = start, 0
        while True:
            entry = entries[index]
            if status[index] == unvisited:
                status[index], path[depth] = on_path, index
                depth += 1
                remaining_children[index] = (
                    _count_leading_children(code, entries, index) if leading_only else entry.child_count
                )
            elif status[index] == on_path:
                entry.closes_cycle |= not leading_only
                entry.closes_left_cycle |= leading_only
            while depth > 0 and remaining_children[path[depth - 1]] == 0:
                depth -= 1
                status[path[depth]], order[finished] = done, path[depth]
                finished += 1
            if depth == 0:
                break
            parent = path[depth - 1]
            remaining_children[parent] -= 1
            index = get_child(code, entries, parent, remaining_children[parent])
    return order
