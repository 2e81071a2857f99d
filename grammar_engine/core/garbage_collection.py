"""Initialization and mark-and-sweep garbage collection of an arena. Live nodes keep their ids."""

from grammar_engine.core.arena.interning import LIST_HEADER, allocate_node, reinsert_node
from grammar_engine.core.arena.layout import (
    BYTES,
    CHOICE,
    CONCAT,
    CONSTANT,
    EMPTY,
    ENDED,
    EXTRA_MEMBER,
    FIRST_BYTE_NODE,
    FREE,
    INDEX_SET,
    ITEM,
    RESERVED_NODES,
    SERIES,
    SUBSET,
    TABLE,
    TOKENS,
    UNION,
    UNORDERED,
    Arena,
    push_word,
)
from grammar_engine.core.arena.nodes import make_byte_range
from grammar_engine.core.automaton.expansions import reset_cache
from grammar_engine.core.jit import Int64Array, inlined, kernel

_LIVE = -1  # differs from every epoch


@kernel
def initialize_arena(arena: Arena) -> None:
    for _ in range(FIRST_BYTE_NODE):
        allocate_node(arena, CONSTANT, 0, 0)
    arena.nodes[EMPTY].nullable = arena.nodes[ENDED].nullable = True
    for byte in range(256):
        make_byte_range(arena, byte, byte)
    reset_cache(arena)


@inlined
def _mark_node(arena: Arena, node: int) -> None:
    if arena.nodes[node].mark != _LIVE:
        arena.nodes[node].mark = _LIVE
        push_word(arena, node)


@kernel
def _mark_reachable(arena: Arena, roots: Int64Array) -> None:
    for node in range(RESERVED_NODES):
        _mark_node(arena, node)
    for node in roots:
        _mark_node(arena, node)
    while arena.stack_top > 0:
        arena.stack_top -= 1
        record = arena.nodes[arena.stack[arena.stack_top]]
        if record.kind in (BYTES, TOKENS, CHOICE, TABLE, UNION):
            for part in arena.lists[record.left : record.left + record.right]:
                _mark_node(arena, part)
        else:
            _mark_node(arena, record.left)
            if record.kind in (CONCAT, SERIES, ITEM, UNORDERED, EXTRA_MEMBER, SUBSET, INDEX_SET):
                _mark_node(arena, record.right)
            if record.kind in (ITEM, EXTRA_MEMBER):
                _mark_node(arena, record.minimum)
            if record.kind == ITEM:
                _mark_node(arena, record.maximum)


@kernel
def _compact_lists(arena: Arena) -> None:
    source = target = 0
    while source < arena.lists_used:
        owner, size = arena.nodes[arena.lists[source]], LIST_HEADER + arena.lists[source + 1]
        if owner.mark == _LIVE:
            owner.left = target + LIST_HEADER
            for index in range(size):
                arena.lists[target + index] = arena.lists[source + index]
            target += size
        source += size
    arena.lists_used = target


@kernel
def collect_garbage(arena: Arena, roots: Int64Array) -> None:
    """Clears all caches, and frees every node that is unreachable from `roots`."""
    _mark_reachable(arena, roots)
    _compact_lists(arena)
    arena.table[:] = 0
    remaining, arena.node_count = arena.node_count, 0
    node = 0
    while remaining > 0:
        record = arena.nodes[node]
        remaining -= record.kind != FREE
        if record.mark == _LIVE:
            arena.node_count += 1
            reinsert_node(arena, node)
        else:
            record.kind = FREE
        record.expansion = record.cached_value = record.mark = 0
        node += 1
    arena.trie_mark[: arena.trie_size] = 0
    arena.token_mark[: arena.token_count] = 0
    arena.epoch = arena.next_free_node = 0
    reset_cache(arena)
