"""Repetition, presence and frequency penalties, and logit bias."""

import torch
from torch import Tensor

from server.kernels.interface import PenaltyMetadata


def apply_penalties(logits: Tensor, metadata: PenaltyMetadata) -> None:
    """Changes float32 logits in place.

    The repetition penalty counts the prompt, as in transformers. The presence and frequency penalties count
    only the output, as in OpenAI's API.
    """
    for index, row in enumerate(metadata.rows.tolist()):
        if (count_row := metadata.count_rows[index]) >= 0:
            draft = metadata.draft_tokens[row - int(metadata.draft_offsets[index]) : row]
            counts = metadata.token_counts[count_row] + 2 * draft.bincount(minlength=logits.shape[1])
            penalty = torch.where(counts > 0, metadata.repetition_penalties[index], 1)
            logits[row] = torch.where(logits[row] > 0, logits[row] / penalty, logits[row] * penalty)
            logits[row] -= metadata.frequency_penalties[index] * (counts >> 1)
            logits[row] -= metadata.presence_penalties[index] * (counts > 1)
        if (bias_row := metadata.bias_rows[index]) >= 0:
            logits[row] += metadata.biases[bias_row]
