"""Selects the keys that each token reads in sparse attention."""

import numba
import numpy as np
import torch

from server.kernels.cpu.simd import BLOCK_COLUMNS, BLOCK_ROWS, multiply_block, parallel, serial, take_task
from server.kernels.interface import AttentionMetadata, IndexerConfig


def select_positions(
    query: np.ndarray, block_keys: np.ndarray, config: IndexerConfig, metadata: AttentionMetadata
) -> np.ndarray:
    selected = np.full((len(query), config.selection_width), -1, np.int32)
    indices = metadata.positions, metadata.tiles, metadata.page_tables
    options = config.block_tokens, config.selected_block_count
    _select_positions(query, block_keys, selected, *indices, *options, torch.get_num_threads())
    return selected


@parallel
def _select_positions(
    query: np.ndarray,
    block_keys: np.ndarray,
    selected: np.ndarray,
    positions: np.ndarray,
    tiles: np.ndarray,
    page_tables: np.ndarray,
    block_tokens: int,
    selected_block_count: int,
    thread_count: int,
) -> None:
    next_task = np.zeros(1, np.int64)
    for _ in numba.prange(thread_count):
        while True:
            tile = take_task(next_task)
            if tile >= len(tiles):
                break
            for token in range(tiles[tile, 0], tiles[tile, 0] + tiles[tile, 1]):
                end = positions[token] + 1
                scores = np.zeros(end // block_tokens, np.float32)
                if len(scores) > selected_block_count:
                    _score_blocks(query[token], block_keys, page_tables[tiles[tile, 2] :], scores)
                _write_top_blocks(scores, selected[token], end, block_tokens, selected_block_count)


@serial
def _score_blocks(
    query: np.ndarray, block_keys: np.ndarray, page_table: np.ndarray, scores: np.ndarray
) -> None:
    (head_count, size), page_blocks = query.shape, block_keys.shape[1]
    transposed_query = np.zeros((-(-head_count // BLOCK_COLUMNS), size, BLOCK_COLUMNS), np.float32)
    for head in range(head_count):
        for column in range(size):
            transposed_query[head // BLOCK_COLUMNS, column, head % BLOCK_COLUMNS] = query[head, column]
    products = np.empty((BLOCK_ROWS, BLOCK_COLUMNS), np.float32)
    target, block = (products, 0, BLOCK_COLUMNS), 0
    while block < len(scores):
        table_index, offset = divmod(block, page_blocks)
        row_count = min(BLOCK_ROWS, page_blocks - offset, len(scores) - block)
        keys = (block_keys, (page_table[table_index] * page_blocks + offset) * size, size)
        for first_head in range(0, head_count, BLOCK_COLUMNS):
            heads = (transposed_query, first_head * size, BLOCK_COLUMNS)
            multiply_block(BLOCK_ROWS, row_count, size, keys, heads, 0, target, False)
            for row in range(row_count):
                for column in range(BLOCK_COLUMNS):
                    scores[block + row] += (
                        products[row, column] if products[row, column] > 0 else np.float32(0)
                    )
        block += row_count


@serial
def _write_top_blocks(
    scores: np.ndarray, selected: np.ndarray, end: int, block_tokens: int, selected_block_count: int
) -> None:
    """Finds the lowest selected score bit by bit: non-negative floats have the order of their bits."""
    bits, threshold = scores.view(np.int32), 0
    for bit in range(30, -1, -1):
        if _count_at_least(bits, threshold | 1 << bit) >= selected_block_count:
            threshold |= 1 << bit
    tie_budget, count = selected_block_count - _count_at_least(bits, threshold + 1), 0
    for block in range(len(bits) + 1):
        is_tie = block < len(bits) and bits[block] == threshold
        tie_budget -= is_tie
        if block == len(bits) or bits[block] > threshold or (is_tie and tie_budget >= 0):
            for position in range(block * block_tokens, min((block + 1) * block_tokens, end)):
                selected[count] = position
                count += 1


@serial
def _count_at_least(values: np.ndarray, threshold: int) -> int:
    count = 0
    for index in range(len(values)):
        count += values[index] >= threshold
    return count
