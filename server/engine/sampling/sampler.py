"""Turns logits into tokens: penalties, masks, truncation, sampling and logprobs."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from server.engine.device import Device
from server.engine.protocol import Explanation, TokenLogprobs
from server.engine.ragged import expand_ranges
from server.engine.sampling.logprobs import LogprobTable
from server.engine.sampling.penalties import PenaltyState
from server.engine.sampling.token_masks import TokenMasks
from server.engine.scheduler.output import SamplingRows
from server.engine.sequence import Sequence
from server.kernels.interface import NO_TOKEN, SamplingMetadata

# Lower counts as greedy and higher is clamped, so that float32 arithmetic stays finite.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-5, 1e6
_NO_LOGPROBS = -1
_FLOAT_PARAMETERS = ("temperature", "truncation_temperature", "top_p", "log_min_p")
_PARAMETERS = np.dtype(
    [
        ("seed", np.uint64),
        *((name, np.int64) for name in ("top_k", "top_logprobs")),
        *((name, np.float32) for name in _FLOAT_PARAMETERS),
        ("explain", np.bool_),
    ],
    align=True,
)


class SampledTokens(NamedTuple):
    """For each sequence, its tokens up to the first that differs from its draft, which may be NO_TOKEN."""

    slots: np.ndarray
    counts: np.ndarray
    tokens: np.ndarray  # concatenated
    logprobs: dict[int, list[TokenLogprobs]]  # by slot


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    """A token for each row. The device may still be computing them."""

    rows: SamplingRows
    tokens: Tensor
    parameters: np.ndarray  # by row
    download: Callable[[], list[np.ndarray]]

    def verify_drafts(self, is_selected: np.ndarray) -> SampledTokens:
        """Waits for the device, and returns the tokens of the selected sequences.

        A position's noise is the same in any step, so these are the tokens that sampling one at a time gives.
        """
        tokens, *logprob_columns = self.download()
        slots, first_rows = self.rows.slots[is_selected], self.rows.first_rows[is_selected]
        mismatched_rows = np.flatnonzero(tokens != self.rows.draft_tokens)
        counts = mismatched_rows[mismatched_rows.searchsorted(first_rows)] + 1 - first_rows
        logprobs = self._read_logprobs(logprob_columns, slots, first_rows, counts) if logprob_columns else {}
        return SampledTokens(slots, counts, tokens[expand_ranges(first_rows, counts)], logprobs)

    def _read_logprobs(
        self, columns: list[np.ndarray], slots: np.ndarray, first_rows: np.ndarray, counts: np.ndarray
    ) -> dict[int, list[TokenLogprobs]]:
        table, excluded_argmaxes = LogprobTable(*columns[:3]), columns[3].tolist()
        top_counts, explains = self.parameters["top_logprobs"].tolist(), self.parameters["explain"].tolist()
        table_rows = ((self.parameters["top_logprobs"] != _NO_LOGPROBS).cumsum() - 1).tolist()

        def read_row(row: int) -> TokenLogprobs:
            logprobs, argmax = (
                table.get_row(table_rows[row], top_counts[row]),
                excluded_argmaxes[table_rows[row]],
            )
            if not explains[row]:
                return logprobs
            return replace(logprobs, explanation=Explanation(False, None if argmax == NO_TOKEN else argmax))

        return {
            slot: list(map(read_row, range(first_row, first_row + count)))
            for slot, first_row, count in zip(
                slots.tolist(), first_rows.tolist(), counts.tolist(), strict=True
            )
            if top_counts[first_row] != _NO_LOGPROBS
        }


class Sampler:
    """No method waits for the device."""

    def __init__(self, slot_count: int, vocabulary_size: int, device: Device) -> None:
        self.penalties = PenaltyState(slot_count, vocabulary_size, device)
        self._device = device
        self._vocabulary_size = vocabulary_size
        self._parameters = np.zeros(slot_count, _PARAMETERS)
        self._no_mask = torch.full((1, -(-vocabulary_size // 32)), -1, dtype=torch.int32, device=device.torch)

    def add_sequence(self, slot: int, sequence: Sequence) -> None:
        sampling = sequence.request.sampling
        is_greedy = sampling.temperature < MIN_TEMPERATURE
        temperature = 0 if is_greedy else min(sampling.temperature, MAX_TEMPERATURE)
        self._parameters[slot] = (
            secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64,
            sampling.top_k if 0 < sampling.top_k < self._vocabulary_size and not is_greedy else 0,
            _NO_LOGPROBS
            if sampling.top_logprobs is None
            else min(sampling.top_logprobs, self._vocabulary_size),
            temperature,
            1 if is_greedy or sampling.temperature_last else temperature,
            sampling.top_p,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
            sampling.explain,
        )
        self.penalties.add_sequence(slot, sequence)

    def reads_masked_logits(self, slots: np.ndarray) -> bool:
        return bool(self._parameters["explain"][slots].any())

    def sample(self, logits: Tensor, rows: SamplingRows, masks: TokenMasks) -> SamplerOutput:
        device, kernels, row_slots = self._device, self._device.kernels, rows.row_slots
        parameters = self._parameters[row_slots]
        self.penalties.apply(logits, rows, row_slots)
        metadata = self._upload_metadata(parameters, rows.positions, masks)
        if len(top_k_rows := parameters["top_k"].nonzero()[0]):
            top_ks = parameters["top_k"][top_k_rows]
            uploaded_rows, uploaded_ks = device.upload(np.stack([top_k_rows, top_ks]))
            kernels.compute_top_k_thresholds(logits, metadata, uploaded_rows, uploaded_ks, int(top_ks.max()))
        results = [tokens := kernels.sample_tokens(logits, metadata)]
        if len(logprob_rows := np.flatnonzero(parameters["top_logprobs"] != _NO_LOGPROBS)):
            top_count = int(parameters["top_logprobs"].max())
            results += kernels.compute_logprobs(
                logits, metadata.masks, metadata.mask_rows, tokens, device.upload(logprob_rows), top_count
            )
        return SamplerOutput(rows, tokens, parameters, device.download(results))

    def score_tokens(self, slot: int, logits: Tensor, tokens: np.ndarray) -> Callable[[], LogprobTable]:
        """Logprobs of given tokens, with no mask or penalty. The returned function waits for them."""
        rows = torch.arange(len(tokens), device=self._device.torch)
        top_count = int(self._parameters["top_logprobs"][slot])
        columns = self._device.kernels.compute_logprobs(
            logits, self._no_mask, torch.zeros_like(rows).int(), self._device.upload(tokens), rows, top_count
        )
        download = self._device.download(columns[:3])
        return lambda: LogprobTable(*download())

    def _upload_metadata(
        self, parameters: np.ndarray, positions: np.ndarray, masks: TokenMasks
    ) -> SamplingMetadata:
        keys = _mix_bits(_mix_bits(parameters["seed"]) + positions.astype(np.uint64)).view(np.int32)
        floats = [parameters[name] for name in _FLOAT_PARAMETERS]
        columns = self._device.upload_columns(
            [masks.mask_rows, keys[::2], keys[1::2]], [*floats, np.full(len(positions), -np.inf)]
        )
        return SamplingMetadata(masks.bitmasks.to(self._device.torch, non_blocking=True), *columns)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """A step of SplitMix64, so that adjacent seeds and positions have unrelated noise."""
    bits = bits + 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
