"""Causal attention over a paged cache.

A page's keys are stored transposed, as [head_size, PAGE_TOKENS], so that scores and outputs are both
block matmuls that read the cache in place. Latent keys are also values, so they are stored as values are.
"""

import numba
import numpy as np
import torch

from server.kernels.cpu.simd import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    exp,
    maximum,
    multiply_block,
    parallel,
    serial,
    take_task,
)
from server.kernels.interface import PAGE_TOKENS, AttentionConfig, AttentionMetadata, LayerCache

assert PAGE_TOKENS == BLOCK_COLUMNS

# Absent options are empty arrays, so that numba compiles one variant.
_NO_SINKS = np.empty(0, np.float32)
_NO_SELECTION = np.empty((0, 0), np.int32)


def paged_attention(
    query: np.ndarray,
    key: np.ndarray | None,
    value: np.ndarray | None,
    cache: LayerCache,
    config: AttentionConfig,
    metadata: AttentionMetadata,
    sinks: np.ndarray | None = None,
    selected_positions: np.ndarray | None = None,
) -> np.ndarray:
    keys, values = cache[0], cache[-1]
    if key is not None and config.is_latent:
        keys[metadata.cache_indices // PAGE_TOKENS, :, metadata.cache_indices % PAGE_TOKENS] = key
    elif key is not None:
        _store_kv(key, value, keys, values, metadata.cache_indices)
    output = np.empty((len(query), config.head_count, config.value_size), np.float32)
    _paged_attention(
        query,
        keys,
        values,
        output,
        metadata.positions,
        metadata.tiles,
        metadata.page_tables,
        _NO_SINKS if sinks is None else sinks,
        _NO_SELECTION if selected_positions is None else selected_positions,
        config.scale,
        config.softcap,
        config.window,
        config.is_chunked,
        config.is_latent,
        torch.get_num_threads(),
    )
    return output


@parallel
def _store_kv(
    key: np.ndarray, value: np.ndarray, keys: np.ndarray, values: np.ndarray, cache_indices: np.ndarray
) -> None:
    token_count, kv_head_count, head_size = key.shape
    transposed_keys = keys.reshape(len(keys), kv_head_count, head_size, PAGE_TOKENS)
    for token in numba.prange(token_count):
        page, offset = divmod(cache_indices[token], PAGE_TOKENS)
        for head in range(kv_head_count):
            for column in range(head_size):
                transposed_keys[page, head, column, offset] = key[token, head, column]
            for column in range(value.shape[2]):
                values[page, head, offset, column] = value[token, head, column]


@parallel
def _paged_attention(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    positions: np.ndarray,
    tiles: np.ndarray,
    page_tables: np.ndarray,
    sinks: np.ndarray,
    selected_positions: np.ndarray,
    scale: float,
    softcap: float,
    window: int,
    is_chunked: bool,
    is_latent: bool,
    thread_count: int,
) -> None:
    head_count = query.shape[1]
    # A task is the heads that share keys. All latent heads do, so they are divided to use several threads.
    task_head_count = BLOCK_COLUMNS if is_latent else head_count // keys.shape[1]
    next_task = np.zeros(1, np.int64)
    for _ in numba.prange(thread_count):
        while True:
            # Head by head, so that its keys stay in the processor's cache.
            head_block, tile = divmod(take_task(next_task), len(tiles))
            first_head = head_block * task_head_count
            if first_head >= head_count:
                break
            start, end = tiles[tile, 0], tiles[tile, 0] + tiles[tile, 1]
            if start < end:
                _compute_tile_attention(
                    query[start:end],
                    keys,
                    values,
                    output[start:end],
                    positions[start],
                    page_tables[tiles[tile, 2] :],
                    sinks,
                    selected_positions[start:end],
                    first_head,
                    min(task_head_count, head_count - first_head),
                    scale,
                    softcap,
                    window,
                    is_chunked,
                    is_latent,
                )


@serial
def _compute_tile_attention(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    first_position: int,
    page_table: np.ndarray,
    sinks: np.ndarray,
    selected_positions: np.ndarray,
    first_head: int,
    head_count: int,
    scale: float,
    softcap: float,
    window: int,
    is_chunked: bool,
    is_latent: bool,
) -> None:
    token_count, head_size, kv_head_count = len(query), query.shape[2], keys.shape[1]
    kv_head = first_head * kv_head_count // query.shape[1]
    row_count = token_count * head_count  # a row is one head of one token
    key_end = first_position + token_count
    first_page = _get_window_start(first_position, window, is_chunked) // PAGE_TOKENS
    score_columns = _assign_score_columns(first_page, key_end, selected_positions)
    # The index of each page's first key among the cache's keys, and one more to prefetch after the last.
    page_rows = np.empty(len(score_columns) + 1, np.int64)
    page_count = key_count = 0
    for index in range(len(score_columns)):
        if score_columns[index] >= 0:
            page_rows[page_count] = (page_table[first_page + index] * kv_head_count + kv_head) * PAGE_TOKENS
            page_count += 1
            key_count += min(key_end - (first_page + index) * PAGE_TOKENS, PAGE_TOKENS)
    page_rows[page_count] = page_rows[0]

    queries = np.empty((row_count, head_size), np.float32)
    for row in range(row_count):
        source = query[row // head_count, first_head + row % head_count]
        for column in range(head_size):
            queries[row, column] = source[column] * np.float32(scale)
    scores = np.empty((row_count, page_count * PAGE_TOKENS), np.float32)
    if is_latent:
        _compute_latent_scores(queries, keys, page_rows, scores)
    else:
        _compute_scores(queries, keys, page_rows, scores)

    row_sums = np.empty(row_count, np.float32)
    for row in range(row_count):
        token, head = row // head_count, first_head + row % head_count
        sink = sinks[head] if len(sinks) else np.float32(-np.inf)
        if len(selected_positions):
            row_sums[row] = _exponentiate_selected(
                scores[row], selected_positions[token], score_columns, np.float32(softcap), sink
            )
        else:
            start = _get_window_start(first_position + token, window, is_chunked) - first_page * PAGE_TOKENS
            end = first_position + token + 1 - first_page * PAGE_TOKENS
            scores[row, :start] = scores[row, end:] = 0
            row_sums[row] = _exponentiate(scores[row, start:end], np.float32(softcap), sink)

    accumulator = _accumulate_values(scores, values, page_rows, key_count, output.shape[2])
    for row in range(row_count):
        result = output[row // head_count, first_head + row % head_count]
        for column in range(len(result)):
            result[column] = accumulator[row, column] / row_sums[row]


@serial
def _get_window_start(position: int, window: int, is_chunked: bool) -> int:
    if not window:
        return 0
    return position - position % window if is_chunked else max(position - window + 1, 0)


@serial
def _assign_score_columns(first_page: int, key_end: int, selected_positions: np.ndarray) -> np.ndarray:
    """For each page from `first_page` on: its first column in the scores, or -1 if no token reads it."""
    columns = np.empty((key_end + PAGE_TOKENS - 1) // PAGE_TOKENS - first_page, np.int64)
    columns[:] = -1 if len(selected_positions) else 0
    for position in selected_positions.flat:
        if position >= 0:
            columns[position // PAGE_TOKENS] = 0
    column = 0
    for index in range(len(columns)):
        if columns[index] == 0:
            columns[index] = column
            column += PAGE_TOKENS
    return columns


@serial
def _compute_scores(queries: np.ndarray, keys: np.ndarray, page_rows: np.ndarray, scores: np.ndarray) -> None:
    (row_count, size), width = queries.shape, scores.shape[1]
    for index in range(width // PAGE_TOKENS):
        page_keys = (keys, page_rows[index] * size, PAGE_TOKENS)
        prefetch_offset = (page_rows[index + 1] - page_rows[index]) * size
        for row in range(0, row_count, BLOCK_ROWS):
            source, target = (queries, row * size, size), (scores, row * width + index * PAGE_TOKENS, width)
            multiply_block(
                BLOCK_ROWS, row_count - row, size, source, page_keys, prefetch_offset, target, False
            )


@serial
def _compute_latent_scores(
    queries: np.ndarray, keys: np.ndarray, page_rows: np.ndarray, scores: np.ndarray
) -> None:
    """These keys are not transposed, so this computes transposed scores from transposed queries."""
    row_count, size = queries.shape
    transposed_queries = np.zeros((-(-row_count // BLOCK_COLUMNS), size, BLOCK_COLUMNS), np.float32)
    for row in range(row_count):
        for column in range(size):
            transposed_queries[row // BLOCK_COLUMNS, column, row % BLOCK_COLUMNS] = queries[row, column]
    block = np.empty((PAGE_TOKENS, BLOCK_COLUMNS), np.float32)
    for index in range(scores.shape[1] // PAGE_TOKENS):
        for first_row in range(0, row_count, BLOCK_COLUMNS):
            block_queries = (transposed_queries, first_row * size, BLOCK_COLUMNS)
            for key in range(0, PAGE_TOKENS, BLOCK_ROWS):
                source = (keys, (page_rows[index] + key) * size, size)
                target = (block, key * BLOCK_COLUMNS, BLOCK_COLUMNS)
                multiply_block(BLOCK_ROWS, PAGE_TOKENS - key, size, source, block_queries, 0, target, False)
            for row in range(first_row, min(first_row + BLOCK_COLUMNS, row_count)):
                for key in range(PAGE_TOKENS):
                    scores[row, index * PAGE_TOKENS + key] = block[key, row - first_row]


@serial
def _accumulate_values(
    weights: np.ndarray, values: np.ndarray, page_rows: np.ndarray, key_count: int, value_size: int
) -> np.ndarray:
    """Returns weights[:, :key_count] @ values, with its columns padded to a multiple of BLOCK_COLUMNS."""
    (row_count, width), stride = weights.shape, values.shape[3]
    padded_size = value_size + -value_size % BLOCK_COLUMNS
    accumulator = np.empty((row_count, padded_size), np.float32)
    for index in range(width // PAGE_TOKENS):
        depth = min(key_count - index * PAGE_TOKENS, PAGE_TOKENS)
        prefetch_offset = (page_rows[index + 1] - page_rows[index]) * stride
        for row in range(0, row_count, BLOCK_ROWS):
            source = (weights, row * width + index * PAGE_TOKENS, width)
            for column in range(0, value_size, BLOCK_COLUMNS):
                page_values = (values, page_rows[index] * stride + column, stride)
                target = (accumulator, row * padded_size + column, padded_size)
                multiply_block(
                    BLOCK_ROWS,
                    row_count - row,
                    depth,
                    source,
                    page_values,
                    prefetch_offset,
                    target,
                    index > 0,
                )
    return accumulator


@serial
def _exponentiate_selected(
    scores: np.ndarray,
    positions: np.ndarray,
    score_columns: np.ndarray,
    softcap: np.float32,
    sink: np.float32,
) -> np.float32:
    """`_exponentiate` on the scores of `positions`. Sets all other scores to 0."""
    columns, selected_scores = np.empty(len(positions), np.int64), np.empty(len(positions), np.float32)
    count = 0
    for position in positions:
        if position >= 0:
            columns[count] = score_columns[position // PAGE_TOKENS] + position % PAGE_TOKENS
            selected_scores[count] = scores[columns[count]]
            count += 1
    row_sum = _exponentiate(selected_scores[:count], softcap, sink)
    scores[:] = 0
    for index in range(count):
        scores[columns[index]] = selected_scores[index]
    return row_sum


@serial
def _exponentiate(scores: np.ndarray, softcap: np.float32, sink: np.float32) -> np.float32:
    """Replaces `scores` with the softmax's numerators, and returns its denominator."""
    if softcap:
        for index in range(len(scores)):
            growth = exp(np.float32(2) * scores[index] / softcap)
            scores[index] = softcap * (np.float32(1) - np.float32(2) / (growth + np.float32(1)))  # tanh
    row_max, row_sum = maximum(scores), np.float32(0)
    for index in range(len(scores)):
        scores[index] = exp(scores[index] - row_max)
        row_sum += scores[index]
    return row_sum + exp(sink - row_max)
