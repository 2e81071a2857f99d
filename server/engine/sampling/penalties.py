"""Keeps each slot's token counts and logit bias on the device."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from server.engine.device import Device
from server.engine.scheduler.output import SamplingRows
from server.engine.sequence import LogitBias, Sequence
from server.kernels.interface import PenaltyMetadata

_UNUSED = -1


class PenaltyState:
    """Rows are dense, so a step's cost depends on neither a bias's size nor a prompt's length."""

    def __init__(self, slot_count: int, vocabulary_size: int, device: Device) -> None:
        self._device = device
        self._token_counts = torch.empty(
            (slot_count, vocabulary_size), dtype=torch.int32, device=device.torch
        )
        self._biases = torch.empty_like(self._token_counts, dtype=torch.float32)
        self._count_rows, self._bias_rows = np.full((2, slot_count), _UNUSED)
        self._penalties = np.zeros((3, slot_count), np.float32)
        self._windows: dict[int, deque[int]] = {}  # by slot: the tokens that a `penalty_window` counts
        self._last_bias: tuple[LogitBias, int] | None = None

    def add_sequence(self, slot: int, sequence: Sequence) -> None:
        sampling = sequence.request.sampling
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._penalties[:, slot] = penalties
        self._count_rows[slot] = self._bias_rows[slot] = _UNUSED
        self._windows.pop(slot, None)
        if sampling.has_penalties:
            self._count_rows[slot] = slot
            self._token_counts[slot].zero_()
            if window := min(sampling.penalty_window, sequence.max_length):
                tokens = sequence.prompt[-window:]
                self._windows[slot] = deque(tokens.tolist(), window)
                self._add_counts(np.full(len(tokens), slot), tokens, 2)
            elif sampling.repetition_penalty != 1:
                self._token_counts[slot].index_fill_(0, self._device.upload(sequence.prompt).long(), 1)
        if sequence.logit_bias:
            self._bias_rows[slot] = self._store_bias(sequence.logit_bias)

    def count_tokens(self, slots: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> None:
        """Records accepted output tokens."""
        token_slots, expired = slots.repeat(counts), []
        self._add_counts(token_slots, tokens, 2)
        for slot, token in zip(token_slots.tolist(), tokens.tolist(), strict=True) if self._windows else ():
            if (window := self._windows.get(slot)) is not None:
                if len(window) == window.maxlen:
                    expired.append((slot, window[0]))
                window.append(token)
        if expired:
            expired_slots, expired_tokens = np.transpose(expired)
            self._add_counts(expired_slots, expired_tokens, -2)

    def apply(self, logits: Tensor, rows: SamplingRows, row_slots: np.ndarray) -> None:
        """Changes the logits in place. The mask is applied later, so no bias can lift it."""
        adjusted = np.flatnonzero(np.maximum(self._count_rows, self._bias_rows)[row_slots] != _UNUSED)
        if len(adjusted):
            slots = row_slots[adjusted]
            draft_offsets = adjusted - rows.first_rows.repeat(rows.row_counts)[adjusted]
            columns = self._device.upload_columns(
                [adjusted, self._count_rows[slots], self._bias_rows[slots], draft_offsets],
                list(self._penalties[:, slots]),
            )
            draft_tokens = self._device.upload(rows.draft_tokens)
            metadata = PenaltyMetadata(self._token_counts, self._biases, draft_tokens, *columns)
            self._device.kernels.apply_penalties(logits, metadata)

    def _add_counts(self, slots: np.ndarray, tokens: np.ndarray, increment: int) -> None:
        count_rows = self._count_rows[slots]
        if len(indices := (count_rows * self._token_counts.shape[1] + tokens)[count_rows != _UNUSED]):
            increments = self._token_counts.new_full((len(indices),), increment)
            self._token_counts.view(-1).index_add_(0, self._device.upload(indices), increments)

    def _store_bias(self, bias: LogitBias) -> int:
        """The choices of a request arrive consecutively, and share one row."""
        if self._last_bias is None or self._last_bias[0] is not bias:
            row = int(np.isin(np.arange(len(self._biases)), self._bias_rows).argmin())
            tokens, values = self._device.upload_columns([bias.tokens], [bias.values])
            self._biases[row].zero_().index_copy_(0, tokens.long(), values)
            self._last_bias = bias, row
        return self._last_bias[1]
