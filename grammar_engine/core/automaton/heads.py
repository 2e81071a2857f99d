"""Splits a state into its heads, the nodes that can consume input first, and their continuations.

A node that is reachable along several paths is expanded once, with the union of its continuations. That
shares stacks as a GLL parser does, and keeps ambiguity polynomial. The paths are acyclic because left
recursion has been removed.
"""

from grammar_engine.core.arena.interning import get_list_length
from grammar_engine.core.arena.layout import (
    CHOICE,
    CONCAT,
    EMPTY,
    FAIL,
    KEY_PREFIX,
    NODE_WORK,
    REPEAT,
    RULE,
    SCRATCH_SIZE,
    SERIES,
    TOKENS,
    UNORDERED,
    WALK,
    Arena,
    push_word,
    record_work,
    require_capacity,
    start_epoch,
)
from grammar_engine.core.arena.nodes import (
    EDGE_STARTS,
    decrement_maximum,
    get_table_start,
    make_choice,
    make_concat,
    make_first_item,
    make_repeat,
    make_walk,
)
from grammar_engine.core.automaton.unordered import push_key_prefix_edges, push_unordered_edges
from grammar_engine.core.jit import inlined, kernel

_NO_EDGE = -1


@inlined
def is_head(arena: Arena, node: int) -> bool:
    return arena.nodes[node].kind <= TOKENS


@inlined
def _add_edge(arena: Arena, edge: int, child: int, continuation: int) -> int:
    require_capacity(edge < SCRATCH_SIZE - 1)
    arena.edges[edge].child, arena.edges[edge].continuation = child, continuation
    return edge + 1


@kernel
def _add_edges(arena: Arena, node: int, edge: int) -> int:
    """Adds a (child, continuation) edge for each alternative start of `node`.

    It must not build a CHOICE, which would overwrite the marks of the search.
    """
    record = arena.nodes[node]
    if record.kind == CONCAT:
        edge = _add_edge(arena, edge, record.left, record.right)
        if arena.nodes[record.left].nullable:
            edge = _add_edge(arena, edge, record.right, EMPTY)
    elif record.kind == CHOICE:
        for index in range(get_list_length(arena, node)):
            edge = _add_edge(arena, edge, arena.lists[record.left + index], EMPTY)
    elif record.kind == RULE:
        edge = _add_edge(arena, edge, record.left, EMPTY)
    elif record.kind == SERIES:
        edge = _add_edge(arena, edge, make_first_item(arena, node), EMPTY)
    elif record.kind == REPEAT:
        rest = make_repeat(arena, record.left, max(record.minimum - 1, 0), decrement_maximum(record.maximum))
        edge = _add_edge(arena, edge, record.left, rest)
    elif record.kind == UNORDERED or record.kind == KEY_PREFIX:
        start = arena.stack_top
        if record.kind == UNORDERED:
            push_unordered_edges(arena, node)
        else:
            push_key_prefix_edges(arena, node)
        for pair in range(start, arena.stack_top, 2):
            edge = _add_edge(arena, edge, arena.stack[pair], arena.stack[pair + 1])
        arena.stack_top = start
    elif record.kind == WALK:
        table = record.left
        start = get_table_start(arena, table)
        edge_starts = start + EDGE_STARTS + record.right
        for pair in range(start + arena.lists[edge_starts], start + arena.lists[edge_starts + 1], 2):
            target = arena.lists[pair + 1]
            rest = make_walk(
                arena, table, target, max(record.minimum - 1, 0), decrement_maximum(record.maximum)
            )
            if rest != FAIL:
                edge = _add_edge(arena, edge, arena.lists[arena.nodes[table].left + arena.lists[pair]], rest)
    return edge


@kernel
def _search_heads(arena: Arena, state: int) -> int:
    """Visits every node that `state` can start with, and lists the visits in `finished` in postorder."""
    epoch = start_epoch(arena)
    visit_count = edge_count = finished_count = depth = 0
    node = state
    while True:
        if arena.nodes[node].mark != epoch:
            arena.nodes[node].mark, arena.nodes[node].visit = epoch, visit_count
            visit = arena.visits[visit_count]
            visit.node, visit.incoming = node, _NO_EDGE
            visit.first_edge = visit.next_edge = edge_count
            visit.end_edge = edge_count = _add_edges(arena, node, edge_count)
            arena.path[depth] = visit_count
            visit_count += 1
            depth += 1
        visit = arena.visits[arena.path[depth - 1]]
        while visit.next_edge == visit.end_edge:
            depth -= 1
            arena.finished[finished_count] = arena.path[depth]
            finished_count += 1
            if depth == 0:
                record_work(arena, NODE_WORK * edge_count)
                return finished_count
            visit = arena.visits[arena.path[depth - 1]]
        node = arena.edges[visit.next_edge].child
        visit.next_edge += 1


@kernel
def push_heads(arena: Arena, state: int) -> None:
    """Pushes a (head, continuation) pair for each head of `state`."""
    for position in range(_search_heads(arena, state) - 1, -1, -1):
        visit = arena.visits[arena.finished[position]]
        continuation = EMPTY
        if visit.incoming != _NO_EDGE:
            start = arena.stack_top
            edge = visit.incoming
            while edge != _NO_EDGE:
                push_word(arena, arena.edges[edge].continuation)
                edge = arena.edges[edge].next_incoming
            continuation = make_choice(arena, start)
        if is_head(arena, visit.node):
            push_word(arena, visit.node)
            push_word(arena, continuation)
        for edge in range(visit.first_edge, visit.end_edge):
            record = arena.edges[edge]
            child = arena.visits[arena.nodes[record.child].visit]
            record.continuation = make_concat(arena, record.continuation, continuation)
            record.next_incoming, child.incoming = child.incoming, edge
