"""The layout of the arena: the memory that all grammars and matchers of one vocabulary share.

It is one numpy record, so compiled code passes a single pointer and Python a single argument.
"""

from typing import Annotated, Any

import numba
import numpy as np
from numba.extending import intrinsic

from grammar_engine import limits
from grammar_engine.core.jit import inlined
from grammar_engine.errors import WorkLimitError


class ArenaFullError(Exception):
    """The caller must collect garbage and retry."""


# Node kinds. The first four consume input and are called heads.
BYTES = 1  # one byte of a set; the list is a 256-bit mask
LEXEME = 2  # `left`, derived separately so that its masks do not depend on the continuation
ITEM = 3  # `left` except `right`, as an item of the series `maximum`; `minimum` is its consumed text
TOKENS = 4  # one token of a set; the list is a token bitmask
CONCAT = 5  # `left`, then `right`
CHOICE = 6  # any node in the list
REPEAT = 7  # `left`, `minimum` to `maximum` times
WALK = 8  # `minimum` to `maximum` edges of the automaton `left`, from its state `right`
RULE = 9  # `left`, assigned later to close a cycle; the only kind that is not interned
SERIES = 10  # `minimum` to `maximum` distinct items, whose parts `left` lists, none of them in `right`
TABLE = 11  # a list of nodes and numbers: an automaton, or the parts of a series
TEXT = 12  # the text `left`, then the byte `right`
CACHE_ENTRY = 13  # `minimum` is a cache id, `left` and `right` are the key, `cached_value` is the value
CONSTANT = 14
UNORDERED = 15  # one or more members of the body `left` in any order, separated by `right`
KEY_PREFIX = 16  # an UNORDERED after `right` bytes of the keys `minimum` to `maximum` of the context `left`
EXTRA_MEMBER = 17  # owns an ITEM as a SERIES does, for a series in the body of the UNORDERED `minimum`
SUBSET = 18  # in a body: `minimum` to `maximum` members of the table `left`, after the progress `right`
UNION = 19  # in a body: a CHOICE that is interned without marks
INDEX_SET = 20  # `minimum` integers: those of the subtrees `left` and `right`, or the bits of `maximum`
FREE = 0

# Cache ids, for the `minimum` of a CACHE_ENTRY.
LEXEME_MASK = 0
SLICE_TOKENS = 1
TOKENS_CROSSING_SEPARATOR = 2
COMPARED_STATES = 3
CHARACTER_ENCODINGS = 4
RELAXED_BOUNDS = 5
MIN_LENGTH = 6
EXHAUSTED_SEARCH_LENGTH = 7
BODY_AFTER_MEMBER = 16
TOKENS_CROSSING_MEMBER = 17

# The constant nodes.
FAIL = 0
EMPTY = 1
ENDED = 2  # the state after an end token
FIRST_BYTE_NODE = 3  # the 256 single bytes follow
RESERVED_NODES = FIRST_BYTE_NODE + 256

UNBOUNDED = 2**31 - 1
LARGE_BOUND = 2**15 - 1
UNKNOWN = -1

# A node represents a set of byte strings. A matcher's state is the node of its valid suffixes.
NODE = np.dtype(
    [
        ("kind", np.uint8),
        ("nullable", np.bool_),
        ("max_bound", np.int16),  # over its counters, clamped to LARGE_BOUND
        ("home", np.int32),  # with `hash`, determines the hash table slot
        ("hash", np.int32),
        ("left", np.int32),  # for a list node: the list's offset in `lists`
        ("right", np.int32),  # for a list node: the number of leading words that are node ids
        ("minimum", np.int32),
        ("maximum", np.int32),
        ("expansion", np.int32),  # an offset in `cache`; 0 until computed
        ("cached_value", np.int32),  # a state's mask descriptor or a CACHE_ENTRY's value; 0 until computed
        ("mark", np.int32),  # visited, when equal to the arena's `epoch`
        ("visit", np.int32),
    ],
    align=True,
)

# Numbered breadth first, so a node's children are adjacent and sorted by byte.
TRIE_NODE = np.dtype(
    [
        ("parent", np.int32),
        ("first_child", np.int32),
        ("token", np.int32),  # -1 if no token ends here
        ("depth", np.int16),
        ("max_length", np.int16),  # the length of the longest token in this subtree
        ("child_count", np.int16),
        ("byte", np.uint8),
        ("outside_slices", np.uint8),  # a flag for each slice that excludes a token of this subtree
        ("is_large", np.bool_),  # the subtree has enough tokens to get its own lexeme masks
    ],
    align=True,
)

VISIT = np.dtype([(name, np.int32) for name in ("node", "first_edge", "next_edge", "end_edge", "incoming")])
EDGE = np.dtype([(name, np.int32) for name in ("child", "continuation", "next_incoming")])
POSITION = np.dtype([("trie_node", np.int32), ("state", np.int32)])
TRIE_RANGE = np.dtype([("start", np.int32), ("end", np.int32)])

TABLE_SIZE = 2 * limits.ARENA_NODES
SCRATCH_SIZE = 1 << 21
QUEUE_SIZE = 2 * limits.MAX_TRIE_NODES

ARENA = np.dtype(
    [
        ("max_step_work", np.int64),  # the work limit of one step
        ("work_granted", np.int64),  # the sum over all steps, minus what finished steps did not use
        ("remaining_work", np.int64),
        ("batch_index", np.int64),  # the progress of a batched call, read after an exception
        ("capacity_shift", np.int64),  # right-shifts the capacities of `nodes`, `lists` and `cache`
        ("epoch", np.int64),
        # Nodes, interned through an open-addressing table of `hash << 32 | node`.
        ("node_count", np.int64),
        ("next_free_node", np.int64),
        ("lists_used", np.int64),
        ("cache_used", np.int64),
        ("stack_top", np.int64),
        ("queue_end", np.int64),
        ("found_end", np.int64),
        ("token_count", np.int64),
        ("trie_size", np.int64),
        ("space_node", np.int64),  # the root, if no token starts with a space
        ("mask_words", np.int64),
        ("max_token_length", np.int64),
        ("end_token_count", np.int64),
        ("has_duplicates", np.bool_),
        ("table", np.int64, (TABLE_SIZE,)),
        ("nodes", NODE, (limits.ARENA_NODES,)),
        ("lists", np.int32, (limits.ARENA_LIST_WORDS,)),  # each list: its node, its length, its words
        ("cache", np.int32, (limits.ARENA_CACHE_WORDS,)),  # expansions, mask descriptors and token sets
        # The vocabulary.
        ("trie", TRIE_NODE, (limits.MAX_TRIE_NODES,)),
        ("token_text", np.uint8, (limits.MAX_VOCABULARY_BYTES,)),
        ("token_start", np.int32, (limits.MAX_TOKENS + 1,)),
        ("next_duplicate", np.int32, (limits.MAX_TOKENS,)),  # another token of the same bytes, or -1
        ("tokens_by_length", np.int32, (limits.MAX_TOKENS,)),  # all tokens, longest first
        ("end_tokens", np.int32, (limits.MAX_TOKENS,)),
        # Scratch buffers, whose content is undefined between calls.
        ("stack", np.int32, (SCRATCH_SIZE,)),
        ("visits", VISIT, (SCRATCH_SIZE,)),
        ("edges", EDGE, (SCRATCH_SIZE,)),
        ("path", np.int32, (SCRATCH_SIZE,)),
        ("finished", np.int32, (SCRATCH_SIZE,)),
        ("queue", POSITION, (QUEUE_SIZE,)),
        ("found", np.int32, (QUEUE_SIZE,)),
        ("ranges", TRIE_RANGE, (limits.MAX_TRIE_NODES,)),
        ("state_at", np.int32, (limits.MAX_TRIE_NODES,)),
        ("rejected", np.int32, (limits.MAX_TRIE_NODES,)),
        ("token_mark", np.int32, (limits.MAX_TOKENS,)),
        ("trie_mark", np.int32, (limits.MAX_TRIE_NODES,)),
    ],
    align=True,
)

Arena = Annotated[Any, numba.from_dtype(ARENA)]


@intrinsic
def get_arena(typing_context: Any, address: Any) -> Any:
    """Casts an address to an arena. numba's type check of an array argument would outlast a step."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.from_dtype(ARENA)(numba.int64), generate_code


NODE_WORK = 16  # the work of one node access, in trie nodes
_WORK_LIMIT_MESSAGE = "the grammar is too ambiguous at this position: one step exceeds the work limit"


@inlined
def require_capacity(has_capacity: bool) -> None:
    if not has_capacity:
        raise WorkLimitError(_WORK_LIMIT_MESSAGE)


@inlined
def record_work(arena: Arena, work: int) -> None:
    arena.remaining_work -= work
    require_capacity(arena.remaining_work >= 0)


@inlined
def grant_work(arena: Arena, work: int) -> None:
    arena.work_granted += work - arena.remaining_work
    arena.remaining_work = work


@inlined
def begin_step(address: int) -> Arena:
    arena = get_arena(address)
    grant_work(arena, arena.max_step_work)
    arena.stack_top = 0
    return arena


@inlined
def push_word(arena: Arena, value: int) -> None:
    require_capacity(arena.stack_top < SCRATCH_SIZE)
    arena.stack[arena.stack_top] = value
    arena.stack_top += 1


@inlined
def start_epoch(arena: Arena) -> int:
    """Unmarks all nodes. A garbage collection resets the epoch before a mark can overflow."""
    if arena.epoch == UNBOUNDED:
        raise ArenaFullError
    arena.epoch += 1
    return arena.epoch


@inlined
def reserve_cache(arena: Arena, words: int) -> int:
    start = arena.cache_used
    if start + words > limits.ARENA_CACHE_WORDS >> arena.capacity_shift:
        raise ArenaFullError
    arena.cache_used += words
    return start
