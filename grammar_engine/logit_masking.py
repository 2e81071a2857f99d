"""Applies bitmasks to torch logits.

Options such as `min_new_tokens` may exclude every token that a grammar allows. The grammar takes
precedence: in such a row, its tokens get the logit 0.
"""

import numba
import numpy as np
import torch


def mask_scores(scores: torch.Tensor, bitmasks: np.ndarray) -> torch.Tensor:
    """Returns a copy with -inf where a bit is clear. Each bitmask has a bit for every logit of its row."""
    if len(scores) != len(bitmasks):
        raise ValueError(f"scores has {len(scores)} rows, expected {len(bitmasks)}, one per sequence")
    if scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad:
        masked = torch.empty(scores.shape, dtype=torch.float32, device="cpu")
        _mask_rows(scores.contiguous().numpy(), bitmasks, masked.numpy())
        return masked
    bits = np.unpackbits(bitmasks.view(np.uint8), axis=1, count=scores.shape[1], bitorder="little")
    allowed = torch.from_numpy(bits.view(bool)).to(scores.device)
    masked = torch.where(allowed, scores, -torch.inf)
    return masked.masked_fill(allowed & masked.amax(dim=1, keepdim=True).isneginf(), 0)


@numba.njit(cache=True, nogil=True)
def _mask_rows(scores: np.ndarray, bitmasks: np.ndarray, masked: np.ndarray) -> None:
    for row in range(len(scores)):
        if not _mask_row(scores[row], bitmasks[row], masked[row]):
            _mask_row(np.zeros_like(scores[row]), bitmasks[row], masked[row])


@numba.njit(cache=True)
def _mask_row(scores: np.ndarray, bitmask: np.ndarray, masked: np.ndarray) -> bool:
    """Returns whether any logit is above -inf."""
    forbidden, has_token = np.float32(-np.inf), False
    for word in range((len(scores) + 31) // 32):
        source, target = scores[32 * word : 32 * word + 32], masked[32 * word : 32 * word + 32]
        bits = bitmask[word]
        for bit in range(len(source)):
            score = source[bit] if bits >> bit & 1 else forbidden
            target[bit] = score
            has_token |= score != forbidden
    return has_token
