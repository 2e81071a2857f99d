"""The continuous-batching loop. `startup.start_engine` builds one."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from grammar_engine import Vocabulary
from server.engine.device import Device
from server.engine.output_processor import OutputProcessor, PendingLogprobs, PendingStep
from server.engine.protocol import EngineStats, FinishReason, ModelInfo, Request, StepOutput
from server.engine.request_queue import RequestQueue
from server.engine.runner.model_runner import ModelRunner
from server.engine.sampling.sampler import Sampler
from server.engine.scheduler.output import SchedulerOutput
from server.engine.scheduler.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.engine.speculative.proposer import DraftProposer
from server.engine.structured_output.grammar_state import GrammarUpdate
from server.engine.structured_output.manager import StructuredOutputManager

_MAX_START_WORK_PER_STEP = 5_000_000  # of validating requests and loading grammars; a unit takes about 2 ns


@dataclass(eq=False)
class Engine:
    """Call `step` while `busy`, and `add` or `abort` between steps, all from one thread."""

    info: ModelInfo
    vocabulary: Vocabulary
    device: Device
    requests: RequestQueue
    scheduler: Scheduler
    runner: ModelRunner
    sampler: Sampler
    structured_output: StructuredOutputManager
    proposer: DraftProposer | None
    output_processor: OutputProcessor
    _pending_step: PendingStep | None = field(default=None, init=False)

    def add(self, request: Request) -> None:
        """Its id must differ from those of all open requests. An invalid request gets a `Failure`."""
        self.requests.requests[request.id] = request

    def abort(self, request_id: int) -> None:
        self.requests.requests.pop(request_id, None)
        self.output_processor.remove_sequence(request_id)

    @torch.inference_mode()
    def step(self) -> StepOutput:
        """Schedules, executes and samples one forward pass, and updates the sequences.

        With overlap scheduling the forward pass starts from tokens that the host has not read. The update
        for those tokens and the next masks are computed while it runs, and its own tokens come out of the
        next step. Drafts need the last token, so a step with drafts, and the one after it, update first.
        """
        self._start_requests()
        proposer = self.proposer if self.proposer and self.proposer.should_draft() else None
        if proposer or (self._pending_step and self._pending_step.has_drafts):
            self._update()
        scheduled = self.scheduler.schedule(proposer.propose_draft if proposer else None)
        for slot in scheduled.new_slots:
            self.sampler.add_sequence(slot, self.scheduler.batch.sequences[slot])
        hidden_states = self.runner.execute(scheduled)
        self._update()
        if hidden_states is not None:
            self._pending_step = self._sample(scheduled, hidden_states)
            if self.proposer and not proposer:
                self.proposer.probe()
        if not self.device.overlap_scheduling:
            self._update()
        self._update_from_background(may_wait=hidden_states is None and not self.output_processor.has_events)
        return self.output_processor.take_output()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running_count or self._count_waiting() or self._pending_step)

    @property
    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            running=scheduler.running_count,
            waiting=self._count_waiting(),
            free_pages=scheduler.cache.free_page_count,
            total_pages=scheduler.cache.page_count,
            preemptions=scheduler.preemption_count,
            drafted_tokens=self.proposer.drafted_token_count if self.proposer else 0,
            kept_draft_tokens=self.output_processor.accepted_draft_count,
            passes=self.runner.forward_pass_count,
            pass_tokens=self.runner.forward_token_count,
            prompt_tokens=scheduler.prompt_token_count,
            cached_prompt_tokens=scheduler.cached_token_count,
            masks=self.structured_output.mask_count,
            mask_seconds=self.structured_output.mask_seconds,
        )

    def _sample(self, scheduled: SchedulerOutput, hidden_states: Tensor) -> PendingStep:
        prompt_logprobs = list(self._score_prompts(scheduled, hidden_states))
        rows = self.scheduler.begin_sampling(scheduled)
        if not len(rows.slots):
            return PendingStep(prompt_logprobs)
        masks = self.structured_output.fill_masks(rows)
        skips_masked = self.device.skips_masked_logits and len(masks.grammar_masks)
        logit_masks = (
            masks.gather() if skips_masked and not self.sampler.reads_masked_logits(rows.slots) else None
        )
        logits = self.runner.compute_logits(hidden_states, rows.hidden_rows, logit_masks)
        sampler_output = self.sampler.sample(logits, rows, masks)
        if self.device.overlap_scheduling and not rows.has_drafts:
            self.runner.set_pending_tokens(rows.slots, sampler_output.tokens)
        return PendingStep(prompt_logprobs, sampler_output, masks)

    def _score_prompts(self, scheduled: SchedulerOutput, hidden_states: Tensor) -> Iterator[PendingLogprobs]:
        """In pieces, so that the logits take no more memory than those of a full batch."""
        batch, piece_size = self.scheduler.batch, self.scheduler.max_logit_rows
        for slot, first_row, tokens in scheduled.prompt_ranges:
            for start in range(0, len(tokens), piece_size) if slot in batch.sequences else ():
                piece = tokens[start : start + piece_size]
                logits = self.runner.compute_logits(hidden_states, first_row + start + np.arange(len(piece)))
                is_last = start + piece_size >= len(tokens) and not batch.unscored_counts[slot]
                yield PendingLogprobs(
                    batch.sequences[slot], self.sampler.score_tokens(slot, logits, piece), is_last
                )

    def _update(self) -> None:
        if self._pending_step:
            step, self._pending_step = self._pending_step, None
            self.output_processor.process_step(step)

    def _update_from_background(self, may_wait: bool) -> None:
        for sequence, update in self.structured_output.take_background_updates(may_wait):
            if (slot := self.scheduler.batch.slots_by_id.get(sequence.id)) is None:
                self._enqueue_sequence(sequence, update)
            else:
                self.output_processor.process_background_update(slot, update)

    def _start_requests(self) -> None:
        queue, grammars = self.requests, self.structured_output
        max_work = queue.total_work + grammars.total_work + _MAX_START_WORK_PER_STEP
        while queue.requests and queue.total_work + grammars.total_work < max_work:
            request_id, request = queue.requests.popitem(last=False)
            try:
                sequence = queue.create_sequence(request)
            except Exception as error:
                self.output_processor.fail(request_id, error)
                continue
            if update := grammars.add_sequence(sequence) if request.grammar else GrammarUpdate():
                self._enqueue_sequence(sequence, update)

    def _enqueue_sequence(self, sequence: Sequence, grammar_start: GrammarUpdate) -> None:
        prompt_length = len(sequence.prompt)
        reason: FinishReason = "stop" if grammar_start.is_finished or sequence.finishes_in_time else "length"
        if grammar_start.error:
            self.output_processor.fail(sequence.id, grammar_start.error)
            return
        if sequence.request.sampling.score_prompt and prompt_length == 1:
            self.output_processor.emit_prompt_logprobs(sequence, ())
        if not grammar_start.is_finished and sequence.max_length > prompt_length:
            self.scheduler.add_sequence(sequence)
        elif sequence.request.sampling.score_prompt and prompt_length > 1:
            self.scheduler.add_sequence(
                replace(sequence, max_length=prompt_length, deferred_finish_reason=reason)
            )
        else:
            self.output_processor.finish_without_tokens(sequence, reason)

    def _count_waiting(self) -> int:
        return (
            len(self.requests.requests) + self.structured_output.loading_count + self.scheduler.waiting_count
        )
