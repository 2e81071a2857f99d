"""Hash consing: nodes with equal content have the same id."""

from grammar_engine import limits
from grammar_engine.core.arena.layout import (
    CACHE_ENTRY,
    CHOICE,
    CONSTANT,
    FREE,
    LARGE_BOUND,
    NODE_WORK,
    RULE,
    TABLE_SIZE,
    Arena,
    ArenaFullError,
    record_work,
)
from grammar_engine.core.jit import inlined, kernel

LIST_HEADER = 2
_CACHE_LINE_SLOTS = 8  # slots
_LOW_32 = 0xFFFFFFFF
_LOW_31 = 0x7FFFFFFF


@inlined
def _mix_hash(seed: int, value: int) -> int:
    product = ((seed ^ value) & _LOW_32) * 0x5BD1E995
    return (product ^ (product >> 29)) & _LOW_31


@inlined
def get_list_length(arena: Arena, node: int) -> int:
    return arena.lists[arena.nodes[node].left - 1]


@inlined
def _compute_slot(home: int, content_hash: int, attempt: int) -> int:
    """Returns the hash table slot for probe number `attempt`.

    A random access to the large table would miss the CPU cache. The first probes therefore stay in the
    cache line selected by `home`, the node's newest child, since new nodes mostly have new children. Later
    probes use double hashing.
    """
    if attempt < _CACHE_LINE_SLOTS:
        return (2 * home & -_CACHE_LINE_SLOTS) + attempt & TABLE_SIZE - 1
    return content_hash + (attempt - _CACHE_LINE_SLOTS) * (content_hash >> 8 | 1) & TABLE_SIZE - 1


@inlined
def _insert_node(arena: Arena, node: int, slot: int, home: int, content_hash: int) -> None:
    arena.nodes[node].home, arena.nodes[node].hash = home, content_hash
    arena.table[slot] = content_hash << 32 | node


@kernel
def reinsert_node(arena: Arena, node: int) -> None:
    """Inserts `node` into the hash table after the table was cleared."""
    record, attempt = arena.nodes[node], 0
    if record.kind != RULE and record.kind != CONSTANT:
        while arena.table[_compute_slot(record.home, record.hash, attempt)] != 0:
            attempt += 1
        _insert_node(arena, node, _compute_slot(record.home, record.hash, attempt), record.home, record.hash)


@inlined
def allocate_node(arena: Arena, kind: int, left: int, right: int) -> int:
    if arena.node_count >= limits.ARENA_NODES >> arena.capacity_shift:
        raise ArenaFullError
    node = arena.next_free_node
    while arena.nodes[node].kind != FREE:
        node += 1
    arena.next_free_node = node + 1
    arena.node_count += 1
    record = arena.nodes[node]
    record.kind, record.left, record.right = kind, left, right
    record.nullable, record.max_bound = False, 0
    return node


@kernel
def intern_node(
    arena: Arena, kind: int, left: int, right: int, minimum: int, maximum: int, nullable: bool, bound: int
) -> int:
    record_work(arena, NODE_WORK)
    content_hash = _mix_hash(_mix_hash(_mix_hash(_mix_hash(kind << 24, left), right), minimum), maximum)
    home = max(left, right, minimum)
    attempt, slot = 0, _compute_slot(home, content_hash, 0)
    while arena.table[slot] != 0:
        if arena.table[slot] >> 32 == content_hash:
            node = arena.table[slot] & _LOW_32
            record = arena.nodes[node]
            same_parts = record.kind == kind and record.left == left and record.right == right
            if same_parts and record.minimum == minimum and record.maximum == maximum:
                return node
        attempt, slot = attempt + 1, _compute_slot(home, content_hash, attempt + 1)
    node = allocate_node(arena, kind, left, right)
    record = arena.nodes[node]
    record.minimum, record.maximum = minimum, maximum
    record.nullable, record.max_bound = nullable, min(bound, LARGE_BOUND)
    _insert_node(arena, node, slot, home, content_hash)
    return node


@inlined
def get_cache_entry(arena: Arena, cache_id: int, left: int, right: int) -> int:
    return intern_node(arena, CACHE_ENTRY, left, right, cache_id, 0, False, 0)


@kernel
def _has_list(arena: Arena, node: int, kind: int, start: int, length: int) -> bool:
    if arena.nodes[node].kind != kind or get_list_length(arena, node) != length:
        return False
    for index in range(length):
        word = arena.lists[arena.nodes[node].left + index]
        is_equal = (
            arena.nodes[word].mark == arena.epoch if kind == CHOICE else word == arena.stack[start + index]
        )
        if not is_equal:
            return False
    return True


@kernel
def intern_list(arena: Arena, kind: int, start: int, node_words: int, nullable: bool, bound: int) -> int:
    """Pops the stack from `start` and interns the words as a list.

    The options of a CHOICE are unordered: they must be distinct, and be exactly the marked nodes.
    """
    length = arena.stack_top - start
    arena.stack_top = start
    record_work(arena, NODE_WORK + length)
    total = home = 0
    for index in range(length):
        total += _mix_hash(_mix_hash(0 if kind == CHOICE else index << 16, arena.stack[start + index]), kind)
        home = max(home, arena.stack[start + index])
    content_hash = _mix_hash(total, total >> 32)
    attempt, slot = 0, _compute_slot(home, content_hash, 0)
    while arena.table[slot] != 0:
        node = arena.table[slot] & _LOW_32
        if arena.table[slot] >> 32 == content_hash and _has_list(arena, node, kind, start, length):
            return node
        attempt, slot = attempt + 1, _compute_slot(home, content_hash, attempt + 1)

    words = arena.lists_used + LIST_HEADER
    if words + length > limits.ARENA_LIST_WORDS >> arena.capacity_shift:
        raise ArenaFullError
    node = allocate_node(arena, kind, words, node_words)
    arena.nodes[node].nullable, arena.nodes[node].max_bound = nullable, bound
    arena.lists[words - 2], arena.lists[words - 1] = node, length
    for index in range(length):
        arena.lists[words + index] = arena.stack[start + index]
    arena.lists_used = words + length
    _insert_node(arena, node, slot, home, content_hash)
    return node
