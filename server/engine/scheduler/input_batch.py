"""The persistent state of the sequences that are running or preempted, as arrays indexed by slot."""

import numpy as np

from server.engine.sequence import Sequence, SequenceStatus


class InputBatch:
    """Only the scheduler writes it. A sequence keeps its slot until it finishes, also through preemption."""

    def __init__(self, slot_count: int, max_context: int) -> None:
        self.slots_by_id: dict[int, int] = {}
        self.sequences: dict[int, Sequence] = {}
        self.token_ids = np.zeros((slot_count, max_context), np.int32)
        self.statuses = np.full(slot_count, SequenceStatus.FINISHED, np.int8)
        # The next token has been sampled on the device, and the host has not read it.
        self.has_pending_token = np.zeros(slot_count, bool)
        (
            self.request_ids,
            self.token_counts,  # the prompt and the accepted output
            self.min_lengths,  # no EOS token is allowed at an earlier position
            self.max_lengths,
            self.computed_counts,  # tokens that are in the KV cache once the launched steps have run
            self.cached_counts,  # prompt tokens from the prefix cache at the first admission; -1 before that
            self.unscored_counts,  # final prompt tokens whose logprobs are still to be scheduled
            self.prompt_lengths,
        ) = np.zeros((8, slot_count), np.int64)
        self._free_slots = list(reversed(range(slot_count)))

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def add_sequence(self, sequence: Sequence) -> int:
        slot = self.slots_by_id[sequence.id] = self._free_slots.pop()
        prompt_length, sampling = len(sequence.prompt), sequence.request.sampling
        self.sequences[slot] = sequence
        self.token_ids[slot, :prompt_length] = sequence.prompt
        self.statuses[slot] = SequenceStatus.WAITING
        self.request_ids[slot], self.max_lengths[slot] = sequence.id, sequence.max_length
        self.token_counts[slot] = self.prompt_lengths[slot] = prompt_length
        self.min_lengths[slot] = min(prompt_length + max(sampling.min_tokens, 0), sequence.max_length)
        self.computed_counts[slot], self.cached_counts[slot] = 0, -1
        self.unscored_counts[slot] = prompt_length - 1 if sampling.score_prompt else 0
        return slot

    def remove_sequence(self, slot: int) -> None:
        del self.slots_by_id[self.sequences.pop(slot).id]
        self.statuses[slot], self.has_pending_token[slot] = SequenceStatus.FINISHED, False
        self._free_slots.append(slot)

    def get_tokens(self, slot: int) -> np.ndarray:
        return self.token_ids[slot, : self.token_counts[slot]]

    def get_output_tokens(self, slot: int) -> np.ndarray:
        return self.token_ids[slot, self.prompt_lengths[slot] : self.token_counts[slot]]

    def get_computed_tokens(self, slot: int) -> np.ndarray:
        """The accepted tokens that are in the KV cache."""
        return self.get_tokens(slot)[: self.computed_counts[slot]]
