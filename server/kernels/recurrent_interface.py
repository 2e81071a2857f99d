"""The argument types of the kernels for recurrent layers. Imports no torch, so the scheduler can use it.

A sequence's state is stored only at page boundaries that can no longer be rolled back. Its history, a ring
buffer indexed by position, holds the layer's inputs since then, and each forward pass replays them. Rejected
tokens thus need no rollback, and every stored state can serve as a prefix cache checkpoint.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from server.kernels.interface import PAGE_TOKENS, Array

MAX_UNCOMMITTED_TOKENS = 2 * PAGE_TOKENS  # from a chunk's `commit_position` to its end
L2_NORM_EPSILON = 1e-6


class RecurrentChunk(NamedTuple):
    """The columns of `RecurrentMetadata.chunks`."""

    first_token: int
    start: int  # the position of the first token
    end: int  # equals `start` for padding
    source: int  # the index of the state and history to read
    source_position: int  # the tokens that the source state covers; at 0 it is zero, and is not read
    target: int  # the index to write. If it is not `source`, then other chunks may read `source` too
    commit_position: int  # the tokens that the target state must cover


CHUNK_FIELD_COUNT = len(RecurrentChunk._fields)


@dataclass(frozen=True, slots=True)
class RecurrentMetadata:
    """Arrays are int32."""

    chunks: Array  # [sequences, CHUNK_FIELD_COUNT]
    chunk_indices: Array  # [tokens]: into `chunks`, or -1 for padding


class RecurrentCache(NamedTuple):
    """One layer's tensors. Unwritten entries may hold NaN."""

    history: Array  # [states, MAX_UNCOMMITTED_TOKENS + lookback, width]
    states: Array  # float32 [states, heads, key_size, value_size]; a backend may permute a head's elements


@dataclass(frozen=True, slots=True)
class ScanConfig:
    """Gated DeltaNet (arXiv 2412.06464), or without `has_delta_rule` Mamba2 (arXiv 2405.21060).

    Mamba2's C, B and x are the queries, keys and values. An input row has the convolution's channels, then
    each head's time step, then with `has_delta_rule` each head's beta.
    """

    head_count: int
    key_head_count: int
    key_size: int
    value_size: int  # a multiple of 16
    has_delta_rule: bool
    max_beta: float = 1.0
    min_time_step: float = 0.0
    max_time_step: float = math.inf

    @property
    def channel_count(self) -> int:
        return 2 * self.key_head_count * self.key_size + self.head_count * self.value_size

    @property
    def input_width(self) -> int:
        return self.channel_count + self.head_count * (1 + self.has_delta_rule)

    @property
    def channel_offsets(self) -> tuple[int, int, int]:
        """Of the queries, keys and values, which each architecture has in its own order."""
        key_width, value_width = self.key_head_count * self.key_size, self.head_count * self.value_size
        return (
            (0, key_width, 2 * key_width)
            if self.has_delta_rule
            else (value_width + key_width, value_width, 0)
        )


@dataclass(frozen=True, slots=True)
class GatedNormConfig:
    group_size: int  # the number of columns that are normalised together; 0: no norm
    epsilon: float
    gates_before_norm: bool
    has_sigmoid_gate: bool  # else SiLU
