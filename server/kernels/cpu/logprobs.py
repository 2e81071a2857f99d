"""Logprobs of masked logits."""

import numba
import numpy as np
import torch
from torch import Tensor

from server.kernels.cpu.sampling import NEGATIVE_INFINITY, find_kth_largest, gather_allowed
from server.kernels.cpu.simd import exp, maximum, parallel, serial
from server.kernels.interface import NO_TOKEN


def compute_logprobs(
    logits: Tensor, masks: Tensor, mask_rows: Tensor, tokens: Tensor, rows: Tensor, top_count: int
) -> list[Tensor]:
    results = [
        np.empty(len(rows), np.float32),
        np.zeros((len(rows), top_count), np.int32),
        np.full((len(rows), top_count), -np.inf, np.float32),
        np.empty(len(rows), np.int32),
    ]
    _compute_logprobs(*(tensor.numpy() for tensor in (logits, masks, mask_rows, tokens, rows)), *results)
    return list(map(torch.from_numpy, results))


@parallel
def _compute_logprobs(
    logits: np.ndarray,
    masks: np.ndarray,
    mask_rows: np.ndarray,
    tokens: np.ndarray,
    rows: np.ndarray,
    token_logprobs: np.ndarray,
    top_tokens: np.ndarray,
    top_logprobs: np.ndarray,
    excluded_argmaxes: np.ndarray,
) -> None:
    for index in numba.prange(len(rows)):
        row = rows[index]
        allowed, allowed_tokens = gather_allowed(logits[row], masks[mask_rows[row]], NEGATIVE_INFINITY)
        max_logit = maximum(allowed)
        excluded_argmaxes[index] = _find_argmax_above(logits[row], max_logit)
        log_sum = _compute_log_sum_exp(allowed, max_logit)
        token_logprobs[index] = logits[row, max(tokens[row], 0)] - max_logit - log_sum
        if top_tokens.shape[1]:
            _write_top_entries(allowed, allowed_tokens, top_tokens[index], top_logprobs[index])
            for rank in range(top_tokens.shape[1]):
                top_logprobs[index, rank] = top_logprobs[index, rank] - max_logit - log_sum


@serial
def _find_argmax_above(logits: np.ndarray, bound: np.float32) -> int:
    max_logit = maximum(logits)
    if max_logit > bound:
        for token in range(len(logits)):
            if logits[token] == max_logit:
                return token
    return NO_TOKEN


@serial
def _compute_log_sum_exp(logits: np.ndarray, max_logit: np.float32) -> np.float32:
    row_sum = np.float32(0)
    for index in range(len(logits)):
        row_sum += exp(logits[index] - max_logit)
    return np.float32(np.log(row_sum))


@serial
def _write_top_entries(
    logits: np.ndarray, tokens: np.ndarray, top_tokens: np.ndarray, top_logits: np.ndarray
) -> None:
    """An insertion sort of the entries at or above the k-th largest."""
    threshold, last = find_kth_largest(logits, len(top_tokens)), len(top_tokens) - 1
    for index in range(len(logits)):
        logit = logits[index]
        if logit >= threshold and logit > top_logits[last]:
            rank = last
            while rank and top_logits[rank - 1] < logit:
                top_tokens[rank], top_logits[rank] = top_tokens[rank - 1], top_logits[rank - 1]
                rank -= 1
            top_tokens[rank], top_logits[rank] = tokens[index], logit
