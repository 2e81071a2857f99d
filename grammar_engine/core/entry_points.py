"""The functions that Python calls. A call that raises `ArenaFullError` changes no matcher state."""

from typing import Any

from grammar_engine.core import analysis, garbage_collection
from grammar_engine.core.arena.layout import (
    FAIL,
    TOKENS,
    UNBOUNDED,
    Arena,
    ArenaFullError,
    begin_step,
    get_arena,
    grant_work,
)
from grammar_engine.core.arena.loading import load_program
from grammar_engine.core.automaton.expansions import MAX_BYTE, get_expansion, has_head
from grammar_engine.core.automaton.transitions import derive_byte, derive_token, write_forced_bytes
from grammar_engine.core.endings.cached import build_ending, get_token_count
from grammar_engine.core.endings.reserved_lengths import (
    compute_reserved_length,
    get_min_length,
    is_wide_state,
)
from grammar_engine.core.endings.shortest import NO_ENDING, write_shortest_ending
from grammar_engine.core.jit import (
    Bytes,
    Int32Array,
    Int32Matrix,
    Int64Array,
    Int64Matrix,
    ReadOnlyBytes,
    entry_point,
    inlined,
    kernel,
)
from grammar_engine.core.lexemes import select_lexemes
from grammar_engine.core.masks.slices import prepare_slices
from grammar_engine.core.masks.state_masks import fill_mask
from grammar_engine.core.masks.trie import build_trie
from grammar_engine.core.program import Entries

EVICTED = UNBOUNDED  # as a matcher's state: it must be recomputed from the matcher's history
UNCACHED_ENDING = -1
_MAX_CACHED_ENDING_BYTES = 1 << 16  # each byte takes about five nodes


@inlined
def _require_resident(state: int) -> None:
    """Checking here keeps the check out of Python's fast path."""
    if state == EVICTED:
        raise ArenaFullError


@entry_point
def analyze_program(code: Int32Array, entries: Entries) -> tuple[int, Any, Any]:
    """Fills `entries`. Returns the size, their postorder, and their postorder over leading children."""
    size = analysis.read_entries(code, entries)
    analysis.find_properties(code, entries)
    order = analysis.sort_postorder(code, entries, False)
    select_lexemes(code, entries, order)
    return size, order, analysis.sort_postorder(code, entries, True)


@entry_point
def initialize_arena(address: int, sorted_tokens: Int32Array) -> None:
    arena = begin_step(address)
    garbage_collection.initialize_arena(arena)
    build_trie(arena, sorted_tokens)
    prepare_slices(arena)  # precomputed to reduce the latency of the first requests


@entry_point
def collect_garbage(address: int, roots: Int64Array) -> None:
    garbage_collection.collect_garbage(begin_step(address), roots)


@entry_point
def load_grammar(address: int, code: Int32Array, entries: Entries, order: Int32Array) -> int:
    arena = begin_step(address)
    grant_work(arena, UNBOUNDED)  # the grammar's size is limited instead
    return load_program(arena, code, entries, order)


@entry_point
def advance_token(address: int, state: int, token: int) -> int:
    _require_resident(state)
    return derive_token(begin_step(address), state, token)


@entry_point
def advance_bytes(address: int, state: int, text: ReadOnlyBytes) -> int:
    _require_resident(state)
    arena = begin_step(address)
    for byte in text:
        state = derive_byte(arena, state, byte)
        if state == FAIL:
            break
    return state


@entry_point
def fill_bitmask(address: int, state: int, row: Int32Array) -> None:
    arena = begin_step(address)
    if len(row) < arena.mask_words:
        raise ValueError("row is too short: it needs one bit for each token of the vocabulary")
    _require_resident(state)
    fill_mask(arena, state, row)


@entry_point
def fill_bitmasks(address: int, steps: Int64Array, rows: Int32Matrix, work: Int64Array) -> None:
    """A step is a state, or ~token to advance the previous state. Increments `batch_index` per row."""
    state = FAIL
    for index in range(len(steps)):
        arena = begin_step(address)
        state = steps[index] if steps[index] >= 0 else derive_token(arena, state, ~steps[index])
        _require_resident(state)
        fill_mask(arena, state, rows[index])
        work[index] = arena.max_step_work - arena.remaining_work
        arena.batch_index += 1


@kernel
def _is_finished(arena: Arena, state: int) -> bool:
    if not arena.nodes[state].nullable:
        return False
    expansion = get_expansion(arena, state)  # a lexeme that has only the empty text left is still a head
    return arena.cache[expansion + MAX_BYTE] < 0 and not has_head(arena, expansion, 1 << TOKENS)


@entry_point
def advance_batch(address: int, table: Int64Matrix, tokens: Int64Array, start: int, end: int) -> None:
    """Advances the columns `start` to `end` of `table`, and writes the current column to `batch_index`.

    `table` has six rows: state, index of the first token, token count, accepted count, finished flag and
    work. The second half of `tokens` receives the state before each accepted token of the first half.
    """
    arena = get_arena(address)
    for column in range(start, end):
        arena.batch_index = column
        begin_step(address)
        state, accepted_count, work = table[0, column], 0, 0
        _require_resident(state)
        for index in range(table[1, column], table[1, column] + table[2, column]):
            target = derive_token(arena, state, tokens[index])
            if target == FAIL:
                break
            tokens[len(tokens) // 2 + index], state = state, target
            accepted_count += 1
            if _is_finished(arena, state):
                break
            work += arena.max_step_work - arena.remaining_work
            begin_step(address)
        table[4, column] = _is_finished(arena, state)
        table[0, column], table[3, column] = state, accepted_count
        table[5, column] = work + arena.max_step_work - arena.remaining_work


@entry_point
def find_shortest_ending(address: int, state: int, tokens: Int32Array) -> int:
    _require_resident(state)
    return write_shortest_ending(begin_step(address), state, tokens)


@entry_point
def measure_ending(address: int, state: int, max_token_count: int) -> tuple[int, int, bool, int, int]:
    """Returns the minimum and reserved lengths, `is_wide_state`, and the ending's token count and first cell.

    The count is `NO_ENDING` if it exceeds `max_token_count`. The cell is `UNCACHED_ENDING` for a long text.
    """
    _require_resident(state)
    arena = begin_step(address)
    min_length, token_count, cell = get_min_length(arena, state), NO_ENDING, FAIL
    if min_length <= max_token_count * max(arena.max_token_length, 1):
        cell = build_ending(arena, state) if min_length <= _MAX_CACHED_ENDING_BYTES else UNCACHED_ENDING
        if cell != UNCACHED_ENDING and get_token_count(arena, cell) <= max_token_count:
            token_count = get_token_count(arena, cell)
    return min_length, compute_reserved_length(arena, state), is_wide_state(arena, state), token_count, cell


@entry_point
def read_ending_cell(address: int, cell: int) -> tuple[int, int]:
    """Returns the first token of an ending, and the cell after that token."""
    record = get_arena(address).nodes[cell]
    return record.visit, record.expansion


@entry_point
def is_nullable(address: int, state: int) -> bool:
    _require_resident(state)
    return get_arena(address).nodes[state].nullable


@entry_point
def is_finished(address: int, state: int) -> bool:
    _require_resident(state)
    return _is_finished(begin_step(address), state)


@entry_point
def find_forced_bytes(address: int, state: int, buffer: Bytes) -> int:
    _require_resident(state)
    return write_forced_bytes(begin_step(address), state, buffer)
