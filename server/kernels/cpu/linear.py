"""Float32 matmuls on a CPU, with the weights packed once in the order in which they are read.

A forward pass over a few tokens is bound by memory bandwidth. Most checkpoints hold bfloat16, so such weights
stay in 16 bits and are widened in registers, which halves the time and is lossless.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from server.kernels.cpu.simd import (
    BLOCK_COLUMNS,
    DEEP_BLOCK_ROWS,
    WEIGHT_PREFETCH_WORDS,
    multiply_block,
    parallel,
    take_task,
)
from server.kernels.cpu.weight_memory import WeightAllocator

_INPUT_BYTES = 256 * 1024  # of the input rows that stay in the L2 cache while all weights are read
_MAX_MEMORY_BOUND_ROWS = 24
_CHUNKS_PER_THREAD = 16  # chunks of panels, in one row group that is compute-bound
_PAIR_COUNT = BLOCK_COLUMNS // 2
_PACK_DEPTH = 256  # inputs of a panel that are packed at a time, so that the strided stores hit the L1 cache
_ALLOCATOR = WeightAllocator()


class PackedLinear:
    def __init__(self, weight: Tensor | Sequence[Tensor], bias: Tensor | None) -> None:
        parts = [weight] if isinstance(weight, Tensor) else list(weight)
        self._width = sum(map(len, parts))
        if any(len(part) % BLOCK_COLUMNS for part in parts[:-1]):
            parts = [torch.cat(parts)]
        self._bias = None if bias is None else bias.numpy()
        self._panels = pack_weights(parts)
        self._group_rows = count_group_rows(parts[0].shape[1])
        self._thread_count = torch.get_num_threads()
        self._all_rows = np.zeros(len(self._panels), np.int64)

    def __call__(self, inputs: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """With a bitmask for each row, only the outputs whose bits are set are computed."""
        shape = (len(inputs), len(self._panels) * BLOCK_COLUMNS)
        if masks is None:
            output = np.empty(shape, np.float32)
            _matmul(inputs, self._panels, self._all_rows, output, self._group_rows, self._thread_count)
        else:
            # Rows are sorted by their count of needed panels, and each panel starts at its first needed row.
            is_needed = masks.view(np.uint16)[:, : len(self._panels)] != 0
            order = is_needed.sum(1).argsort()
            first_rows = np.where(is_needed.any(0), is_needed[order].argmax(0), len(inputs))
            output = np.zeros(shape, np.float32)
            _matmul(inputs[order], self._panels, first_rows, output, self._group_rows, self._thread_count)
            output = output[order.argsort()]
        if self._width % BLOCK_COLUMNS:
            output = output[:, : self._width].copy()
        if self._bias is not None:
            output += self._bias
        return output


def pack_weights(weights: Sequence[Tensor]) -> np.ndarray:
    """[panels, inputs, columns], as `multiply_block` reads them. Each weight starts a new panel.

    Each weight is [outputs, inputs], with any floating-point dtype and any strides.
    """
    is_bfloat16 = all(
        weight.dtype == torch.bfloat16 or torch.equal(weight.bfloat16().to(weight.dtype), weight)
        for weight in weights
    )
    ends = np.cumsum([-(-len(weight) // BLOCK_COLUMNS) for weight in weights])
    depth = weights[0].shape[1]
    panel_width, dtype = (_PAIR_COUNT, np.int32) if is_bfloat16 else (BLOCK_COLUMNS, np.float32)
    panels = _ALLOCATOR.allocate_array((ends[-1], depth, panel_width), dtype)
    for weight, target in zip(weights, np.split(panels, ends[:-1]), strict=True):
        if is_bfloat16:
            _pack_bfloat16(weight.bfloat16().view(torch.uint16).numpy(), target)
        else:
            padded = functional.pad(weight, (0, 0, 0, -len(weight) % BLOCK_COLUMNS))
            torch.from_numpy(target).copy_(padded.reshape(-1, BLOCK_COLUMNS, depth).mT)
    return panels


def count_group_rows(depth: int) -> int:
    """The input rows that are multiplied by all panels before the next rows are read."""
    return max(_INPUT_BYTES // (4 * depth * DEEP_BLOCK_ROWS), 4) * DEEP_BLOCK_ROWS


@parallel
def _pack_bfloat16(bits: np.ndarray, panels: np.ndarray) -> None:
    last_row, depth = len(bits) - 1, bits.shape[1]  # the last row also fills the last panel's padding
    for panel in prange(len(panels)):
        for start in range(0, depth, _PACK_DEPTH):
            target = panels[panel, start : start + _PACK_DEPTH]
            for pair in range(_PAIR_COUNT):
                row: Any = np.int64(panel) * BLOCK_COLUMNS + pair
                low, high = bits[min(row, last_row), start:], bits[min(row + _PAIR_COUNT, last_row), start:]
                for index in range(len(target)):
                    target[index, pair] = np.int32(low[index]) | np.int32(high[index]) << 16


@parallel
def _matmul(
    inputs: np.ndarray,
    panels: np.ndarray,
    first_rows: np.ndarray,
    output: np.ndarray,
    group_rows: int,
    thread_count: int,
) -> None:
    row_count, width = output.shape
    _, depth, panel_width = panels.shape
    # With few rows the matmul is memory-bound, and long chunks prefetch best.
    chunk_size = -(
        -len(panels)
        // (thread_count if row_count <= _MAX_MEMORY_BOUND_ROWS else thread_count * _CHUNKS_PER_THREAD)
    )
    chunk_count = -(-len(panels) // chunk_size)
    next_task = np.zeros(1, np.int64)
    for _ in prange(thread_count):
        group, chunk = divmod(take_task(next_task), chunk_count)
        while group * group_rows < row_count:
            end_row = min((group + 1) * group_rows, row_count)
            for panel in range(chunk * chunk_size, min((chunk + 1) * chunk_size, len(panels))):
                for row in range(max(group * group_rows, first_rows[panel]), end_row, DEEP_BLOCK_ROWS):
                    multiply_block(
                        DEEP_BLOCK_ROWS,
                        end_row - row,
                        depth,
                        (inputs, row * depth, depth),
                        (panels, panel * depth * panel_width, panel_width),
                        WEIGHT_PREFETCH_WORDS,
                        (output, row * width + panel * BLOCK_COLUMNS, width),
                        False,
                    )
            group, chunk = divmod(take_task(next_task), chunk_count)
