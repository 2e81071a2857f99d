"""Removes the repetition bounds that tokens up to a given length cannot reach.

A counter creates a new state at every step. Far from its bounds, all these states allow the same tokens.
"""

from grammar_engine.core.arena.interning import get_cache_entry, get_list_length
from grammar_engine.core.arena.layout import (
    CHOICE,
    CONCAT,
    LEXEME,
    RELAXED_BOUNDS,
    REPEAT,
    UNBOUNDED,
    WALK,
    Arena,
    push_word,
    reserve_cache,
)
from grammar_engine.core.arena.nodes import make_choice, make_concat, make_lexeme, make_repeat, make_walk
from grammar_engine.core.jit import inlined, kernel

_NOT_BUILT = -1


@inlined
def _get_relaxed(arena: Arena, node: int, horizon: int) -> tuple[int, int]:
    if arena.nodes[node].max_bound <= horizon:
        return node, UNBOUNDED
    cached = arena.nodes[get_cache_entry(arena, RELAXED_BOUNDS, node, horizon)].cached_value
    return (
        (int(arena.cache[cached]), int(arena.cache[cached + 1])) if cached != 0 else (_NOT_BUILT, UNBOUNDED)
    )


@kernel
def _push_parts(arena: Arena, node: int) -> None:
    record = arena.nodes[node]
    if record.kind == CHOICE:
        for option in arena.lists[record.left : record.left + get_list_length(arena, node)]:
            push_word(arena, option)
    elif record.kind != WALK:
        push_word(arena, record.left)
        if record.kind == CONCAT:
            push_word(arena, record.right)


@kernel
def _rebuild_node(arena: Arena, node: int, parts: int, horizon: int) -> tuple[int, int]:
    """Pops the parts of `node` from the stack index `parts`, and combines their relaxed forms."""
    record, min_bound = arena.nodes[node], UNBOUNDED
    for index in range(parts, arena.stack_top):
        arena.stack[index], bound = _get_relaxed(arena, arena.stack[index], horizon)
        min_bound = min(min_bound, bound)
    if record.kind == CHOICE:
        return make_choice(arena, parts), min_bound
    arena.stack_top = parts
    if record.kind == CONCAT:
        return make_concat(arena, arena.stack[parts], arena.stack[parts + 1]), min_bound
    if record.kind == LEXEME:
        return make_lexeme(arena, arena.stack[parts]), min_bound
    if record.kind == REPEAT:
        minimum, maximum = record.minimum, record.maximum
        if maximum > horizon:
            min_bound, maximum = min(min_bound, maximum), UNBOUNDED
        if minimum > horizon:
            min_bound, minimum = min(min_bound, minimum), arena.max_token_length + 1
        return make_repeat(arena, arena.stack[parts], minimum, maximum), min_bound
    return make_walk(arena, record.left, record.right, record.minimum, UNBOUNDED), int(record.max_bound)


@kernel
def relax_bounds(arena: Arena, state: int, horizon: int) -> tuple[int, int]:
    """Returns `state` without its bounds above `horizon`, and the smallest removed bound.

    The two states agree on all tokens that are shorter than that bound.
    """
    start = arena.stack_top
    push_word(arena, state)
    while arena.stack_top > start:
        parts = arena.stack_top
        node = arena.stack[parts - 1]
        if _get_relaxed(arena, node, horizon)[0] == _NOT_BUILT:
            _push_parts(arena, node)
            parts_are_built = True
            for part in arena.stack[parts : arena.stack_top]:
                parts_are_built &= _get_relaxed(arena, part, horizon)[0] != _NOT_BUILT
            if not parts_are_built:
                continue
            relaxed, min_bound = _rebuild_node(arena, node, parts, horizon)
            cached = reserve_cache(arena, 2)
            arena.cache[cached], arena.cache[cached + 1] = relaxed, min_bound
            arena.nodes[get_cache_entry(arena, RELAXED_BOUNDS, node, horizon)].cached_value = cached
        arena.stack_top -= 1
    return _get_relaxed(arena, state, horizon)


@inlined
def canonicalize_for_mask(arena: Arena, state: int) -> int:
    has_far_bound = arena.nodes[state].max_bound > arena.max_token_length
    return relax_bounds(arena, state, arena.max_token_length)[0] if has_far_bound else state
