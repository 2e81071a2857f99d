"""Accepts sampled tokens, decides when each sequence ends, and collects a step's events."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grammar_engine import GrammarError, Vocabulary
from server.engine.protocol import Failure, FinishReason, StepOutput, TokenLogprobs
from server.engine.ragged import expand_ranges, get_starts
from server.engine.sampling.logprobs import LogprobTable
from server.engine.sampling.sampler import SampledTokens, Sampler, SamplerOutput
from server.engine.sampling.token_masks import TokenMasks
from server.engine.scheduler.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.engine.speculative.proposer import DraftProposer
from server.engine.structured_output.grammar_state import GrammarUpdate
from server.engine.structured_output.manager import AdvanceResult, StructuredOutputManager
from server.errors import RequestError
from server.kernels.interface import NO_TOKEN

logger = logging.getLogger(__name__)


class PendingLogprobs(NamedTuple):
    sequence: Sequence
    wait_for_table: Callable[[], LogprobTable]
    is_last: bool


@dataclass(frozen=True, slots=True)
class PendingStep:
    """A step's results, which the device may still be computing."""

    prompt_logprobs: list[PendingLogprobs]
    sampler_output: SamplerOutput | None = None
    masks: TokenMasks | None = None

    @property
    def has_drafts(self) -> bool:
        return self.sampler_output is not None and self.sampler_output.rows.has_drafts


class OutputProcessor:
    def __init__(
        self,
        vocabulary: Vocabulary,
        scheduler: Scheduler,
        sampler: Sampler,
        structured_output: StructuredOutputManager,
        proposer: DraftProposer | None,
    ) -> None:
        self.accepted_draft_count = 0
        self._scheduler = scheduler
        self._batch = scheduler.batch
        self._penalties = sampler.penalties
        self._structured_output = structured_output
        self._proposer = proposer
        self._is_eos = np.zeros(vocabulary.size + 1, bool)  # the last entry is NO_TOKEN's
        self._is_eos[list(vocabulary.end_tokens)] = True
        self._output = StepOutput()
        self._steered_ids: set[int] = set()

    @property
    def has_events(self) -> bool:
        return bool(self._output)

    def take_output(self) -> StepOutput:
        output, self._output = self._output, StepOutput()
        return output

    def process_step(self, step: PendingStep) -> None:
        """Waits for the device."""
        for sequence, wait_for_table, is_last in step.prompt_logprobs:
            slot = self._batch.slots_by_id.get(sequence.id)
            if slot is not None and self._batch.sequences[slot] is sequence:  # not aborted since
                self.emit_prompt_logprobs(sequence, wait_for_table())
                if is_last and sequence.deferred_finish_reason:
                    self.finish_without_tokens(sequence, sequence.deferred_finish_reason)
        if step.sampler_output and step.masks:
            rows = step.sampler_output.rows
            # Sequences that were aborted or paused since sampling have no pending token.
            is_pending = self._batch.has_pending_token[rows.slots]
            sampled = step.sampler_output.verify_drafts(is_pending)
            last_tokens = sampled.tokens[sampled.counts.cumsum() - 1]
            errors = {}
            for index in np.flatnonzero(last_tokens == NO_TOKEN).tolist():
                row = rows.first_rows[is_pending][index] + sampled.counts[index] - 1
                errors[index] = _explain_missing_token(step.masks, row)
            text_counts = sampled.counts - (self._is_eos[last_tokens] | (last_tokens == NO_TOKEN))
            self._accept_tokens(sampled, self._structured_output.advance(sampled, text_counts), errors)

    def process_background_update(self, slot: int, update: GrammarUpdate) -> None:
        tokens = np.array(update.tokens, np.int32)
        sampled = SampledTokens(np.array([slot]), np.array([len(tokens)]), tokens, {})
        self._accept_tokens(sampled, AdvanceResult({}, {0: update}), {})
        if slot in self._batch.sequences:
            self._scheduler.resume(slot)

    def emit_prompt_logprobs(self, sequence: Sequence, logprobs: LogprobTable | tuple[()]) -> None:
        self._output.prompt_logprobs[self._emit_empty_output(sequence)] = logprobs

    def finish_without_tokens(self, sequence: Sequence, reason: FinishReason) -> None:
        self._finish(self._emit_empty_output(sequence), reason)

    def fail(self, request_id: int, error: Exception) -> None:
        is_request_error = isinstance(error, RequestError | GrammarError)
        if not is_request_error:
            logger.error("Request %d failed", request_id, exc_info=error)
        details = (error.param, error.code) if isinstance(error, RequestError) else ()
        self._output.failures.append(Failure(request_id, str(error), is_request_error, *details))
        # NaN in its pages would reach every later request with the same prefix.
        self.remove_sequence(request_id, keep_prefix=not isinstance(error, ArithmeticError))

    def remove_sequence(self, request_id: int, keep_prefix: bool = True) -> None:
        self._scheduler.remove_sequence(request_id, keep_prefix)
        self._structured_output.remove_sequence(request_id)
        if self._proposer:
            self._proposer.remove_sequence(request_id)
        self._steered_ids.discard(request_id)

    def _accept_tokens(
        self, sampled: SampledTokens, result: AdvanceResult, errors: dict[int, Exception]
    ) -> None:
        """`errors` are those of sequences whose last sampled token is NO_TOKEN."""
        slots, (counts, tokens, stopped) = sampled.slots, self._apply_grammar_result(sampled, result, errors)
        self._scheduler.append_tokens(slots, counts, tokens)
        self._penalties.count_tokens(slots, counts, tokens)
        self.accepted_draft_count += len(tokens) - int(np.count_nonzero(counts))
        if self._proposer:
            self._proposer.record_outcomes(slots, counts, tokens)
        for index, update in result.updates.items():
            if update.is_replaced or not update.tokens:
                self._scheduler.recompute_last_token(slots[index])
        failed_ids = {int(self._batch.request_ids[slots[index]]): error for index, error in errors.items()}
        finished_ids = self._emit_outputs(slots, counts, tokens, stopped, sampled.logprobs)
        for request_id, error in failed_ids.items():
            if request_id not in finished_ids:
                self.fail(request_id, error)

    def _apply_grammar_result(
        self, sampled: SampledTokens, result: AdvanceResult, errors: dict[int, Exception]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the accepted counts, their tokens and who stops. Updates `errors` and the logprobs."""
        slots, sampled_counts, tokens, logprobs = sampled
        counts, starts = sampled_counts.copy(), get_starts(sampled_counts)
        is_stopped = np.zeros(len(slots), bool)
        counts[list(errors)] -= 1
        for index, count in result.finished_counts.items():
            counts[index], is_stopped[index] = count, True
        for index, update in result.updates.items():
            slot, count = int(slots[index]), len(update.tokens)
            tokens[starts[index] : starts[index] + count] = update.tokens
            if update.logprobs is not None:
                logprobs[slot] = update.logprobs + logprobs.get(slot, [])[count:]
            is_stopped[index] = update.is_finished
            keeps_final_eos = count == counts[index] - 1 and self._is_eos[tokens[starts[index] + count]]
            if update.is_finished or update.is_replaced or update.error or not keeps_final_eos:
                if update.is_replaced or count < counts[index]:
                    errors.pop(index, None)
                counts[index] = count
            if update.error:
                errors[index] = update.error
            if update.is_replaced:
                self._steered_ids.add(int(self._batch.request_ids[slot]))
        tokens = tokens[expand_ranges(starts, counts)]
        is_stopped[np.arange(len(slots)).repeat(counts)[self._is_eos[tokens]]] = True
        return counts, tokens, is_stopped

    def _emit_outputs(
        self,
        slots: np.ndarray,
        counts: np.ndarray,
        tokens: np.ndarray,
        is_stopped: np.ndarray,
        logprobs: dict[int, list[TokenLogprobs]],
    ) -> set[int]:
        """Finishes the sequences that end here, and returns their ids."""
        batch, output, first_index = self._batch, self._output, len(self._output.request_ids)
        has_output = counts > 0
        slots, counts, is_stopped = slots[has_output], counts[has_output], is_stopped[has_output]
        output.request_ids += batch.request_ids[slots].tolist()
        output.token_counts += counts.tolist()
        output.cached_token_counts += batch.cached_counts[slots].tolist()
        output.tokens += tokens.tolist()
        for index, slot in enumerate(slots.tolist() if logprobs or self._steered_ids else (), first_index):
            if slot in logprobs:
                output.logprobs[index] = logprobs[slot][: output.token_counts[index]]
            if output.request_ids[index] in self._steered_ids:
                output.steered_indices.add(index)

        finished = np.flatnonzero(
            is_stopped | (batch.token_counts[slots] == batch.max_lengths[slots])
        ).tolist()
        for index in finished:
            is_closed = not is_stopped[index] and batch.sequences[slots[index]].finishes_in_time
            if is_closed:  # the text is a sentence, although it could have continued
                output.steered_indices.add(first_index + index)
            self._finish(first_index + index, "stop" if is_stopped[index] or is_closed else "length")
        return {output.request_ids[first_index + index] for index in finished}

    def _finish(self, output_index: int, reason: FinishReason) -> None:
        self._output.finish_reasons[output_index] = reason
        self.remove_sequence(self._output.request_ids[output_index])

    def _emit_empty_output(self, sequence: Sequence) -> int:
        output, index = self._output, len(self._output.request_ids)
        output.request_ids.append(sequence.id)
        output.token_counts.append(0)
        output.cached_token_counts.append(0)
        if sequence.request.sampling.top_logprobs is not None:
            output.logprobs[index] = []
        return index


def _explain_missing_token(masks: TokenMasks, row: int) -> Exception:
    if not masks.bitmasks[masks.mask_rows[row]].any():
        return RequestError("The grammar needs a byte here that no token of this model can write.")
    return ArithmeticError("No token can be sampled: none is allowed, or the logits are not finite.")
