"""What the scheduler gives to the other stages of a step. It is plain data, with no tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from server.engine.ragged import expand_ranges, get_starts

NO_DRAFT = -2  # never equal to a sampled token


class PromptRange(NamedTuple):
    """Prompt tokens to compute logprobs for, each from the hidden state of the token before it."""

    slot: int
    first_row: int  # of the hidden states
    tokens: np.ndarray


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """One forward pass: a chunk of consecutive tokens for each scheduled sequence, drafts included."""

    new_slots: list[int]  # that were given to a sequence since the last step
    released_slots: list[int]  # whose pages were freed since the last forward pass
    page_table_updates: list[np.ndarray | None]  # by cache group: see `PageGroup.take_table_updates`
    # By chunk.
    slots: np.ndarray
    chunk_lengths: np.ndarray
    sample_counts: np.ndarray  # 1 plus the draft's length, or 0 for a chunk that samples nothing
    state_transitions: np.ndarray | None  # of a model with recurrent layers: see `StateGroup.advance`
    # By token.
    token_ids: np.ndarray  # -1 - slot for a pending token
    positions: np.ndarray
    cache_indices: list[np.ndarray]  # by cache group
    # The tokens whose hidden states are needed: those of `sample_counts`, then those of `prompt_ranges`.
    output_indices: np.ndarray
    prompt_ranges: list[PromptRange]


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """The rows of logits to sample: one for each sequence, then one after each of its draft tokens."""

    # By sequence.
    slots: np.ndarray
    row_counts: np.ndarray
    # By row.
    hidden_rows: np.ndarray
    positions: np.ndarray  # of the token to sample
    draft_tokens: np.ndarray  # that the sampled token must equal for the next row to count

    @property
    def has_drafts(self) -> bool:
        return len(self.positions) > len(self.slots)

    @property
    def first_rows(self) -> np.ndarray:
        return get_starts(self.row_counts)

    @property
    def row_slots(self) -> np.ndarray:
        return self.slots.repeat(self.row_counts)

    def get_rows(self, sequence_indices: np.ndarray) -> np.ndarray:
        return expand_ranges(self.first_rows[sequence_indices], self.row_counts[sequence_indices])
