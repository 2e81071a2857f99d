"""The state of one sequence in a grammar."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from grammar_engine import limits
from grammar_engine.compiled_grammar import CompiledGrammar
from grammar_engine.core import entry_points
from grammar_engine.core.arena.layout import FAIL, ArenaFullError
from grammar_engine.core.endings.shortest import NO_ENDING
from grammar_engine.core.entry_points import EVICTED, advance_token, fill_bitmask, is_nullable
from grammar_engine.errors import WorkLimitError
from grammar_engine.vocabulary import Vocabulary

# An immutable linked list that forks share, newest entry first. An entry holds an input, the state before
# it, the arena's `collection_count` while that state is valid, and the previous entry.
type History = tuple[int | bytes, int, int, History] | None

_BYTES_PER_STEP = 32  # the work limit applies to each chunk of this size
# Python's overhead in a replay, in work units.
_REPLAY_WORK_PER_INPUT = 500
_REPLAY_WORK_PER_SYMBOL = 64
_REPLAY_LIMIT_MESSAGE = "restoring the matcher's state needs more work than max_step_work allows"


class Matcher:
    """Computes the allowed next tokens. Matchers may run in different threads, each in one at a time."""

    def __init__(self, grammar: CompiledGrammar, vocabulary: Vocabulary) -> None:
        self._grammar, self._vocabulary = grammar, vocabulary
        manager = self._manager = vocabulary.arena_manager
        self._history: History = None
        self._base_history: History = None  # where `rollback` ends
        with manager.lock:
            # Each state is EVICTED while it has to be recomputed from the history.
            self._base_state = self._state = self._load_grammar()
            self._cache_generation = manager.collection_count  # our caches are intact while it is current
            manager.holders.add(self)

    # The next two methods run at every step, so they inline `_run_call` and `_append_input`.

    def fill_bitmask(self, row: np.ndarray) -> None:
        """Overwrites a contiguous int32 row: token t is allowed if bit t % 32 of word t // 32 is set."""
        manager = self._manager
        with manager.lock:
            try:
                fill_bitmask(manager.address, self._state, row)
            except (ArenaFullError, WorkLimitError) as error:
                self._retry_call(error, fill_bitmask, row)
            except TypeError:
                raise TypeError("the row must be a writable, contiguous, 1-D numpy array of int32") from None

    def advance(self, token_id: int) -> bool:
        """Consumes a token if it is allowed. A rejected token changes nothing."""
        manager = self._manager
        with manager.lock:
            try:
                state = advance_token(manager.address, self._state, token_id)
            except (ArenaFullError, WorkLimitError) as error:
                state = self._retry_call(error, advance_token, token_id)
            if state == FAIL:
                return False
            self._history = (token_id, self._state, manager.collection_count, self._history)
            self._state = state
            return True

    def advance_bytes(self, text: bytes) -> bool:
        """Consumes all of `text`, however it was tokenized, or none. It is one step for `rollback`."""
        probe = self.fork(history=False)  # keeps the intermediate states reachable
        for chunk in _split_text(text):
            with self._manager.lock:
                state = probe._run_call(entry_points.advance_bytes, np.frombuffer(chunk, np.uint8))
                if state == FAIL:
                    return False
                probe._append_input(chunk, state)
        with self._manager.lock:
            self._append_input(text, probe._state)
        return True

    @property
    def is_complete(self) -> bool:
        """Whether the text so far is a sentence. Exactly then, the end tokens are allowed."""
        state = self._state
        if state != EVICTED:
            result = is_nullable(self._manager.address, state)
            if state == self._state:  # no other thread evicted it during the unlocked read
                return result
        with self._manager.lock:
            return self._run_call(is_nullable)

    @property
    def is_finished(self) -> bool:
        """Whether only an end token can follow."""
        if not self.is_complete:
            return False
        with self._manager.lock:
            return self._run_call(entry_points.is_finished)

    def forced_bytes(self, limit: int = 256) -> bytes:
        """The text that every continuation starts with. It may end inside a character."""
        buffer = np.empty(limit, np.uint8)
        with self._manager.lock:
            length = self._run_call(entry_points.find_forced_bytes, buffer)
        return buffer[:length].tobytes()

    def shortest_ending(self, limit: int) -> list[int] | None:
        """The shortest text that completes this one, in the fewest tokens. None if they exceed `limit`."""
        tokens = np.empty(max(min(limit, limits.MAX_ENDING_BYTES), 0), np.int32)
        with self._manager.lock:
            count = self._run_call(entry_points.find_shortest_ending, tokens)
        return None if count == NO_ENDING else tokens[:count].tolist()

    def rollback(self, count: int) -> None:
        """Undoes the last `count` steps."""
        with self._manager.lock:
            history, state, remaining_count = self._history, self._state, count
            while remaining_count and history and history is not self._base_history:
                _, state, collection_count, history = history
                if collection_count != self._manager.collection_count:
                    state = EVICTED
                remaining_count -= 1
            if remaining_count:
                raise ValueError(
                    f"cannot roll back {count} tokens: the history has only {count - remaining_count}"
                )
            self._history, self._state = history, state

    def fork(self, history: bool = True) -> "Matcher":
        """An independent copy. It rolls back as far as this one, or, without `history`, only to here."""
        clone = object.__new__(Matcher)
        with self._manager.lock:
            clone._grammar, clone._vocabulary, clone._manager = self._grammar, self._vocabulary, self._manager
            clone._history, clone._state = self._history, self._state
            clone._base_history = self._base_history if history else self._history
            clone._base_state = self._base_state if history else self._state
            clone._cache_generation = self._cache_generation
            self._manager.holders.add(clone)
        return clone

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, object]) -> "Matcher":
        return self.fork()

    # The methods below require the arena's lock. The first three implement `StateHolder`.

    def get_root_states(self) -> tuple[int, ...]:
        return self._base_state, self._state

    def get_loading_cost(self) -> int:
        return self._grammar.loading_cost

    def evict_states(self) -> None:
        self._base_state = self._state = EVICTED

    def _append_input(self, token_or_text: int | bytes, next_state: int) -> None:
        self._history = (token_or_text, self._state, self._manager.collection_count, self._history)
        self._state = next_state

    def _run_call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function(address, state, *arguments)`."""
        try:
            return function(self._manager.address, self._state, *arguments)
        except (ArenaFullError, WorkLimitError) as error:
            return self._retry_call(error, function, *arguments)

    def _retry_call[Result](
        self, error: Exception, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Recovers from `error`, so that a final `WorkLimitError` depends on this matcher alone."""
        manager = self._manager
        try:
            if isinstance(error, WorkLimitError):
                raise error
            if self._state != EVICTED:
                return manager.run_after_collecting(self, function, self._state, *arguments)
            self._replay_history()
            return manager.run_call(self, function, self._state, *arguments)
        except WorkLimitError:
            if manager.fail_fast or not self._history or self._cache_generation == manager.collection_count:
                raise
        # A collection dropped what earlier steps had cached, so this step cost more than it would alone.
        try:
            manager.evict_holders()
            self._replay_history(mask_row=self._vocabulary.new_bitmask())
            return manager.run_call(self, function, self._state, *arguments)
        finally:
            self._cache_generation = manager.collection_count

    def _load_grammar(self) -> int:
        manager, digest = self._manager, self._grammar.digest
        state = manager.start_states.get(digest)
        if state is None:
            program = self._grammar.get_program(self._vocabulary)
            state = manager.run_call(
                self, entry_points.load_grammar, program.code, program.entries, program.order
            )
            manager.cache_start_state(digest, state)
        return state

    def _replay_history(self, mask_row: np.ndarray | None = None) -> None:
        """Recomputes the evicted states. With `mask_row`, also refills the caches of each token's mask."""
        manager, history = self._manager, self._history
        is_loaded = self._base_state != EVICTED
        inputs = _list_inputs(history, self._base_history)
        base_inputs = [] if is_loaded else _list_inputs(self._base_history, None)
        max_work = manager.work_done + manager.max_step_work if manager.fail_fast else math.inf
        max_work -= _REPLAY_WORK_PER_INPUT * (len(base_inputs) + len(inputs))
        if not is_loaded and self._grammar.digest not in manager.start_states:
            max_work -= _REPLAY_WORK_PER_SYMBOL * self._grammar.loading_cost

        def check_work() -> None:
            if manager.work_done > max_work:
                raise WorkLimitError(_REPLAY_LIMIT_MESSAGE)

        def replay_input(token_or_text: int | bytes) -> None:
            nonlocal mask_row
            if isinstance(token_or_text, bytes):
                for chunk in _split_text(token_or_text):
                    array = np.frombuffer(chunk, np.uint8)
                    self._state = manager.rerun_step(self, entry_points.advance_bytes, self._state, array)
                    check_work()
                return
            if mask_row is not None:
                try:
                    manager.run_call(self, fill_bitmask, self._state, mask_row)
                except WorkLimitError:  # the caller did not use this mask
                    mask_row = None
            self._state = manager.rerun_step(self, advance_token, self._state, token_or_text)
            check_work()

        try:
            check_work()
            self._state = self._base_state if is_loaded else self._load_grammar()
            for token_or_text in base_inputs:
                replay_input(token_or_text)
            self._base_state, self._history = self._state, self._base_history
            for token_or_text in inputs:
                self._history = (token_or_text, self._state, manager.collection_count, self._history)
                replay_input(token_or_text)
        except BaseException:
            self._history, self._state = history, EVICTED
            raise


def _split_text(text: bytes) -> list[bytes]:
    return [text[start : start + _BYTES_PER_STEP] for start in range(0, len(text), _BYTES_PER_STEP)]


def _list_inputs(history: History, ancestor: History) -> list[int | bytes]:
    """Returns the inputs after `ancestor`, oldest first."""
    inputs = []
    while history and history is not ancestor:
        inputs.append(history[0])
        history = history[3]
    return inputs[::-1]
