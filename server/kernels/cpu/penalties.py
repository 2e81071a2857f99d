"""Repetition, presence and frequency penalties, and logit bias."""

import numba
import numpy as np
from torch import Tensor

from server.kernels.cpu.simd import parallel, serial
from server.kernels.interface import PenaltyMetadata


def apply_penalties(logits: Tensor, metadata: PenaltyMetadata) -> None:
    _apply_penalties(logits.numpy(), *(getattr(metadata, name).numpy() for name in metadata.__match_args__))


@parallel
def _apply_penalties(
    logits: np.ndarray,
    token_counts: np.ndarray,
    biases: np.ndarray,
    draft_tokens: np.ndarray,
    rows: np.ndarray,
    count_rows: np.ndarray,
    bias_rows: np.ndarray,
    draft_offsets: np.ndarray,
    repetition_penalties: np.ndarray,
    presence_penalties: np.ndarray,
    frequency_penalties: np.ndarray,
) -> None:
    for index in numba.prange(len(rows)):
        row = rows[index]
        if count_rows[index] >= 0:
            draft = draft_tokens[row - draft_offsets[index] : row]
            penalties = repetition_penalties[index], presence_penalties[index], frequency_penalties[index]
            _penalize_row(logits[row], token_counts[count_rows[index]], draft, penalties)
        if bias_rows[index] >= 0:
            _add_bias(logits[row], biases[bias_rows[index]])


@serial
def _penalize_row(
    logits: np.ndarray, counts: np.ndarray, draft: np.ndarray, penalties: tuple[float, float, float]
) -> None:
    repetition_penalty, presence_penalty, frequency_penalty = penalties
    if len(draft):
        counts = counts.copy()
        for token in draft:
            counts[token] += 2
    for token in range(len(logits)):
        if counts[token]:
            logit = logits[token]
            logit = logit / repetition_penalty if logit > 0 else logit * repetition_penalty
            if counts[token] > 1:
                logit -= frequency_penalty * (counts[token] >> 1) + presence_penalty
            logits[token] = logit


@serial
def _add_bias(logits: np.ndarray, bias: np.ndarray) -> None:
    for token in range(len(logits)):
        logits[token] += bias[token]
