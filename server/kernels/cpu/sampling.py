"""Sampling from masked logits without a sort, by the method that `cuda.sampling` describes."""

import math

import numba
import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from server.kernels.cpu.simd import exp, maximum, parallel, serial
from server.kernels.interface import NO_TOKEN, SamplingMetadata
from server.kernels.reference.sampling import FIRST_MULTIPLIER, MAX_UNIFORM, SECOND_MULTIPLIER

_MIN_NOISE = -3.0  # under what the largest uniform gives
_SPAN = 64
_RADIX_BITS = 11
NEGATIVE_INFINITY = np.float32(-np.inf)


def compute_top_k_thresholds(
    logits: Tensor, metadata: SamplingMetadata, rows: Tensor, top_ks: Tensor, max_top_k: int
) -> None:
    tensors = logits, metadata.masks, metadata.mask_rows, rows, top_ks, metadata.top_k_thresholds
    _compute_top_k_thresholds(*(tensor.numpy() for tensor in tensors))


@parallel
def _compute_top_k_thresholds(
    logits: np.ndarray,
    masks: np.ndarray,
    mask_rows: np.ndarray,
    rows: np.ndarray,
    top_ks: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    for index in numba.prange(len(rows)):
        row = rows[index]
        allowed, _ = gather_allowed(logits[row], masks[mask_rows[row]], NEGATIVE_INFINITY)
        thresholds[row] = find_kth_largest(allowed, top_ks[index])


@serial
def find_kth_largest(values: np.ndarray, rank: int) -> np.float32:
    """A radix select, in linear time. Returns -inf if there are fewer than `rank` values."""
    # The maxima of `rank` disjoint spans are `rank` values, so the result is at least the smallest of them.
    span = len(values) // rank
    lower_bound = NEGATIVE_INFINITY
    if span >= _SPAN:
        lower_bound = -NEGATIVE_INFINITY
        for start in range(0, span * rank, span):
            lower_bound = min(lower_bound, maximum(values[start : start + span]))
    bits, keys, key_count = values.view(np.uint32), np.empty(len(values), np.uint32), 0
    for index in range(len(values)):
        if values[index] > lower_bound:
            keys[key_count] = ~bits[index] if bits[index] >> 31 else bits[index] | 0x80000000
            key_count += 1
    if key_count < rank:
        return lower_bound
    histogram = np.empty(1 << _RADIX_BITS, np.int32)
    for shift in (2 * _RADIX_BITS, _RADIX_BITS, 0):
        histogram[:] = 0
        for key in keys[:key_count]:
            histogram[key >> shift & len(histogram) - 1] += 1
        digit = len(histogram) - 1
        while histogram[digit] < rank:
            rank -= histogram[digit]
            digit -= 1
        candidates, key_count = keys[:key_count], 0
        for key in candidates:
            keys[key_count] = key
            key_count += key >> shift & len(histogram) - 1 == digit
    return np.uint32(keys[0] & 0x7FFFFFFF if keys[0] >> 31 else ~keys[0]).view(np.float32)


def sample_tokens(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    tokens = np.empty(len(logits), np.int32)
    _sample(
        logits.numpy(),
        tokens,
        metadata.masks.numpy(),
        metadata.mask_rows.numpy(),
        metadata.first_keys.numpy(),
        metadata.second_keys.numpy(),
        metadata.temperatures.numpy(),
        metadata.truncation_temperatures.numpy(),
        metadata.top_ps.numpy(),
        metadata.log_min_ps.numpy(),
        metadata.top_k_thresholds.numpy(),
    )
    return torch.from_numpy(tokens)


@parallel
def _sample(
    logits: np.ndarray,
    tokens: np.ndarray,
    masks: np.ndarray,
    mask_rows: np.ndarray,
    first_keys: np.ndarray,
    second_keys: np.ndarray,
    temperatures: np.ndarray,
    truncation_temperatures: np.ndarray,
    top_ps: np.ndarray,
    log_min_ps: np.ndarray,
    top_k_thresholds: np.ndarray,
) -> None:
    for row in numba.prange(len(logits)):
        allowed, allowed_tokens = gather_allowed(logits[row], masks[mask_rows[row]], top_k_thresholds[row])
        key = (np.uint32(first_keys[row]), np.uint32(second_keys[row]))
        tokens[row] = _sample_row(
            allowed,
            allowed_tokens,
            key,
            temperatures[row],
            truncation_temperatures[row],
            top_ps[row],
            log_min_ps[row],
        )


@serial
def gather_allowed(
    logits: np.ndarray, mask: np.ndarray, threshold: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """The allowed logits and their tokens, in token order, so that a sparse mask makes all later work short.

    NaN becomes +inf. Entries of -inf may stand for masked tokens, and there is at least one entry.
    """
    values, tokens = np.empty(len(logits), np.float32), np.empty(len(logits), np.int32)
    values[0], tokens[0], count = NEGATIVE_INFINITY, 0, 0
    for index in range(-(-len(logits) // 32)):
        span = logits[32 * index : 32 * index + 32]
        word = np.int64(mask[index]) & (1 << len(span)) - 1
        if word & word >> 1 & word >> 2:  # dense words are copied whole, which vectorises
            span_values, span_tokens = values[count : count + len(span)], tokens[count : count + len(span)]
            for bit in range(len(span)):
                logit = span[bit]
                span_values[bit] = logit if word >> bit & 1 else NEGATIVE_INFINITY
                span_tokens[bit] = 32 * index + bit
            count += len(span)
            continue
        while word:
            bit = trailing_zeros(word)
            values[count], tokens[count] = span[bit], 32 * index + bit
            word, count = word & word - 1, count + 1
    values = values[: max(count, 1)]
    for index in range(len(values)):
        logit = -NEGATIVE_INFINITY if np.isnan(values[index]) else values[index]
        values[index] = NEGATIVE_INFINITY if logit < threshold else logit
    return values, tokens[: len(values)]


@serial
def _sample_row(
    logits: np.ndarray,
    tokens: np.ndarray,
    key: tuple[np.uint32, np.uint32],
    temperature: np.float32,
    truncation_temperature: np.float32,
    top_p: np.float32,
    log_min_p: np.float32,
) -> int:
    max_logit = maximum(logits)
    if not np.isfinite(max_logit):
        return NO_TOKEN
    if temperature == 0:
        for index in range(len(logits)):
            if logits[index] == max_logit:
                return tokens[index]
    uniforms = np.empty(len(logits), np.float32)
    for index in range(len(logits)):
        logits[index] = (logits[index] - max_logit) / temperature
        bits = _mix_bits(_mix_bits(np.uint32(tokens[index]) ^ key[0]) ^ key[1])
        uniforms[index] = (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-32)
    scale = temperature / truncation_temperature
    nucleus_mass = top_p * _sum_mass_above(logits, NEGATIVE_INFINITY, scale) if top_p < 1 else 0.0
    rejected = np.nextafter(log_min_p / scale, NEGATIVE_INFINITY)
    while True:
        index = _find_perturbed_argmax(logits, uniforms, rejected)
        rejected, count = logits[index], 0
        if top_p >= 1 or rejected == 0 or _sum_mass_above(logits, rejected, scale) < nucleus_mass:
            return tokens[index]
        # The next round keeps only the higher logits, so all rounds together cost about two passes.
        for index in range(len(logits)):
            logit = logits[index]
            logits[count], uniforms[count], tokens[count] = logit, uniforms[index], tokens[index]
            count += logit > rejected
        logits = logits[:count]


@serial
def _sum_mass_above(logits: np.ndarray, bound: np.float32, scale: np.float32) -> np.float32:
    mass = np.float32(0)
    for token in range(len(logits)):
        mass += exp(scale * logits[token]) if logits[token] > bound else np.float32(0)
    return mass


@serial
def _find_perturbed_argmax(logits: np.ndarray, uniforms: np.ndarray, rejected: np.float32) -> int:
    """Among the logits above `rejected`, whose max is 0."""
    best_index, best_score = NO_TOKEN, _MIN_NOISE
    for start in range(0, len(logits), _SPAN):
        span_logits, span_uniforms = logits[start : start + _SPAN], uniforms[start : start + _SPAN]
        # The noise is under -log(uniform), which rules out nearly all spans with no logarithm taken.
        candidate_count = 0
        for index in range(len(span_logits)):
            candidate_count += exp(span_logits[index] - np.float32(best_score)) >= span_uniforms[index]
        for index in range(len(span_logits) if candidate_count else 0):
            if span_logits[index] > rejected:
                score = span_logits[index] - math.log(-math.log1p(-min(span_uniforms[index], MAX_UNIFORM)))
                if score > best_score:
                    best_index, best_score = start + index, score
    return best_index


@serial
def _mix_bits(word: int) -> np.uint32:
    bits = np.uint32(word)
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(FIRST_MULTIPLIER))
    bits = np.uint32((bits ^ bits >> np.uint32(13)) * np.uint32(SECOND_MULTIPLIER))
    return np.uint32(bits ^ bits >> np.uint32(16))
