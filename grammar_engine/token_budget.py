"""Completes a matcher's text within a token count, and shortens free text before any value."""

from typing import NamedTuple

import numpy as np

from grammar_engine import limits
from grammar_engine.arena_manager import ArenaManager, TokenList
from grammar_engine.core import entry_points
from grammar_engine.core.arena.layout import EMPTY, FAIL
from grammar_engine.core.endings.shortest import NO_ENDING
from grammar_engine.errors import TokenBudgetError
from grammar_engine.matcher import Matcher

_MAX_REPORTED_COUNT = 4096
# Few texts need the maximum for every value, so allowance beyond this many tokens counts half.
_FULL_ALLOWANCE = 32
_TOKENIZATION_MARGIN = 0.25  # a model's tokenization is longer than the minimal one


class _Measurement(NamedTuple):
    """Describes a state. It is valid in any arena."""

    min_length: int  # in bytes
    reserved_length: int  # see `core.endings.reserved_lengths`
    is_wide: bool
    ending_count: int | None  # tokens of the shortest ending; None if they exceed the requested limit
    ending: TokenList

    def compute_reserve(self) -> int:
        """Estimates the tokens that the model needs to write all required values as it chooses."""
        allowance = max(self.reserved_length - self.min_length, 0)
        allowance -= max(allowance - _FULL_ALLOWANCE, 0) // 2
        return int((self.ending_count or 0) * (1 + _TOKENIZATION_MARGIN)) + allowance


class TokenBudget:
    """Advances `matcher` so that its text is complete after at most `token_count` more tokens."""

    def __init__(self, matcher: Matcher, token_count: int) -> None:
        if not matcher._vocabulary.end_tokens:
            raise ValueError("a TokenBudget needs a vocabulary with at least one end token")
        self._matcher = matcher
        self.remaining_count = token_count
        with matcher._manager.lock:
            _, current = self._measure_state(None, max(token_count, _MAX_REPORTED_COUNT))
        if current.ending_count is None or current.ending_count > token_count:
            raise TokenBudgetError(token_count, current.ending_count)
        self._current = current
        self._ending = current.ending  # always completes the text within `remaining_count`
        self._planned_length = current.reserved_length  # the reserved length that the budget has granted

    def rebind(self, matcher: Matcher) -> None:
        """Continues with `matcher`, which has the same grammar, tokens and text as the current one."""
        self._matcher = matcher

    def advance(self, token: int) -> int:
        """Advances the matcher over the allowed `token` or over a substitute, and returns which.

        The substitute is an end token if the text must end here. An error changes nothing.
        """
        matcher, remaining_count = self._matcher, max(self.remaining_count - 1, 0)
        with matcher._manager.lock:
            state, next_measurement = self._measure_state(token, remaining_count)
            has_ending = next_measurement.ending_count is not None and self.remaining_count > 0
            has_reserve = has_ending and next_measurement.compute_reserve() <= remaining_count
            if has_reserve or (has_ending and self._is_required(token, next_measurement)):
                ending = next_measurement.ending
            else:
                substitute, ending = self._ending or (matcher._vocabulary.end_tokens[0], None)
                if substitute != token:
                    token = substitute
                    state, next_measurement = self._measure_state(token, remaining_count)
            matcher._append_input(token, state)
        if has_reserve or next_measurement.reserved_length < self._planned_length:
            self._planned_length = next_measurement.reserved_length
        self._current, self._ending, self.remaining_count = next_measurement, ending, remaining_count
        return token

    def _is_required(self, token: int, next_measurement: _Measurement) -> bool:
        """Whether `token` belongs to required syntax or a value, not to free text or an optional part."""
        current = self._current
        if (
            next_measurement.min_length < current.min_length
            or next_measurement.reserved_length < self._planned_length
        ):
            return True
        # A further digit, or a decimal point, which requires one more byte.
        return (
            next_measurement.reserved_length <= current.reserved_length
            and next_measurement.min_length <= current.min_length + 1
            and not current.is_wide
            and self._matcher._vocabulary.token_bytes[token].isascii()
        )

    def _measure_state(self, token: int | None, max_count: int) -> tuple[int, _Measurement]:
        """Returns the state after `token`, or the current one for None. Requires the arena's lock."""
        state, measurement = self._matcher._run_call(self._measure_in_arena, token, max_count)
        if state == FAIL:
            raise ValueError(f"the grammar does not allow token {token} here")
        return state, measurement

    def _measure_in_arena(
        self, address: int, state: int, token: int | None, max_count: int
    ) -> tuple[int, _Measurement]:
        if token is not None:
            state = entry_points.advance_token(address, state, token)
        max_count = min(max_count, limits.MAX_ENDING_BYTES)
        min_length, reserved_length, is_wide, count, cell = entry_points.measure_ending(
            address, state, max_count
        )
        ending: TokenList = None
        if cell == entry_points.UNCACHED_ENDING:
            tokens = np.empty(max_count, np.int32)
            count = entry_points.find_shortest_ending(address, state, tokens)
            for ending_token in reversed(tokens[: max(count, 0)].tolist()):
                ending = (ending_token, ending)
        elif count != NO_ENDING:
            ending = _export_ending(self._matcher._manager, cell)
        ending_count = None if count == NO_ENDING else count
        return state, _Measurement(min_length, reserved_length, is_wide, ending_count, ending)


def _export_ending(manager: ArenaManager, cell: int) -> TokenList:
    """Copies an ending out of the arena, where a collection would free it. Copies each cell once."""
    exported, new_cells = manager.exported_endings, []
    while cell != EMPTY and cell not in exported:
        token, next_cell = entry_points.read_ending_cell(manager.address, cell)
        new_cells.append((cell, token))
        cell = next_cell
    ending = exported.get(cell)
    for cell, token in reversed(new_cells):
        ending = exported[cell] = (token, ending)
    return ending
