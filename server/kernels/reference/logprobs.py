"""Logprobs of masked logits."""

import torch
from torch import Tensor

from server.kernels.interface import NO_TOKEN
from server.kernels.reference.sampling import apply_masks


def compute_logprobs(
    logits: Tensor, masks: Tensor, mask_rows: Tensor, tokens: Tensor, rows: Tensor, top_count: int
) -> list[Tensor]:
    """`mask_rows` and `tokens` have an entry for each row of `logits`, and the results for each of `rows`.

    Returns the logprob of the row's token, its top tokens, their logprobs in descending order, and the
    argmax of its unmasked logits if the mask excludes that, or else NO_TOKEN.
    """
    unmasked = logits.index_select(0, rows)
    masked = apply_masks(unmasked, masks.index_select(0, mask_rows.index_select(0, rows)))
    logprobs = masked.log_softmax(1)
    token_logprobs = logprobs.gather(1, tokens.index_select(0, rows).clamp(min=0).long()[:, None])[:, 0]
    top = logprobs.topk(top_count)
    argmax = unmasked.argmax(1)
    is_excluded = masked.gather(1, argmax[:, None])[:, 0] == -torch.inf
    return [token_logprobs, top.indices, top.values, torch.where(is_excluded, argmax, NO_TOKEN)]
