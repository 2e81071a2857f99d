"""The matmuls of a mixture of experts. Only the chosen experts' packed weights are read."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from server.kernels.cpu.linear import count_group_rows, pack_weights
from server.kernels.cpu.simd import (
    BLOCK_COLUMNS,
    DEEP_BLOCK_ROWS,
    WEIGHT_PREFETCH_WORDS,
    multiply_block,
    parallel,
    serial,
    take_task,
)

_MIN_TASKS_PER_THREAD = 4


@serial
def group_by_expert(expert_ids: np.ndarray, expert_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each route's index when sorted by expert, and each expert's first index, then the count."""
    route_experts = expert_ids.ravel()
    starts = np.zeros(expert_count + 1, np.int64)
    sorted_indices = np.empty(len(route_experts), np.int64)
    for route, expert in enumerate(route_experts):
        if not 0 <= expert < expert_count:
            raise IndexError("expert_ids must be less than expert_count, and not negative")
        sorted_indices[route] = starts[expert + 1]
        starts[expert + 1] += 1
    for expert in range(expert_count):
        starts[expert + 1] += starts[expert]
    for route, expert in enumerate(route_experts):
        sorted_indices[route] += starts[expert]
    return sorted_indices, starts


class PackedExperts:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._panels = pack_weights(weight.unbind())
        self._bias = np.zeros(weight.shape[:2], np.float32) if bias is None else bias.contiguous().numpy()
        self._has_bias = bias is not None
        self._tile_rows = count_group_rows(weight.shape[2])
        self._thread_count = torch.get_num_threads()

    def __call__(self, inputs: np.ndarray, groups: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return _multiply_routes(
            inputs, *groups, self._panels, self._bias, self._has_bias, self._tile_rows, self._thread_count
        )


@serial
def sum_expert_outputs(outputs: np.ndarray, route_weights: np.ndarray) -> np.ndarray:
    token_count, top_k = route_weights.shape
    result = np.zeros((token_count, outputs.shape[1]), np.float32)
    for token in range(token_count):
        for choice in range(top_k):
            weight = route_weights[token, choice]
            for column in range(outputs.shape[1]):
                result[token, column] += weight * outputs[token * top_k + choice, column]
    return result


@serial
def _multiply_routes(
    inputs: np.ndarray,
    sorted_indices: np.ndarray,
    starts: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    has_bias: bool,
    tile_rows: int,
    thread_count: int,
) -> np.ndarray:
    (expert_count, width), route_count, depth = bias.shape, len(sorted_indices), inputs.shape[1]
    sorted_inputs = np.empty((route_count, depth), np.float32)
    for route in range(route_count):
        source, target = inputs[route // (route_count // len(inputs))], sorted_inputs[sorted_indices[route]]
        for column in range(depth):
            target[column] = source[column]

    tiles, tile_count = np.empty((route_count, 3), np.int64), 0  # expert, first row, end row
    for expert in range(expert_count):
        for row in range(starts[expert], starts[expert + 1], tile_rows):
            tiles[tile_count] = expert, row, min(row + tile_rows, starts[expert + 1])
            tile_count += 1
    sorted_output = np.empty((route_count, len(panels) // expert_count * BLOCK_COLUMNS), np.float32)
    _grouped_matmul(sorted_inputs, panels, tiles[:tile_count], sorted_output, thread_count)

    if has_bias:
        for expert in range(expert_count):
            for row in range(starts[expert], starts[expert + 1]):
                for column in range(width):
                    sorted_output[row, column] += bias[expert, column]
    output = np.empty((route_count, width), np.float32)
    for route in range(route_count):
        source = sorted_output[sorted_indices[route]]
        for column in range(width):
            output[route, column] = source[column]
    return output


@parallel
def _grouped_matmul(
    inputs: np.ndarray, panels: np.ndarray, tiles: np.ndarray, output: np.ndarray, thread_count: int
) -> None:
    width = output.shape[1]
    panel_count = width // BLOCK_COLUMNS  # of one expert
    _, depth, panel_width = panels.shape
    chunk_count = -(-thread_count * _MIN_TASKS_PER_THREAD // max(len(tiles), 1))
    next_task = np.zeros(1, np.int64)
    for _ in prange(thread_count):
        tile, chunk = divmod(take_task(next_task), chunk_count)
        while tile < len(tiles):
            expert, first_row, end_row = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
            for panel in range(chunk * panel_count // chunk_count, (chunk + 1) * panel_count // chunk_count):
                for row in range(first_row, end_row, DEEP_BLOCK_ROWS):
                    multiply_block(
                        DEEP_BLOCK_ROWS,
                        end_row - row,
                        depth,
                        (inputs, row * depth, depth),
                        (panels, (expert * panel_count + panel) * depth * panel_width, panel_width),
                        WEIGHT_PREFETCH_WORDS,
                        (output, row * width + panel * BLOCK_COLUMNS, width),
                        False,
                    )
            tile, chunk = divmod(take_task(next_task), chunk_count)
