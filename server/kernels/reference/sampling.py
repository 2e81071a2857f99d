"""Sampling from masked logits.

The token is the argmax of logit / temperature plus Gumbel noise, which is a sample of the softmax. The noise
is a hash of the row's key and the token, so every backend samples the same token in any batch.
"""

import torch
from torch import Tensor

from server.kernels.interface import NO_TOKEN, SamplingMetadata

# The multipliers of MurmurHash3's 32-bit finaliser.
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
MAX_UNIFORM = 1 - 2**-24  # the last float32 under 1, which keeps the noise finite
_LOW_BITS = 0xFFFFFFFF


def apply_masks(logits: Tensor, masks: Tensor) -> Tensor:
    """A copy of the logits with -inf where the bit in the row's mask is clear."""
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    bits = (masks.view(torch.uint8)[:, :, None] >> shifts) & 1
    return torch.where(bits.flatten(1)[:, : logits.shape[1]].view(torch.bool), logits, -torch.inf)


def compute_top_k_thresholds(
    logits: Tensor, metadata: SamplingMetadata, rows: Tensor, top_ks: Tensor, max_top_k: int
) -> None:
    """Sets `metadata.top_k_thresholds` of each of `rows` to its k-th largest masked logit."""
    masks = metadata.masks.index_select(0, metadata.mask_rows.index_select(0, rows))
    top_logits = apply_masks(logits.index_select(0, rows), masks).topk(max_top_k).values
    metadata.top_k_thresholds.index_copy_(0, rows, top_logits.gather(1, top_ks[:, None] - 1)[:, 0])


def sample_tokens(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """One int32 token for each row of float32 logits. Tokens that tie at a cut-off are all kept."""
    logits = apply_masks(logits, metadata.masks[metadata.mask_rows])
    logits = logits.masked_fill(logits < metadata.top_k_thresholds[:, None], -torch.inf)
    max_logit = logits.amax(1, keepdim=True)
    greedy = metadata.temperatures[:, None] == 0
    scaled = (logits - max_logit) / metadata.truncation_temperatures[:, None]

    ordered = scaled.sort(descending=True).values
    probabilities = ordered.softmax(1)
    top_ps = metadata.top_ps[:, None]
    in_nucleus = (probabilities.cumsum(1) - probabilities < top_ps) | (top_ps >= 1) | (ordered == 0)
    min_logit = ordered.masked_fill(~in_nucleus, 0).amin(1).maximum(metadata.log_min_ps)

    scores = (logits - max_logit) / metadata.temperatures[:, None].masked_fill(greedy, 1)
    scores += _compute_gumbel_noise(metadata, logits.shape[1]).masked_fill(greedy, 0)
    tokens = scores.masked_fill(scaled < min_logit[:, None], -torch.inf).argmax(1)
    return tokens.masked_fill(~max_logit[:, 0].isfinite(), NO_TOKEN).int()


def _compute_gumbel_noise(metadata: SamplingMetadata, size: int) -> Tensor:
    first_key, second_key = (
        torch.stack([metadata.first_keys, metadata.second_keys]).long()[:, :, None] & _LOW_BITS
    )
    bits = _mix_bits(_mix_bits(torch.arange(size, device=first_key.device) ^ first_key) ^ second_key)
    # Sampled tokens come from the small uniforms, where float32 keeps all 32 bits.
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=MAX_UNIFORM)
    return -torch.log(-torch.log1p(-uniform))


def _mix_bits(bits: Tensor) -> Tensor:
    bits = (bits ^ bits >> 16) * FIRST_MULTIPLIER & _LOW_BITS
    bits = (bits ^ bits >> 13) * SECOND_MULTIPLIER & _LOW_BITS
    return bits ^ bits >> 16
