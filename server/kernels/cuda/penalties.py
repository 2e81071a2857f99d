"""Repetition, presence and frequency penalties, and logit bias."""

import triton
import triton.language as tl
from torch import Tensor

from server.kernels.interface import PenaltyMetadata

_BLOCK = 2048


def apply_penalties(logits: Tensor, metadata: PenaltyMetadata) -> None:
    size = logits.shape[1]
    arguments = (getattr(metadata, name) for name in metadata.__match_args__)
    _apply_penalties[(len(metadata.rows), triton.cdiv(size, _BLOCK))](logits, *arguments, size, _BLOCK)


@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    token_counts: tl.tensor,
    biases: tl.tensor,
    draft_tokens: tl.tensor,
    rows: tl.tensor,
    count_rows: tl.tensor,
    bias_rows: tl.tensor,
    draft_offsets: tl.tensor,
    repetition_penalties: tl.tensor,
    presence_penalties: tl.tensor,
    frequency_penalties: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = tokens < SIZE
    row, count_row, bias_row = tl.load(rows + index), tl.load(count_rows + index), tl.load(bias_rows + index)
    pointers = logits + row.to(tl.int64) * SIZE + tokens
    values = tl.load(pointers, mask=in_row, other=0.0)
    if count_row >= 0:
        counts = tl.load(token_counts + count_row.to(tl.int64) * SIZE + tokens, mask=in_row, other=0)
        for draft_row in range(row - tl.load(draft_offsets + index), row):
            counts += tl.where(tokens == tl.load(draft_tokens + draft_row), 2, 0)
        penalty = tl.where(counts > 0, tl.load(repetition_penalties + index), 1.0)
        values = tl.where(values > 0, values / penalty, values * penalty)
        values -= tl.load(frequency_penalties + index) * (counts >> 1)
        values -= tl.where(counts > 1, tl.load(presence_penalties + index), 0.0)
    if bias_row >= 0:
        values += tl.load(biases + bias_row.to(tl.int64) * SIZE + tokens, mask=in_row, other=0.0)
    tl.store(pointers, values, mask=in_row)
