"""Persistent sets of small integers: interned binary trees with bitmasks as leaves. FAIL is the empty set."""

from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros

from grammar_engine.core.arena.interning import intern_node
from grammar_engine.core.arena.layout import FAIL, INDEX_SET, Arena
from grammar_engine.core.jit import inlined, kernel

_LEAF_CAPACITY = 16


@inlined
def get_capacity(index_count: int) -> int:
    """Returns the capacity of the smallest tree that can hold all indices below `index_count`."""
    capacity = _LEAF_CAPACITY
    while capacity < index_count:
        capacity *= 2
    return capacity


@kernel
def add_index(arena: Arena, index_set: int, capacity: int, index: int) -> int:
    """Copies one path of the tree. Requires that `index` is not in `index_set`."""
    record = arena.nodes[index_set]
    if capacity == _LEAF_CAPACITY:
        return intern_node(
            arena, INDEX_SET, FAIL, FAIL, record.minimum + 1, record.maximum | 1 << index, False, 0
        )
    left, right, half = int64(record.left), int64(record.right), capacity >> 1
    if index < half:
        left = add_index(arena, left, half, index)
    else:
        right = add_index(arena, right, half, index - half)
    return intern_node(arena, INDEX_SET, left, right, record.minimum + 1, 0, False, 0)


@kernel
def find_absent_index(arena: Arena, index_set: int, capacity: int, start: int, end: int) -> int:
    """Returns the first index in `[start, end)` that is not in `index_set`, or `end`."""
    while start < end:
        node, span = index_set, capacity
        while span > _LEAF_CAPACITY and arena.nodes[node].minimum < span:
            span >>= 1
            node = arena.nodes[node].right if start & span else arena.nodes[node].left
        if arena.nodes[node].minimum < span:
            absent_bits = (~arena.nodes[node].maximum & (1 << span) - 1) >> (start & span - 1)
            if absent_bits != 0:
                return min(start + trailing_zeros(absent_bits), end)
        start = (start | span - 1) + 1
    return end
