"""Decides how many draft tokens a forward pass should verify. No decision here reads a clock."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from grammar_engine import GrammarError, Vocabulary
from server.engine.device import Device
from server.engine.scheduler.scheduler import Scheduler
from server.engine.speculative.predictor import Prediction, TokenPredictor
from server.engine.speculative.prompt_lookup import MAX_INDEXED_TOKENS, PromptLookup
from server.engine.structured_output.manager import StructuredOutputManager

_MAX_DRAFT_LENGTH = 16
_MIN_ACCEPTANCE_PROBABILITY = 0.1  # however cheap a token is on the device, the host proposes and masks it
_TYPICAL_TOKENS_PER_STEP = 2  # for one sequence, while its drafts are accepted
_PRIOR_ACCEPTED_COUNT = 1.0  # pseudocount that limits the effect of one rejection
_MAX_SEQUENCES_PER_FIXED_COST = 16  # beyond this, drafts save less than proposing them costs
_DECAY = 0.9  # of a sequence's statistics, at each step
# A GPU idles while the host proposes. This is that time as a fraction of a step, and what each sequence adds.
_IDLE_COST, _IDLE_COST_PER_SEQUENCE = 0.25, 1 / 64


@dataclass(slots=True)
class _DraftState:
    first_position: int  # of the tokens in `lookup`
    expected_gain: float  # the tokens that a draft is expected to add to a step
    accepted_count: float = 0.0
    expected_count: float = 0.0
    lookup: PromptLookup = field(default_factory=PromptLookup)


class DraftProposer:
    """The only writer of draft state."""

    def __init__(
        self, vocabulary: Vocabulary, device: Device, scheduler: Scheduler, grammars: StructuredOutputManager
    ) -> None:
        self.drafted_token_count = 0
        self._token_bytes = vocabulary.token_bytes
        self._device = device
        self._predictor = TokenPredictor(vocabulary)
        self._scheduler = scheduler
        self._batch = scheduler.batch
        self._grammars = grammars
        self._probe_count = 0
        # By request id. The predictions are those of the latest draft, and the one after them.
        self._states: dict[int, _DraftState] = {}
        self._predictions: dict[int, list[Prediction]] = {}

    def remove_sequence(self, request_id: int) -> None:
        self._states.pop(request_id, None)
        self._predictions.pop(request_id, None)

    def should_draft(self) -> bool:
        """Whether drafts should gain more than overlap scheduling, which they rule out."""
        count = self._scheduler.running_count
        if count > _MAX_SEQUENCES_PER_FIXED_COST * self._device.forward_pass_cost:
            return False
        if not self._device.overlap_scheduling or not count:
            return True
        gain = sum(self._get_state(slot).expected_gain for slot in self._scheduler.running_slots.tolist())
        return gain / count > _IDLE_COST + _IDLE_COST_PER_SEQUENCE * count

    def propose_draft(self, slot: int, max_length: int, sequence_count: int) -> list[int]:
        """Up to `max_length` tokens, for a step in which `sequence_count` sequences sample."""
        draft = self._predict_tokens(slot, min(max_length, _MAX_DRAFT_LENGTH), sequence_count)
        self.drafted_token_count += len(draft)
        return draft

    def probe(self) -> None:
        """Keeps the statistics current while drafts are off, by predicting for one sequence in each step."""
        if len(slots := self._batch.has_pending_token.nonzero()[0]):
            self._probe_count += 1
            self._predict_tokens(int(slots[self._probe_count % len(slots)]), _MAX_DRAFT_LENGTH, len(slots))

    def record_outcomes(self, slots: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> None:
        """Learns from accepted tokens. The first prediction that was left out of a draft is checked too."""
        if not self._predictions:
            return
        token_list, end = tokens.tolist(), 0
        for request_id, count in zip(self._batch.request_ids[slots].tolist(), counts.tolist(), strict=True):
            end += count
            if predictions := self._predictions.pop(request_id, None):
                state = self._states[request_id]
                state.accepted_count *= _DECAY
                state.expected_count *= _DECAY
                for prediction, token in zip(predictions, token_list[end - count : end], strict=False):
                    self._predictor.record_outcome(prediction, token)
                    state.accepted_count += prediction.token == token
                    state.expected_count += prediction.probability

    def _get_state(self, slot: int) -> _DraftState:
        sequence = self._batch.sequences[slot]
        if (state := self._states.get(sequence.id)) is None:
            first_position = max(len(sequence.prompt) - MAX_INDEXED_TOKENS, 0)
            state = self._states[sequence.id] = _DraftState(
                first_position, float(bool(sequence.request.grammar))
            )
        return state

    def _predict_tokens(self, slot: int, max_length: int, sequence_count: int) -> list[int]:
        request_id, state = self._batch.sequences[slot].id, self._get_state(slot)
        sampling = self._batch.sequences[slot].request.sampling
        # The penalty kernel does not move a window along a draft.
        if not self._grammars.can_draft(request_id) or (sampling.penalty_window and sampling.has_penalties):
            return []
        # A token is worth verifying if it is more likely to be accepted than the step's tokens are on
        # average, with the forward pass's fixed cost counted as tokens that yield nothing.
        useful_count = _TYPICAL_TOKENS_PER_STEP * sequence_count
        min_probability = max(
            useful_count / (useful_count + self._device.forward_pass_cost), _MIN_ACCEPTANCE_PROBABILITY
        )
        calibration = min(
            (state.accepted_count + _PRIOR_ACCEPTED_COUNT) / (state.expected_count + _PRIOR_ACCEPTED_COUNT),
            1.0,
        )
        tokens, lookup = self._batch.get_tokens(slot)[state.first_position :], state.lookup
        lookup.extend([self._token_bytes[token] for token in tokens[len(lookup) :].tolist()])
        matcher = self._grammars.fork_matcher(request_id)
        predictions = self._predictions[request_id] = []
        draft: list[int] = []
        token, probability, gain = int(tokens[-1]), 1.0, 0.0
        # A prediction may take the matcher past its limits where the model's own tokens would not.
        with suppress(GrammarError):
            while True:
                predictions.append(prediction := self._predictor.predict(token, lookup, matcher))
                probability *= prediction.probability * calibration
                if prediction.token is None or probability < min_probability or len(draft) >= max_length:
                    break
                token = prediction.token
                if matcher and matcher.advance(token) and matcher.is_finished:
                    break  # nothing is sampled after this token, so it needs no row
                draft.append(token)
                lookup.extend([self._token_bytes[token]])
                gain += probability
        self._grammars.record_work(request_id)
        lookup.truncate(len(tokens))
        state.expected_gain = _DECAY * state.expected_gain + (1 - _DECAY) * gain
        return draft
