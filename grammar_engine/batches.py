"""Fills the masks of many matchers, or advances them, in one call that releases the GIL."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from grammar_engine.core import entry_points
from grammar_engine.core.arena.layout import ArenaFullError
from grammar_engine.errors import WorkLimitError
from grammar_engine.matcher import Matcher


class FillResult(NamedTuple):
    work: np.ndarray  # for each row, in the units of `limits.MAX_STEP_WORK`
    errors: dict[int, WorkLimitError]  # for the rows that were left unfilled


class AdvanceResult(NamedTuple):
    """The result of `advance_matchers`, indexed by matcher."""

    accepted_counts: np.ndarray
    is_finished: np.ndarray
    work: np.ndarray  # in the units of `limits.MAX_STEP_WORK`
    errors: dict[int, WorkLimitError]  # these matchers are unchanged, and their array entries are 0


def fill_bitmasks(
    matchers: Sequence[Matcher], rows: np.ndarray, drafts: Sequence[Sequence[int]] | None = None
) -> FillResult:
    """Fills a row for each matcher, then one after each token of its draft. All share a vocabulary.

    The rows after a rejected token allow nothing. A matcher that exceeds a limit does not affect the others.
    """
    if drafts and any(drafts):
        if min(min(draft, default=0) for draft in drafts) < 0:
            raise ValueError("drafts must not contain negative token ids")
        if len(drafts) != len(matchers):
            raise ValueError(f"expected {len(matchers)} drafts, one per matcher, got {len(drafts)}")
        row_count = len(matchers) + sum(map(len, drafts))
    else:
        drafts, row_count = None, len(matchers)
    result = FillResult(np.zeros(row_count, np.int64), {})
    if not matchers:
        return result
    manager = matchers[0]._manager
    if any(matcher._manager is not manager for matcher in matchers):
        raise ValueError("the matchers must share one vocabulary")
    if rows.ndim != 2 or len(rows) < row_count or rows.shape[1] < manager.arena["mask_words"]:
        expected_shape = (row_count, int(manager.arena["mask_words"]))
        raise ValueError(f"rows must have at least shape {expected_shape}, got {rows.shape}")

    def fill_rows(address: int, state: int, start: int, end: int) -> None:
        steps[start], manager.arena["batch_index"] = state, start
        entry_points.fill_bitmasks(
            address, np.array(steps[start:end]), rows[start:end], result.work[start:end]
        )

    with manager.lock:
        start = 0
        while start < row_count:
            steps = _list_steps(matchers, drafts)  # recomputed after a retry, which may evict states
            try:
                fill_rows(manager.address, steps[start], start, row_count)
                break
            except (ArenaFullError, WorkLimitError) as error:
                first, start = _find_matcher_rows(steps, manager.arena["batch_index"])
                matcher = matchers[sum(step >= 0 for step in steps[:first])]
                try:
                    matcher._retry_call(error, fill_rows, first, start)
                except WorkLimitError as final_error:
                    result.errors.update(
                        dict.fromkeys(range(manager.arena["batch_index"], start), final_error)
                    )
    return result


def _list_steps(matchers: Sequence[Matcher], drafts: Sequence[Sequence[int]] | None) -> list[int]:
    states = [matcher._state for matcher in matchers]
    if drafts is None:
        return states
    pairs = zip(states, drafts, strict=True)
    return [step for state, draft in pairs for step in (state, *(~token for token in draft))]


def _find_matcher_rows(steps: list[int], row: int) -> tuple[int, int]:
    start, end = row, row + 1
    while steps[start] < 0:
        start -= 1
    while end < len(steps) and steps[end] < 0:
        end += 1
    return start, end


def advance_matchers(matchers: Sequence[Matcher], token_lists: Sequence[Sequence[int]]) -> AdvanceResult:
    """Advances each matcher over its tokens. The matchers are distinct and share a vocabulary.

    A matcher stops at a rejected token, or after a token that leaves it finished. The work limit applies
    to each token. A matcher that exceeds it is unchanged and does not affect the others.
    """
    matcher_count = len(matchers)
    if len(token_lists) != matcher_count:
        raise ValueError(f"expected {matcher_count} token_lists, one per matcher, got {len(token_lists)}")
    table = np.zeros((6, matcher_count), np.int64)  # see `entry_points.advance_batch`
    errors: dict[int, WorkLimitError] = {}
    if matcher_count:
        _advance_table(matchers, token_lists, table, errors)
    return AdvanceResult(table[3], table[4].astype(bool), table[5], errors)


def _advance_table(
    matchers: Sequence[Matcher],
    token_lists: Sequence[Sequence[int]],
    table: np.ndarray,
    errors: dict[int, WorkLimitError],
) -> None:
    manager = matchers[0]._manager
    table[2] = token_counts = list(map(len, token_lists))
    *offsets, total_count = accumulate(token_counts, initial=0)
    table[1] = offsets
    tokens = np.empty(2 * total_count, np.int64)
    tokens[:total_count] = list(chain.from_iterable(token_lists))

    def commit_results(start: int, end: int) -> None:
        earlier_states, collection_count = tokens[total_count:].tolist(), manager.collection_count
        states, accepted_counts = table[0:4:3, start:end].tolist()
        for matcher, token_list, offset, state, count in zip(
            matchers[start:end],
            token_lists[start:end],
            offsets[start:end],
            states,
            accepted_counts,
            strict=True,
        ):
            if count == 1:
                matcher._history = (token_list[0], matcher._state, collection_count, matcher._history)
            else:
                for token, earlier_state in zip(
                    token_list, earlier_states[offset : offset + count], strict=False
                ):
                    matcher._history = (token, earlier_state, collection_count, matcher._history)
            matcher._state = state

    def advance_column(address: int, state: int, column: int) -> None:
        table[0, column] = state
        entry_points.advance_batch(address, table, tokens, column, column + 1)

    with manager.lock:
        states = [matcher._state for matcher in matchers if matcher._manager is manager]
        if len(states) < len(matchers):
            raise ValueError("the matchers must share one vocabulary")
        table[0] = states
        start = 0
        while start < len(matchers):
            try:
                entry_points.advance_batch(manager.address, table, tokens, start, len(matchers))
            except (ArenaFullError, WorkLimitError) as error:
                failed_index = int(manager.arena["batch_index"])
                commit_results(start, failed_index)  # before a collection frees their new states
                start = failed_index + 1
                try:
                    matchers[failed_index]._retry_call(error, advance_column, failed_index)
                    commit_results(failed_index, start)
                except WorkLimitError as final_error:
                    errors[failed_index] = final_error
                table[0, start:] = [matcher._state for matcher in matchers[start:]]  # may have been evicted
            else:
                commit_results(start, len(matchers))
                break
