"""Sets of tokens in the cache: a count and a list when small, DENSE and a bitmask when large."""

from grammar_engine.core.arena.layout import QUEUE_SIZE, Arena, require_capacity, reserve_cache
from grammar_engine.core.jit import Int32Array, inlined, kernel

DENSE = -1
_WORDS_PER_LISTED_TOKEN = 4  # setting one bit takes as long as merging this many words


@inlined
def set_bit(mask: Int32Array, token: int) -> None:
    mask[token >> 5] |= 1 << (token & 31)


@inlined
def clear_bit(mask: Int32Array, token: int) -> None:
    mask[token >> 5] &= ~(1 << (token & 31))


@inlined
def _get_word_slice(arena: Arena, dense_set: int) -> slice:
    return slice(dense_set + 1, dense_set + 1 + arena.mask_words)


@kernel
def allocate_dense_set(arena: Arena) -> int:
    token_set = reserve_cache(arena, 1 + arena.mask_words)
    arena.cache[token_set] = DENSE
    arena.cache[_get_word_slice(arena, token_set)] = 0
    return token_set


@kernel
def pop_found(arena: Arena, start: int, dense_set: int) -> int:
    """Pops `found` from `start` into `dense_set`, or into a new set if it is 0. Adds duplicate tokens."""
    if arena.has_duplicates:
        index = start
        while index < arena.found_end:
            duplicate = arena.next_duplicate[arena.found[index]]
            if duplicate >= 0:
                require_capacity(arena.found_end < QUEUE_SIZE)
                arena.found[arena.found_end] = duplicate
                arena.found_end += 1
            index += 1
    tokens = arena.found[start : arena.found_end]
    arena.found_end = start
    if dense_set == 0 and len(tokens) * _WORDS_PER_LISTED_TOKEN > arena.mask_words:
        dense_set = allocate_dense_set(arena)
    if dense_set != 0:
        mask = arena.cache[_get_word_slice(arena, dense_set)]
        for token in tokens:
            set_bit(mask, token)
        return dense_set
    token_set = reserve_cache(arena, 1 + len(tokens))
    arena.cache[token_set] = len(tokens)
    for index in range(len(tokens)):
        arena.cache[token_set + 1 + index] = tokens[index]
    return token_set


@inlined
def copy_to_mask(arena: Arena, dense_set: int, mask: Int32Array) -> None:
    source = arena.cache[_get_word_slice(arena, dense_set)]
    for word in range(len(source)):
        mask[word] = source[word]


@kernel
def add_to_mask(arena: Arena, token_set: int, mask: Int32Array) -> None:
    if arena.cache[token_set] == DENSE:
        source = arena.cache[_get_word_slice(arena, token_set)]
        for word in range(len(source)):
            mask[word] |= source[word]
    else:
        for token in arena.cache[token_set + 1 : token_set + 1 + arena.cache[token_set]]:
            set_bit(mask, token)


@kernel
def pop_union(arena: Arena, start: int) -> int:
    """Pops sets from the stack, from `start`, and merges them."""
    union = allocate_dense_set(arena)
    for index in range(start, arena.stack_top):
        add_to_mask(arena, arena.stack[index], arena.cache[_get_word_slice(arena, union)])
    arena.stack_top = start
    return union


@kernel
def select_shorter_tokens(arena: Arena, dense_set: int, length: int) -> int:
    shorter = allocate_dense_set(arena)
    mask = arena.cache[_get_word_slice(arena, shorter)]
    copy_to_mask(arena, dense_set, mask)
    for token in arena.tokens_by_length[: arena.token_count]:
        if arena.token_start[token + 1] - arena.token_start[token] < length:
            break
        clear_bit(mask, token)
    return shorter


@kernel
def make_terminal_set(arena: Arena, tokens_node: int) -> int:
    token_set = allocate_dense_set(arena)
    mask = arena.cache[_get_word_slice(arena, token_set)]
    for word in range(len(mask)):
        mask[word] = arena.lists[arena.nodes[tokens_node].left + word]
    return token_set
