"""Sampling from masked logits, with one program for each row and no sort.

A plain row takes one pass over its logits. With top-p or min-p, a second pass checks that the sampled token
survives truncation. If it does not, no token with a lower logit does, so sampling repeats among the higher
logits with the same noise. The result is the token that sorting and truncating would give.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.kernels.interface import NO_TOKEN, SamplingMetadata
from server.kernels.reference import sampling

_BLOCK = 4096
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))
_FIRST_MULTIPLIER = tl.constexpr(sampling.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(sampling.SECOND_MULTIPLIER)
_MAX_UNIFORM = tl.constexpr(sampling.MAX_UNIFORM)


def sample_tokens(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    rows, size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _sample[(rows,)](
        logits,
        tokens,
        metadata.masks,
        metadata.mask_rows,
        metadata.first_keys,
        metadata.second_keys,
        metadata.temperatures,
        metadata.truncation_temperatures,
        metadata.top_ps,
        metadata.log_min_ps,
        metadata.top_k_thresholds,
        SIZE=size,
        WORDS=metadata.masks.shape[1],
        BLOCK=min(_BLOCK, triton.next_power_of_2(size)),
        num_warps=16,
    )
    return tokens


@triton.jit
def _sample(
    all_logits: tl.tensor,
    sampled_tokens: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
    first_keys: tl.tensor,
    second_keys: tl.tensor,
    temperatures: tl.tensor,
    truncation_temperatures: tl.tensor,
    top_ps: tl.tensor,
    log_min_ps: tl.tensor,
    top_k_thresholds: tl.tensor,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits = all_logits + row.to(tl.int64) * SIZE
    mask = masks + tl.load(mask_rows + row).to(tl.int64) * WORDS
    first_key = tl.load(first_keys + row).to(tl.uint32, bitcast=True)
    second_key = tl.load(second_keys + row).to(tl.uint32, bitcast=True)
    temperature, threshold = tl.load(temperatures + row), tl.load(top_k_thresholds + row)
    top_p, log_min_p = tl.load(top_ps + row), tl.load(log_min_ps + row)
    truncation_temperature = tl.load(truncation_temperatures + row)
    is_truncated = (temperature > 0) & ((top_p < 1) | (log_min_p > -_INFINITY))

    sampled_token = tl.full([], _NO_TOKEN, tl.int32)
    rejected = tl.full([], -_INFINITY, tl.float32)  # logits up to this one are known to be truncated
    is_searching = tl.full([], 1, tl.int1)
    while is_searching:
        best_scores = tl.full([BLOCK], -_INFINITY, tl.float32)
        best_tokens = tl.zeros([BLOCK], tl.int32)
        lane_max = tl.full([BLOCK], -_INFINITY, tl.float32)
        for start in range(0, SIZE, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            values = _load_allowed(logits, mask, tokens, threshold, SIZE)
            lane_max = tl.maximum(lane_max, values)
            scores = tl.where(values > rejected, values, -_INFINITY)
            if temperature > 0:
                scores += temperature * _compute_gumbel_noise(tokens, first_key, second_key)
            best_tokens = tl.where(scores > best_scores, tokens, best_tokens)
            best_scores = tl.maximum(best_scores, scores)
        max_logit = tl.max(lane_max, 0)
        is_valid = tl.abs(max_logit) < _INFINITY
        sampled_token = tl.min(tl.where(best_scores == tl.max(best_scores, 0), best_tokens, SIZE), 0)
        sampled_token = tl.where(is_valid, sampled_token, _NO_TOKEN)

        is_searching = is_valid & is_truncated
        if is_searching:
            rejected = tl.load(logits + sampled_token)
            total_mass, mass_above = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            for start in range(0, SIZE, BLOCK):
                values = _load_allowed(logits, mask, start + tl.arange(0, BLOCK), threshold, SIZE)
                mass = tl.exp((values - max_logit) / truncation_temperature)
                total_mass += mass
                mass_above += tl.where(values > rejected, mass, 0.0)
            is_past_top_p = (top_p < 1) & (tl.sum(mass_above, 0) >= top_p * tl.sum(total_mass, 0))
            is_searching = (rejected < max_logit) & (
                is_past_top_p | ((rejected - max_logit) / truncation_temperature < log_min_p)
            )
    tl.store(sampled_tokens + row, sampled_token)


@triton.jit
def _load_allowed(
    logits: tl.tensor, mask: tl.tensor, tokens: tl.tensor, threshold: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The logits, with -inf for what is masked and +inf for NaN, which a maximum would skip."""
    words = tl.load(mask + (tokens >> 5), mask=tokens < SIZE, other=0)
    values = tl.load(logits + tokens, mask=tokens < SIZE, other=0.0)
    values = tl.where(values == values, values, _INFINITY)
    return tl.where(((words >> (tokens & 31)) & 1 != 0) & ~(values < threshold), values, -_INFINITY)


@triton.jit
def _compute_gumbel_noise(tokens: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _mix_bits(_mix_bits(tokens.to(tl.uint32) ^ first_key) ^ second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _MAX_UNIFORM)
    # -log(1 - uniform), by its series where the subtraction would lose the digits that decide the argmax
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)
