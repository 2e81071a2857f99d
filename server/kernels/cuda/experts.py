"""The matmuls of a mixture of experts. Launch sizes depend only on shapes, so CUDA graphs capture them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.kernels.reference.experts import sum_expert_outputs

__all__ = ["PackedExperts", "group_by_expert", "sum_expert_outputs"]

_ROUTE_BLOCK = 1024


def group_by_expert(expert_ids: Tensor, expert_count: int) -> tuple[Tensor, Tensor]:
    """Returns the routes sorted by expert, and each expert's first index in them, then the route count."""
    sorted_routes = expert_ids.new_empty(expert_ids.numel(), dtype=torch.int32)
    starts = expert_ids.new_empty(expert_count + 1, dtype=torch.int32)
    _sort_routes[(expert_count + 1,)](
        expert_ids, sorted_routes, starts, expert_ids.numel(), BLOCK=_ROUTE_BLOCK
    )
    return sorted_routes, starts


class PackedExperts:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = None if bias is None else bias.contiguous()

    def __call__(self, inputs: Tensor, groups: tuple[Tensor, Tensor]) -> Tensor:
        sorted_routes, starts = groups
        (expert_count, width, depth), route_count = self._weight.shape, len(sorted_routes)
        output = inputs.new_empty((route_count, width))
        # With few rows for each expert the matmul is memory-bound, and more programs hide more latency.
        block_rows, block_columns, depth_bytes = (
            (16, 64, 256) if route_count <= 16 * expert_count else (64, 128, 128)
        )
        # Each chosen expert has at most one partial tile.
        max_tile_count = min(route_count, route_count // block_rows + expert_count)
        _grouped_matmul[(max_tile_count * triton.cdiv(width, block_columns),)](
            *(inputs, self._weight, self._bias, output, sorted_routes, starts),
            ROUTES_PER_INPUT=route_count // len(inputs),
            EXPERT_COUNT=expert_count,
            WIDTH=width,
            DEPTH=depth,
            EXPERT_STRIDE=self._weight.stride(0),
            COLUMN_STRIDE=self._weight.stride(1),
            DEPTH_STRIDE=self._weight.stride(2),
            BLOCK_EXPERTS=triton.next_power_of_2(expert_count),
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            BLOCK_DEPTH=depth_bytes // inputs.element_size(),
            num_stages=3,
        )
        return output


@triton.jit(do_not_specialize=["route_count"])
def _sort_routes(
    expert_ids: tl.tensor, sorted_routes: tl.tensor, starts: tl.tensor, route_count: int, BLOCK: tl.constexpr
) -> None:
    """A counting sort, with one program for each expert."""
    expert = tl.program_id(0)
    position = tl.zeros((), tl.int32)
    for first in range(0, route_count, BLOCK):
        routes = first + tl.arange(0, BLOCK)
        ids = tl.load(expert_ids + routes, mask=routes < route_count, other=expert)
        position += tl.sum((ids < expert).to(tl.int32), 0)
    tl.store(starts + expert, position)
    for first in range(0, route_count, BLOCK):
        routes = first + tl.arange(0, BLOCK)
        is_match = tl.load(expert_ids + routes, mask=routes < route_count, other=-1) == expert
        matches = is_match.to(tl.int32)
        tl.store(sorted_routes + position + tl.cumsum(matches, 0) - 1, routes, mask=is_match)
        position += tl.sum(matches, 0)


@triton.jit
def _grouped_matmul(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    sorted_routes: tl.tensor,
    starts: tl.tensor,
    ROUTES_PER_INPUT: tl.constexpr,
    EXPERT_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """A tile is up to BLOCK_ROWS routes of one expert. Consecutive programs share a tile's input rows."""
    column_block_count = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile, column_block = tl.program_id(0) // column_block_count, tl.program_id(0) % column_block_count
    experts = tl.arange(0, BLOCK_EXPERTS)
    first_rows = tl.load(starts + experts, mask=experts < EXPERT_COUNT, other=0)
    end_rows = tl.load(starts + experts + 1, mask=experts < EXPERT_COUNT, other=0)
    tile_counts = (end_rows - first_rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERT_COUNT:
        return
    tile_in_expert = tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
    rows = tl.load(starts + expert) + tile_in_expert * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_row = rows < tl.load(starts + expert + 1)
    routes = tl.load(sorted_routes + rows, mask=is_row, other=0).to(tl.int64)
    columns = column_block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_column = columns < WIDTH
    depths = tl.arange(0, BLOCK_DEPTH)

    left = inputs + (routes // ROUTES_PER_INPUT)[:, None] * DEPTH + depths[None, :]
    right = weight + expert.to(tl.int64) * EXPERT_STRIDE
    right += depths[:, None] * DEPTH_STRIDE + columns[None, :] * COLUMN_STRIDE
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        in_depth = depths < DEPTH - start
        left_block = tl.load(left, mask=is_row[:, None] & in_depth[None, :], other=0.0)
        right_block = tl.load(right, mask=in_depth[:, None] & is_column[None, :], other=0.0)
        accumulator = tl.dot(left_block, right_block, accumulator, input_precision="ieee")
        left += BLOCK_DEPTH
        right += BLOCK_DEPTH * DEPTH_STRIDE
    if bias is not None:
        accumulator += tl.load(bias + expert * WIDTH + columns, mask=is_column, other=0.0)[None, :]
    target = output + routes[:, None] * WIDTH + columns[None, :]
    tl.store(target, accumulator, mask=is_row[:, None] & is_column[None, :])
