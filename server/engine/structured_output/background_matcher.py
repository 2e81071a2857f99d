"""Runs expensive grammars in a thread and an arena of their own, so that they stall no other request."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property

from grammar_engine import Vocabulary, WorkLimitError
from server.engine.protocol import TokenLogprobs
from server.engine.structured_output.grammar_state import GrammarState, GrammarUpdate

_NICENESS = 10
_IDLE_TIMEOUT_SECONDS = 0.002  # while nothing else runs; new requests are taken in between


class BackgroundMatcher:
    """Each task ends by filling the state's `background_mask`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._foreground_vocabulary = vocabulary
        self._executor = ThreadPoolExecutor(1, initializer=_lower_priority)
        self._tasks: deque[tuple[GrammarState, Future[GrammarUpdate]]] = deque()

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._foreground_vocabulary.with_own_store()

    def submit_load(self, state: GrammarState, output_tokens: list[int]) -> None:
        state.is_in_background = True
        self._submit(state, lambda: state.load(self._vocabulary, output_tokens))

    def submit_advance(self, state: GrammarState, token: int, logprobs: list[TokenLogprobs] | None) -> None:
        self._submit(state, lambda: state.advance([token], logprobs))

    def take_results(self, may_wait: bool) -> list[tuple[GrammarState, GrammarUpdate]]:
        if may_wait and self._tasks:
            wait([self._tasks[0][1]], _IDLE_TIMEOUT_SECONDS)
        results = []
        while self._tasks and self._tasks[0][1].done():
            state, future = self._tasks.popleft()
            if not state.is_removed:
                results.append((state, future.result()))
        return results

    def _submit(self, state: GrammarState, task: Callable[[], GrammarUpdate]) -> None:
        self._tasks.append((state, self._executor.submit(self._run_task, state, task)))

    def _run_task(self, state: GrammarState, task: Callable[[], GrammarUpdate]) -> GrammarUpdate:
        if state.is_removed:
            return GrammarUpdate()
        update = task()
        if not (update.error or update.is_finished):
            state.background_mask = self._vocabulary.new_bitmask()
            try:
                state.matcher.fill_bitmask(state.background_mask)
            except WorkLimitError as error:
                update.error = error
        return update


def _lower_priority() -> None:
    """Only Linux gives a thread its own priority. It inherits the engine's core, if that is pinned."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
