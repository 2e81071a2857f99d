"""Owns one vocabulary's arena: it collects garbage, grows the arena and evicts states."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from grammar_engine import limits
from grammar_engine.core import entry_points
from grammar_engine.core.arena.layout import ARENA, UNBOUNDED, ArenaFullError
from grammar_engine.errors import WorkLimitError

Result = TypeVar("Result")
type TokenList = tuple[int, TokenList] | None  # an immutable linked list

_GROWTH_OCCUPANCY = 0.25  # the occupancy after a collection above which the arena grows
_MAX_FAIL_FAST_OCCUPANCY = 0.5  # of an arena that cannot grow
_MEMORY_LIMIT_MESSAGE = "the grammar needs more memory than the matcher's limit allows"


class StateHolder(Protocol):
    def get_root_states(self) -> tuple[int, ...]:
        """Returns the states that a collection must keep. Some may be `EVICTED`."""

    def get_loading_cost(self) -> int:
        """Returns the `loading_cost` of the holder's grammar."""

    def evict_states(self) -> None:
        """Drops all states. The holder recomputes them when it is next used."""


class ArenaManager:
    """Hold `lock` from before a call until the states that it returned are roots of one of `holders`."""

    def __init__(self, token_bytes: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        self.lock = threading.Lock()
        self.holders: WeakSet[StateHolder] = WeakSet()
        self.start_states: dict[bytes, int] = {}  # by a grammar's digest
        self.exported_endings: dict[int, TokenList] = {}  # by the first cell, for `TokenBudget`
        self.collection_count = 0
        self.max_step_work = limits.MAX_STEP_WORK
        self.fail_fast = False  # see `Vocabulary.configure_arena`
        self.min_capacity_shift = 0  # the lower bound of `capacity_shift`
        memory = np.zeros(1, ARENA)
        arena = self.arena = memory[0]
        self.address = memory.ctypes.data
        self._work_granted, self._remaining_work = memory["work_granted"].data, memory["remaining_work"].data

        text = np.frombuffer(b"".join(token_bytes), np.uint8)
        lengths = np.fromiter(map(len, token_bytes), np.int32, len(token_bytes))
        for unit, size, limit in (
            ("tokens", len(lengths), limits.MAX_TOKENS),
            ("bytes", len(text), limits.MAX_VOCABULARY_BYTES),
            ("bytes in one token", lengths.max(initial=0), limits.MAX_TOKEN_BYTES),
        ):
            if size > limit:
                raise ValueError(f"the vocabulary has {size:,} {unit}; the limit is {limit:,}")
        arena["max_step_work"], arena["capacity_shift"] = limits.MAX_STEP_WORK, limits.INITIAL_CAPACITY_SHIFT
        arena["token_count"], arena["mask_words"] = len(lengths), (len(lengths) + 31) // 32
        arena["max_token_length"] = lengths.max(initial=0)
        arena["token_text"][: len(text)] = text
        arena["token_start"][1 : len(lengths) + 1] = lengths.cumsum()
        arena["tokens_by_length"][: len(lengths)] = np.argsort(-lengths, kind="stable")
        arena["end_token_count"] = len(end_tokens)
        arena["end_tokens"][: len(end_tokens)] = end_tokens
        sorted_tokens = sorted(lengths.nonzero()[0].tolist(), key=token_bytes.__getitem__)
        entry_points.initialize_arena(self.address, np.array(sorted_tokens, np.int32))

    @property
    def work_done(self) -> int:
        return self._work_granted[0] - self._remaining_work[0]

    def set_limits(
        self, max_step_work: int, initial_node_count: int, max_node_count: int, fail_fast: bool
    ) -> None:
        """See `Vocabulary.configure_arena`."""
        with self.lock:
            self.arena["max_step_work"] = self.max_step_work = max_step_work
            self.arena["capacity_shift"] = (limits.ARENA_NODES // initial_node_count).bit_length() - 1
            self.min_capacity_shift = (limits.ARENA_NODES // max_node_count).bit_length() - 1
            self.fail_fast = fail_fast

    def run_call(self, holder: StateHolder, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function(address, *arguments)`. May evict the states of any holder except `holder`."""
        try:
            return function(self.address, *arguments)
        except ArenaFullError:
            return self.run_after_collecting(holder, function, *arguments)

    def rerun_step(self, holder: StateHolder, function: Callable[..., Result], *arguments: Any) -> Result:
        """Like `run_call`, for a step that was within the work limit before, possibly with warmer caches."""
        self.arena["max_step_work"] = self.max_step_work if self.fail_fast else UNBOUNDED
        try:
            return self.run_call(holder, function, *arguments)
        finally:
            self.arena["max_step_work"] = self.max_step_work

    def run_after_collecting(
        self, holder: StateHolder, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        self.collect_garbage()
        has_grown = self._compute_occupancy() > _GROWTH_OCCUPANCY and self._grow_arena()
        if self.fail_fast and not has_grown and self._compute_occupancy() > _MAX_FAIL_FAST_OCCUPANCY:
            self._evict_largest_grammars(holder)
        may_evict = not self.fail_fast
        while True:
            try:
                return function(self.address, *arguments)
            except ArenaFullError:
                if self._grow_arena():
                    continue
                if not may_evict:
                    raise WorkLimitError(_MEMORY_LIMIT_MESSAGE) from None
                self.evict_holders(except_holder=holder)
                may_evict = False

    def collect_garbage(self) -> None:
        self.start_states.clear()
        self.exported_endings.clear()
        self.collection_count += 1
        roots = np.array([state for holder in self.holders for state in holder.get_root_states()], np.int64)
        entry_points.collect_garbage(self.address, roots[roots != entry_points.EVICTED])

    def evict_holders(self, except_holder: StateHolder | None = None) -> None:
        for holder in self.holders:
            if holder is not except_holder:
                holder.evict_states()
        self.collect_garbage()

    def _evict_largest_grammars(self, except_holder: StateHolder) -> None:
        """Halves the total loading cost. The next collection frees the nodes, so this adds no pause."""
        holders = sorted(self.holders, key=lambda holder: holder.get_loading_cost(), reverse=True)
        excess_cost = sum(holder.get_loading_cost() for holder in holders) // 2
        for holder in holders:
            if excess_cost > 0 and holder is not except_holder:
                holder.evict_states()
                excess_cost -= holder.get_loading_cost()

    def _compute_occupancy(self) -> float:
        arena = self.arena
        in_use = max(arena["node_count"] / limits.ARENA_NODES, arena["lists_used"] / limits.ARENA_LIST_WORDS)
        return in_use * 2 ** arena["capacity_shift"]

    def _grow_arena(self) -> bool:
        can_grow = self.arena["capacity_shift"] > self.min_capacity_shift
        self.arena["capacity_shift"] -= can_grow
        return can_grow

    def cache_start_state(self, digest: bytes, state: int) -> None:
        if len(self.start_states) >= limits.LOADED_GRAMMARS:
            del self.start_states[next(iter(self.start_states))]
        self.start_states[digest] = state
