"""Chooses the tokens of each forward pass: admission, chunked prefill, prefix reuse and preemption."""

from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import chain

import numpy as np

from server.engine.kv_cache.manager import KVCacheManager
from server.engine.ragged import expand_ranges, get_starts
from server.engine.scheduler.input_batch import InputBatch
from server.engine.scheduler.output import NO_DRAFT, PromptRange, SamplingRows, SchedulerOutput
from server.engine.sequence import Sequence, SequenceStatus
from server.kernels.interface import PAGE_TOKENS

# From a slot, the max length of its draft and the number of sequences that sample, to the draft.
ProposeDraft = Callable[[int, int, int], list[int]]

# Admission hashes and retains a prompt's pages even if all are cached, so it has a budget of its own.
_MAX_ADMITTED_TOKENS_PER_STEP = 65_536


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is preempted and later recomputed."""

    def __init__(
        self, batch: InputBatch, cache: KVCacheManager, max_step_tokens: int, max_logit_rows: int
    ) -> None:
        self.batch = batch
        self.cache = cache
        self.preemption_count = self.prompt_token_count = self.cached_token_count = 0
        self._max_step_tokens = max_step_tokens
        self.max_logit_rows = max_logit_rows
        self._running: dict[
            int, None
        ] = {}  # slots that hold pages; oldest first, so decodes precede prefills
        self._waiting_slots: deque[int] = deque()  # the head of the queue: preempted, or next to be admitted
        self._queue: OrderedDict[int, Sequence] = OrderedDict()
        self._new_slots: list[int] = []
        self._released_slots: set[int] = set()

    @property
    def running_slots(self) -> np.ndarray:
        return np.fromiter(self._running, np.int64, len(self._running))

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def waiting_count(self) -> int:
        return len(self._waiting_slots) + len(self._queue)

    def add_sequence(self, sequence: Sequence) -> None:
        self._queue[sequence.id] = sequence

    def remove_sequence(self, request_id: int, keep_prefix: bool = True) -> None:
        """An unknown id is ignored."""
        self._queue.pop(request_id, None)
        if (slot := self.batch.slots_by_id.get(request_id)) is None:
            return
        if slot in self._running:
            self._release_pages(slot)
        else:
            self._waiting_slots.remove(slot)
        if not keep_prefix:
            self.cache.evict_pages(slot)
        self.batch.remove_sequence(slot)

    def schedule(self, propose_draft: ProposeDraft | None = None) -> SchedulerOutput:
        """The result must be executed, since its tokens now count as computed.

        With `propose_draft`, no sequence may have a pending token.
        """
        preemption_count = self.preemption_count
        slots, starts = self._schedule_running()
        if self.waiting_count and self.preemption_count == preemption_count:
            budget = self._max_step_tokens - int((self.batch.computed_counts[slots] - starts).sum())
            if admitted := self._admit_waiting(budget):
                slots, starts = np.concatenate([[slots, starts], np.transpose(admitted)], axis=1)
        return self._build_output(slots, starts, propose_draft)

    def begin_sampling(self, output: SchedulerOutput) -> SamplingRows:
        """Marks the sampled tokens as pending. Skips the chunks that became stale since `schedule`."""
        batch, slots, sample_counts = self.batch, output.slots, output.sample_counts
        is_current = batch.computed_counts[slots] == batch.token_counts[slots]
        is_sampled = (sample_counts > 0) & is_current & (batch.statuses[slots] == SequenceStatus.RUNNING)
        slots, row_counts = slots[is_sampled], sample_counts[is_sampled]
        batch.has_pending_token[slots] = True
        hidden_rows = expand_ranges(get_starts(sample_counts)[is_sampled], row_counts)
        token_indices = output.output_indices[hidden_rows]
        draft_tokens = output.token_ids.take(token_indices + 1, mode="clip")
        draft_tokens[row_counts.cumsum() - 1] = NO_DRAFT
        return SamplingRows(slots, row_counts, hidden_rows, output.positions[token_indices] + 1, draft_tokens)

    def append_tokens(self, slots: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> None:
        """Replaces each sequence's pending token with its accepted tokens, of which there may be none."""
        batch = self.batch
        batch.token_ids[slots.repeat(counts), expand_ranges(batch.token_counts[slots], counts)] = tokens
        batch.token_counts[slots] += counts
        # Verifying a draft stored all accepted tokens but the last.
        batch.computed_counts[slots] += np.maximum(counts - 1, 0)
        batch.has_pending_token[slots] = False

    def recompute_last_token(self, slot: int) -> None:
        """For a sequence whose logits were discarded, or came from a token that was then replaced."""
        batch = self.batch
        batch.computed_counts[slot] = min(batch.computed_counts[slot], batch.token_counts[slot] - 1)

    def pause(self, slot: int) -> None:
        """Discards the sequence's pending token, and leaves it unscheduled until `resume`."""
        self.batch.statuses[slot], self.batch.has_pending_token[slot] = SequenceStatus.WAITING_FOR_MASK, False

    def resume(self, slot: int) -> None:
        self.batch.statuses[slot] = (
            SequenceStatus.RUNNING if slot in self._running else SequenceStatus.WAITING
        )
        self.recompute_last_token(slot)

    def _schedule_running(self) -> tuple[np.ndarray, np.ndarray]:
        """Advances `computed_counts` to the end of each chunk. Returns the chunks' slots and starts."""
        batch, slots = self.batch, self.running_slots
        is_pending, starts = batch.has_pending_token[slots], batch.computed_counts[slots]
        lengths = batch.token_counts[slots] + is_pending
        is_last_token_pending = is_pending & (lengths == batch.max_lengths[slots])
        is_ready = (batch.statuses[slots] == SequenceStatus.RUNNING) & ~is_last_token_pending
        counts = (self.cache.limit_chunk_ends(slots, lengths) - starts) * is_ready
        ends = starts + np.minimum(counts, self._max_step_tokens - get_starts(counts))
        for index in np.flatnonzero(ends > self.cache.capacities[slots]).tolist():
            slot = int(slots[index])
            while slot in self._running and not self.cache.allocate(
                slot, int(starts[index]), int(ends[index])
            ):
                self._preempt_newest()
        is_scheduled = ends > starts
        is_scheduled[len(self._running) :] = False
        slots, starts, ends = slots[is_scheduled], starts[is_scheduled], ends[is_scheduled]
        batch.computed_counts[slots] = ends
        # Before the forward pass, so that an equal prompt later in this step shares the pages.
        for slot in slots[ends // PAGE_TOKENS > self.cache.cached_page_counts[slots]].tolist():
            self.cache.cache_pages(slot, batch.get_computed_tokens(slot))
        return slots, starts

    def _admit_waiting(self, token_budget: int) -> list[tuple[int, int]]:
        """As `_schedule_running`, but returns a slot and a start for each chunk."""
        batch, chunks, admitted_token_count = self.batch, [], 0
        while (
            token_budget > 0
            and admitted_token_count < _MAX_ADMITTED_TOKENS_PER_STEP
            and self._fill_queue_head()
        ):
            slot = self._waiting_slots[0]
            tokens = batch.get_tokens(slot)
            # The last token is always computed, for its logits, as is each that a prompt logprob needs.
            reusable_tokens = tokens[: -1 - batch.unscored_counts[slot]]
            # A free page for each running sequence keeps the new one from being preempted at once.
            start = self.cache.admit(slot, reusable_tokens, len(tokens), len(self._running))
            if start is None:
                break
            self._running[self._waiting_slots.popleft()] = None
            admitted_token_count += len(tokens)
            batch.computed_counts[slot] = start
            if batch.cached_counts[slot] < 0:
                batch.cached_counts[slot] = start
                self.prompt_token_count += len(tokens)
                self.cached_token_count += start
            if batch.statuses[slot] == SequenceStatus.WAITING:
                batch.statuses[slot] = SequenceStatus.RUNNING
                end = int(self.cache.limit_chunk_ends(slot, min(len(tokens), start + token_budget)))
                batch.computed_counts[slot] = end
                self.cache.allocate(slot, start, end)
                self.cache.cache_pages(slot, tokens[:end])
                chunks.append((slot, start))
                token_budget -= end - start
        return chunks

    def _fill_queue_head(self) -> bool:
        """Gives the next sequence a slot, unless one already waits in a slot. Returns whether one does."""
        if not self._waiting_slots and self._queue and self.batch.has_free_slot:
            _, sequence = self._queue.popitem(last=False)
            slot = self.batch.add_sequence(sequence)
            self.cache.add_sequence(slot, sequence.request.cache_namespace)
            self._waiting_slots.append(slot)
            self._new_slots.append(slot)
        return bool(self._waiting_slots)

    def _preempt_newest(self) -> None:
        slot = next(reversed(self._running))
        self._release_pages(slot)
        self._waiting_slots.appendleft(slot)
        if self.batch.statuses[slot] == SequenceStatus.RUNNING:
            self.batch.statuses[slot] = SequenceStatus.WAITING
        self.preemption_count += 1

    def _release_pages(self, slot: int) -> None:
        self.cache.cache_pages(slot, self.batch.get_computed_tokens(slot))
        self.cache.release(slot)
        self._released_slots.add(slot)
        self.batch.computed_counts[slot] = 0
        del self._running[slot]

    def _build_output(
        self, slots: np.ndarray, starts: np.ndarray, propose_draft: ProposeDraft | None
    ) -> SchedulerOutput:
        batch = self.batch
        ends, is_pending = batch.computed_counts[slots], batch.has_pending_token[slots]
        is_sampled = (ends == batch.token_counts[slots] + is_pending) & (ends < batch.max_lengths[slots])
        chunk_lengths, sample_counts = ends - starts, is_sampled.astype(np.int64)
        drafts = []
        if propose_draft:
            token_budget = self._max_step_tokens - int(chunk_lengths.sum())
            drafts = self._add_drafts(slots[is_sampled], starts[is_sampled], token_budget, propose_draft)
        if any(drafts):
            sample_counts[is_sampled] += list(map(len, drafts))
            chunk_lengths += sample_counts - is_sampled

        token_slots, positions = slots.repeat(chunk_lengths), expand_ranges(starts, chunk_lengths)
        token_ids, chunk_ends = batch.token_ids[token_slots, positions], chunk_lengths.cumsum()
        token_ids[chunk_ends[is_pending] - 1] = -1 - slots[is_pending]
        if any(drafts):
            token_ids[positions >= ends.repeat(chunk_lengths)] = list(chain.from_iterable(drafts))
        output_indices, prompt_ranges = expand_ranges(chunk_ends - sample_counts, sample_counts), []
        for index in batch.unscored_counts[slots].nonzero()[0].tolist():
            slot, chunk_start = int(slots[index]), chunk_ends[index] - chunk_lengths[index]
            if scored := self._take_unscored_positions(slot):
                tokens = batch.token_ids[slot, scored.start + 1 : scored.stop + 1].astype(np.int64)
                prompt_ranges.append(PromptRange(slot, len(output_indices), tokens))
                output_indices = np.append(output_indices, np.array(scored) - starts[index] + chunk_start)

        # `recompute_last_token` may return to the last accepted token, but no further.
        state_transitions = self.cache.advance_states(slots, np.minimum(ends, batch.token_counts[slots] - 1))
        new_slots, self._new_slots = self._new_slots, []
        released_slots = [
            self._released_slots.pop() for _ in range(len(self._released_slots) if len(slots) else 0)
        ]
        return SchedulerOutput(
            new_slots=new_slots,
            released_slots=released_slots,
            page_table_updates=[group.take_table_updates() for group in self.cache.groups],
            slots=slots,
            chunk_lengths=chunk_lengths,
            sample_counts=sample_counts,
            state_transitions=state_transitions,
            token_ids=token_ids,
            positions=positions,
            cache_indices=self.cache.get_cache_indices(token_slots, positions),
            output_indices=output_indices,
            prompt_ranges=prompt_ranges,
        )

    def _add_drafts(
        self, slots: np.ndarray, starts: np.ndarray, token_budget: int, propose_draft: ProposeDraft
    ) -> list[list[int]]:
        """Divides the remaining token and logit-row budgets among the drafts of `slots`.

        Allocates only free pages, so it never preempts. A draft does not count as computed, so only its
        accepted tokens reach the prefix cache.
        """
        batch, drafts = self.batch, []
        budget = min(token_budget, self.max_logit_rows - len(slots))
        columns = slots, starts, batch.token_counts[slots], batch.max_lengths[slots]
        for index, (slot, start, end, max_length) in enumerate(
            zip(*map(np.ndarray.tolist, columns), strict=True)
        ):
            max_end = min(self.cache.get_max_draft_end(slot, end, len(self._running)), max_length - 1)
            draft = propose_draft(slot, min(-(-budget // (len(slots) - index)), max_end - end), len(slots))
            if end + len(draft) > self.cache.capacities[slot]:
                self.cache.allocate(slot, start, end + len(draft))
            drafts.append(draft)
            budget -= len(draft)
        return drafts

    def _take_unscored_positions(self, slot: int) -> range:
        """The computed prompt positions whose hidden states have not been used for logprobs yet."""
        batch = self.batch
        last = int(batch.prompt_lengths[slot]) - 1
        positions = range(last - batch.unscored_counts[slot], min(batch.computed_counts[slot], last))
        batch.unscored_counts[slot] -= len(positions)
        return positions
