"""The one owner of grammar execution: it loads grammars, fills masks and advances matchers.

The engine's thread does little work for each token. A sequence that needs more moves permanently to the
background matcher, and is not scheduled while it waits for a mask.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grammar_engine import Matcher, Vocabulary, WorkLimitError, advance_matchers, fill_bitmasks
from server.engine.ragged import get_starts
from server.engine.sampling.sampler import SampledTokens
from server.engine.sampling.token_masks import MaskBuilder, TokenMasks
from server.engine.scheduler.output import SamplingRows
from server.engine.scheduler.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.engine.structured_output.background_matcher import BackgroundMatcher
from server.engine.structured_output.grammar_state import GrammarState, GrammarUpdate

# The arena's memory is then flat after 2,000 schemas and not 10,000, for a seventh more time in masks.
_INITIAL_ARENA_NODE_COUNT = 1 << 17


@dataclass(frozen=True, slots=True)
class ForegroundLimits:
    """What a sequence may cost in the engine's thread. A unit of work takes about 2 ns."""

    step_work: int = 5_000_000  # of one mask or one advance
    work_per_token: int = 100_000  # the allowance; more adds up as excess work
    excess_work: int = 15_000_000
    loading_cost: int = 200_000  # as `Grammar.loading_cost`


class AdvanceResult(NamedTuple):
    """How the grammars changed the sampled tokens, by index of the sequence."""

    finished_counts: dict[int, int]  # the grammar is finished after this many tokens
    updates: dict[int, GrammarUpdate]  # these replace the sequence's sampled tokens


class StructuredOutputManager:
    def __init__(
        self,
        vocabulary: Vocabulary,
        mask_builder: MaskBuilder,
        scheduler: Scheduler,
        limits: ForegroundLimits,
    ) -> None:
        self._background = BackgroundMatcher(vocabulary)
        self.mask_count, self.mask_seconds = 0, 0.0
        self._vocabulary = vocabulary
        self._mask_builder = mask_builder
        self._scheduler = scheduler
        self._batch = scheduler.batch
        self._limits = limits
        self._states: dict[int, GrammarState] = {}  # by request id
        # These are not given to the scheduler until the background matcher has loaded them.
        self._loading_ids: set[int] = set()
        self._recorded_work = 0
        vocabulary.configure_arena(
            max_step_work=limits.step_work, initial_node_count=_INITIAL_ARENA_NODE_COUNT, fail_fast=True
        )

    @property
    def loading_count(self) -> int:
        return len(self._loading_ids)

    @property
    def total_work(self) -> int:
        return self._vocabulary.work_done

    def add_sequence(self, sequence: Sequence) -> GrammarUpdate | None:
        """Loads its grammar. Returns None if the result will come from the background matcher."""
        assert sequence.request.grammar
        state = self._states[sequence.id] = GrammarState(sequence)
        if sequence.request.grammar.loading_cost <= self._limits.loading_cost:
            update = state.load(self._vocabulary, [])
            self.record_work(sequence.id)
            if not isinstance(update.error, WorkLimitError):
                return update
        self._background.submit_load(state, [])
        self._loading_ids.add(sequence.id)
        return None

    def remove_sequence(self, request_id: int) -> None:
        if state := self._states.pop(request_id, None):
            state.is_removed = True
            self._loading_ids.discard(request_id)

    def take_background_updates(self, may_wait: bool) -> list[tuple[Sequence, GrammarUpdate]]:
        updates = [(state.sequence, update) for state, update in self._background.take_results(may_wait)]
        self._loading_ids.difference_update(sequence.id for sequence, _ in updates)
        return updates

    def can_draft(self, request_id: int) -> bool:
        state = self._states.get(request_id)
        return not (state and (state.must_move or state.is_in_background))

    def fork_matcher(self, request_id: int) -> Matcher | None:
        """A copy for trying draft tokens, if the sequence has a grammar. Call `record_work` afterwards."""
        state = self._states.get(request_id)
        return state.matcher.fork(history=False) if state else None

    def record_work(self, request_id: int) -> None:
        """Attributes all work in the engine's thread since the last record to this sequence."""
        work, self._recorded_work = self.total_work - self._recorded_work, self.total_work
        if work > self._limits.work_per_token and (state := self._states.get(request_id)):
            self._add_excess_work(state, work)

    def fill_masks(self, rows: SamplingRows) -> TokenMasks:
        """Pauses each sequence that moves to the background matcher, which discards its rows."""
        foreground, background = self._partition_states(rows.slots)
        grammar_rows = rows.get_rows(np.array([*foreground, *background], np.int64))
        masks = self._mask_builder.allocate(len(rows.positions), grammar_rows)
        if foreground:
            self._fill_foreground_masks(foreground, rows, masks.grammar_masks)
        for index, state in enumerate(background.values(), len(grammar_rows) - len(background)):
            masks.grammar_masks[index] = state.background_mask
        self._mask_builder.restrict(
            masks, np.flatnonzero(rows.positions < self._batch.min_lengths[rows.row_slots])
        )
        return masks

    def advance(self, sampled: SampledTokens, text_counts: np.ndarray) -> AdvanceResult:
        """Advances each grammar over the first `text_counts` of its sequence's sampled tokens."""
        result = AdvanceResult({}, {})
        if not self._states:
            return result
        tokens, starts = sampled.tokens.tolist(), get_starts(sampled.counts)
        columns = self._batch.request_ids[sampled.slots], sampled.slots, starts, starts + text_counts
        plain_indices, plain_states, token_lists = [], [], []
        for index, (request_id, slot, start, end) in enumerate(
            zip(*map(np.ndarray.tolist, columns), strict=True)
        ):
            state = self._states.get(request_id)
            if state is None or start == end:
                continue
            if state.is_in_background:
                self._scheduler.pause(slot)
                self._background.submit_advance(state, tokens[start], sampled.logprobs.get(slot))
                result.updates[index] = GrammarUpdate()
            elif state.is_plain:
                plain_indices.append(index)
                plain_states.append(state)
                token_lists.append(tokens[start:end])
            else:
                update = state.advance(tokens[start:end], sampled.logprobs.get(slot))
                self.record_work(request_id)
                result.updates[index] = self._defer_work_limit(state, update)
        if plain_states:
            self._advance_plain_states(plain_indices, plain_states, token_lists, result)
        return result

    def _partition_states(self, slots: np.ndarray) -> tuple[dict[int, GrammarState], dict[int, GrammarState]]:
        """The states in the foreground and those in the background, by index into `slots`."""
        foreground, background = {}, {}
        for index, request_id in enumerate(self._batch.request_ids[slots].tolist() if self._states else ()):
            if (state := self._states.get(request_id)) is None:
                continue
            if state.is_in_background:
                background[index] = state
            elif state.must_move:
                self._move_to_background(state)
            else:
                foreground[index] = state
        return foreground, background

    def _fill_foreground_masks(
        self, states_by_index: dict[int, GrammarState], rows: SamplingRows, masks: np.ndarray
    ) -> None:
        started, states, drafts = time.perf_counter(), list(states_by_index.values()), None
        row_counts = rows.row_counts[list(states_by_index)]
        if rows.has_drafts:
            tokens, first_rows = rows.draft_tokens.tolist(), rows.first_rows[list(states_by_index)]
            ranges = zip(first_rows.tolist(), (first_rows + row_counts - 1).tolist(), strict=True)
            drafts = [tokens[start:end] for start, end in ranges]
        work, errors = fill_bitmasks([state.matcher for state in states], masks, drafts)
        self.mask_count += len(work)
        self.mask_seconds += time.perf_counter() - started
        owners = np.arange(len(states)).repeat(row_counts)
        self._record_batch_work(states, owners, work)
        for index in sorted(set(owners[list(errors)].tolist())):
            self._flag_for_move(states[index])
            self._move_to_background(states[index])

    def _advance_plain_states(
        self,
        indices: list[int],
        states: list[GrammarState],
        token_lists: list[list[int]],
        result: AdvanceResult,
    ) -> None:
        counts, is_finished, work, errors = advance_matchers([state.matcher for state in states], token_lists)
        self._record_batch_work(states, np.arange(len(states)), work)
        for position in np.flatnonzero(is_finished | (counts < list(map(len, token_lists)))).tolist():
            if is_finished[position]:
                result.finished_counts[indices[position]] = int(counts[position])
            else:
                error = errors.get(position) or RuntimeError(
                    "The grammar rejected a token that its mask allowed."
                )
                update = GrammarUpdate(error=error)
                result.updates[indices[position]] = self._defer_work_limit(states[position], update)

    def _defer_work_limit(self, state: GrammarState, update: GrammarUpdate) -> GrammarUpdate:
        """The discarded tokens are sampled again in the background, and come out the same."""
        if isinstance(update.error, WorkLimitError):
            update.error = None
            self._flag_for_move(state)
        return update

    def _record_batch_work(self, states: list[GrammarState], owners: np.ndarray, work: np.ndarray) -> None:
        self._recorded_work = self.total_work
        for index in np.flatnonzero(work > self._limits.work_per_token).tolist():
            self._add_excess_work(states[owners[index]], int(work[index]))

    def _add_excess_work(self, state: GrammarState, work: int) -> None:
        slot = self._batch.slots_by_id.get(state.sequence.id)
        output_count = 0 if slot is None else len(self._batch.get_output_tokens(slot))
        allowance = self._limits.work_per_token * (output_count - state.recorded_output_count)
        state.excess_work, state.recorded_output_count = (
            max(state.excess_work - allowance, 0) + work,
            output_count,
        )
        if state.excess_work > self._limits.excess_work:
            self._flag_for_move(state)

    def _flag_for_move(self, state: GrammarState) -> None:
        """Also flags the other users of the grammar, or each would stall the engine before it moved too."""
        if not state.must_move:
            for other in self._states.values():
                other.must_move |= other.sequence.request.grammar == state.sequence.request.grammar

    def _move_to_background(self, state: GrammarState) -> None:
        slot = self._batch.slots_by_id[state.sequence.id]
        self._scheduler.pause(slot)
        self._background.submit_load(state, self._batch.get_output_tokens(slot).tolist())
