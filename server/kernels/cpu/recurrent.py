"""Layers with a recurrent state, a page at a time in the chunkwise form of arXiv 2412.06464.

A head's state is stored as [value_size / 16, key_size, 16], so that block matmuls read it in order.
"""

import numpy as np
import torch
from numba import prange

from server.kernels.cpu.simd import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    exp,
    multiply_block,
    parallel,
    serial,
    take_task,
)
from server.kernels.interface import PAGE_TOKENS
from server.kernels.recurrent_interface import (
    L2_NORM_EPSILON,
    MAX_UNCOMMITTED_TOKENS,
    GatedNormConfig,
    RecurrentCache,
    RecurrentMetadata,
    ScanConfig,
)

assert PAGE_TOKENS == BLOCK_COLUMNS

_MAX_HEADS_PER_TASK = 8  # of those that share keys, which a task convolves once
_PREFETCH_WORDS = 256
_ONE = np.float32(1)
# The modes of `_multiply_matrices`. numba would compile it again for each Python integer.
_ASSIGN, _ADD, _FROM_STATE, _ADD_TO_STATE = np.arange(4, dtype=np.int32)


def gather_history(
    inputs: np.ndarray, history: np.ndarray, metadata: RecurrentMetadata, tap_count: int, dilation: int
) -> np.ndarray:
    taps = np.zeros((tap_count, *inputs.shape), inputs.dtype)
    _gather_history(inputs, history, metadata.chunks, dilation, taps)
    return taps


def store_history(inputs: np.ndarray, history: np.ndarray, metadata: RecurrentMetadata) -> None:
    _store_history(inputs, history, metadata.chunks)


def convolve_and_scan(
    inputs: np.ndarray,
    filters: np.ndarray,
    head_parameters: np.ndarray,
    cache: RecurrentCache,
    config: ScanConfig,
    metadata: RecurrentMetadata,
) -> np.ndarray:
    output = np.zeros((len(inputs), config.head_count, config.value_size), np.float32)
    layout = config.key_head_count, *config.channel_offsets
    options = config.has_delta_rule, config.max_beta, config.min_time_step, config.max_time_step
    _convolve_and_scan(
        inputs, filters, head_parameters, *cache, output, metadata.chunks, *layout, *options,
        torch.get_num_threads(),
    )  # fmt: skip
    return output.reshape(len(inputs), -1)


def gated_rms_norm(
    values: np.ndarray, gate: np.ndarray, weight: np.ndarray, config: GatedNormConfig
) -> np.ndarray:
    options = config.group_size, config.epsilon, config.gates_before_norm, config.has_sigmoid_gate
    return _gated_rms_norm(values, gate, weight, *options)


@serial
def _get_row(inputs: np.ndarray, history: np.ndarray, chunk: np.ndarray, position: int) -> np.ndarray:
    first_token, start, source = chunk[0], chunk[1], chunk[3]
    if position >= start:
        return inputs[first_token + position - start]
    return history[source, position % history.shape[1]]


@serial
def _copy_vector(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(target)):  # numba's slice assignment is not vectorised
        target[index] = source[index]


@serial
def _gather_history(
    inputs: np.ndarray, history: np.ndarray, chunks: np.ndarray, dilation: int, taps: np.ndarray
) -> None:
    for chunk in chunks:
        first_token, start, end = chunk[0], chunk[1], chunk[2]
        for tap in range(len(taps)):
            distance = (len(taps) - 1 - tap) * dilation
            for position in range(max(start, distance), end):
                row = _get_row(inputs, history, chunk, position - distance)
                _copy_vector(row, taps[tap, first_token + position - start])


@serial
def _store_history(inputs: np.ndarray, history: np.ndarray, chunks: np.ndarray) -> None:
    length = history.shape[1]
    for chunk in chunks:
        _, start, end, source, _, target, commit_position = chunk
        first = max(commit_position - (length - MAX_UNCOMMITTED_TOKENS), start if source == target else 0)
        for position in range(first, end):
            _copy_vector(_get_row(inputs, history, chunk, position), history[target, position % length])


@parallel
def _convolve_and_scan(
    inputs: np.ndarray,
    filters: np.ndarray,
    head_parameters: np.ndarray,
    history: np.ndarray,
    states: np.ndarray,
    output: np.ndarray,
    chunks: np.ndarray,
    key_head_count: int,
    query_offset: int,
    key_offset: int,
    value_offset: int,
    has_delta_rule: bool,
    max_beta: float,
    min_time_step: float,
    max_time_step: float,
    threads: int,
) -> None:
    _, head_count, key_size, _ = states.shape
    group = head_count // key_head_count
    tasks_per_group = -(-group // _MAX_HEADS_PER_TASK)
    next_task = np.zeros(1, np.int64)
    for _ in prange(threads):
        while True:
            chunk, task = divmod(take_task(next_task), key_head_count * tasks_per_group)
            if chunk >= len(chunks):
                break
            key_head, part = divmod(task, tasks_per_group)
            first_head = key_head * group + part * group // tasks_per_group
            end_head = key_head * group + (part + 1) * group // tasks_per_group
            if chunks[chunk, 2] > chunks[chunk, 1]:
                _scan_heads(
                    inputs, filters, head_parameters, history, states, output, chunks[chunk],
                    (first_head, end_head),
                    (query_offset + key_head * key_size, key_offset + key_head * key_size, value_offset),
                    (has_delta_rule, max_beta, min_time_step, max_time_step),
                )  # fmt: skip


@serial
def _scan_heads(
    inputs: np.ndarray,
    filters: np.ndarray,
    head_parameters: np.ndarray,
    history: np.ndarray,
    states: np.ndarray,
    output: np.ndarray,
    chunk: np.ndarray,
    heads: tuple[int, int],
    offsets: tuple[int, int, int],
    options: tuple[bool, float, float, float],
) -> None:
    """Runs one chunk through a range of heads that share their queries and keys."""
    first_token, start, end, source, source_position, target, commit_position = chunk
    first_head, end_head = heads
    query_offset, key_offset, value_offset = offsets
    has_delta_rule, (key_size, value_size) = options[0], states.shape[2:]
    queries = np.empty((PAGE_TOKENS, key_size), np.float32)
    keys = np.empty_like(queries)
    transposed_keys = np.zeros((key_size, PAGE_TOKENS), np.float32)
    query_scores = np.empty((PAGE_TOKENS, PAGE_TOKENS), np.float32)
    key_scores = np.empty_like(query_scores)
    values = np.empty((PAGE_TOKENS, (end_head - first_head) * value_size), np.float32)
    head_values = values.reshape(PAGE_TOKENS, -1, value_size)
    gates = np.empty((end_head - first_head, 2, PAGE_TOKENS), np.float32)
    updates = np.empty((PAGE_TOKENS, value_size), np.float32)
    results = np.empty_like(updates)
    # A state past `commit_position` is needed only if the uncommitted tokens span two pages.
    scratch_count = end_head - first_head if end > commit_position + PAGE_TOKENS else 0
    scratch_states = np.empty((scratch_count, key_size, value_size), np.float32)

    current_states, target_states = states[source, first_head:end_head], states[target, first_head:end_head]
    if source_position == 0:
        target_states.reshape(-1)[:] = 0
        current_states = target_states
    elif source != target and source_position == commit_position:
        _copy_vector(current_states.reshape(-1), target_states.reshape(-1))

    for page_start in range(source_position, end, PAGE_TOKENS):
        page_end = page_start + PAGE_TOKENS
        count, first_new = min(page_end, end) - page_start, min(max(start - page_start, 0), PAGE_TOKENS)
        new_queries, first_value = queries[first_new:count], value_offset + first_head * value_size
        _convolve(inputs, history, chunk, filters, query_offset, page_start + first_new, new_queries)
        _convolve(inputs, history, chunk, filters, key_offset, page_start, keys[:count])
        _convolve(inputs, history, chunk, filters, first_value, page_start, values[:count])
        for row in range(count):
            raw_gates = _get_row(inputs, history, chunk, page_start + row)[filters.shape[1] :]
            _compute_gates(raw_gates, head_parameters, first_head, options, row, gates)
        if has_delta_rule:
            _normalize_rows(new_queries, key_size**-0.5)
            _normalize_rows(keys[:count], 1.0)
        for row in range(count):
            for column in range(key_size):
                transposed_keys[column, row] = keys[row, column]
        _multiply_matrices(new_queries, key_size, transposed_keys, query_scores[first_new:], _ASSIGN)
        if has_delta_rule:
            _multiply_matrices(keys[:count], key_size, transposed_keys, key_scores, _ASSIGN)

        next_states = target_states if page_end <= commit_position else scratch_states
        for index, head in enumerate(range(first_head, end_head)):
            state, log_decays, scales = current_states[index], gates[index, 0], gates[index, 1]
            if has_delta_rule:
                _apply_delta_rule(state, keys[:count], head_values, index, key_scores, gates[index], updates)
            else:
                for row in range(count):
                    for column in range(value_size):
                        updates[row, column] = scales[row] * head_values[row, index, column]
            _compute_outputs(state, queries[:count], first_new, updates, query_scores, log_decays, results)
            skip_weight = head_parameters[2, head]
            for row in range(first_new, count):
                token_output = output[first_token + page_start + row - start, head]
                for column in range(value_size):
                    token_output[column] = (
                        results[row, column] + skip_weight * head_values[row, index, column]
                    )
            if page_end <= commit_position or page_end < end:
                _advance_state(state, transposed_keys, updates, log_decays, next_states[index])
        current_states = next_states


@serial
def _compute_gates(
    raw_gates: np.ndarray,
    head_parameters: np.ndarray,
    first_head: int,
    options: tuple[bool, float, float, float],
    row: int,
    gates: np.ndarray,
) -> None:
    """Sets `gates[:, :, row]`: each head's log decay since the page's start, and its beta or time step."""
    has_delta_rule, max_beta, min_time_step, max_time_step = options
    for index, head in enumerate(range(first_head, first_head + len(gates))):
        time_step = np.logaddexp(raw_gates[head] + head_parameters[1, head], np.float32(0))
        scale = min(max(time_step, min_time_step), max_time_step)
        gates[index, 0, row] = head_parameters[0, head] * scale + (gates[index, 0, row - 1] if row else 0)
        if has_delta_rule:
            scale = max_beta / (_ONE + exp(-raw_gates[head_parameters.shape[1] + head]))
        gates[index, 1, row] = scale


@serial
def _apply_delta_rule(
    state: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    head_index: int,
    key_scores: np.ndarray,
    gates: np.ndarray,
    updates: np.ndarray,
) -> None:
    """Computes `updates`: the vector whose outer product with its key each token adds to the state."""
    _multiply_matrices(keys, keys.shape[1], state, updates, _FROM_STATE)
    weights = np.empty((1, PAGE_TOKENS), np.float32)
    for row in range(len(keys)):
        decay, beta = _compute_decay(gates[0, row]), gates[1, row]
        for column in range(updates.shape[1]):
            updates[row, column] = beta * (values[row, head_index, column] - decay * updates[row, column])
        for earlier in range(row):
            weights[0, earlier] = (
                -beta * _compute_decay(gates[0, row] - gates[0, earlier]) * key_scores[row, earlier]
            )
        _multiply_matrices(weights, row, updates, updates[row:], _ADD)


@serial
def _compute_outputs(
    state: np.ndarray,
    queries: np.ndarray,
    first_row: int,
    updates: np.ndarray,
    query_scores: np.ndarray,
    log_decays: np.ndarray,
    results: np.ndarray,
) -> None:
    count, key_size = queries.shape
    _multiply_matrices(queries[first_row:], key_size, state, results[first_row:], _FROM_STATE)
    weights = np.zeros((count, PAGE_TOKENS), np.float32)
    for row in range(first_row, count):
        _scale_vector(results[row], _compute_decay(log_decays[row]), results[row])
        for earlier in range(row + 1):
            weights[row, earlier] = (
                _compute_decay(log_decays[row] - log_decays[earlier]) * query_scores[row, earlier]
            )
    _multiply_matrices(weights[first_row:], count, updates, results[first_row:], _ADD)


@serial
def _advance_state(
    state: np.ndarray,
    transposed_keys: np.ndarray,
    updates: np.ndarray,
    log_decays: np.ndarray,
    next_state: np.ndarray,
) -> None:
    """Applies a full page. Overwrites `updates`."""
    for row in range(PAGE_TOKENS):
        _scale_vector(updates[row], _compute_decay(log_decays[-1] - log_decays[row]), updates[row])
    _scale_vector(state.reshape(-1), _compute_decay(log_decays[-1]), next_state.reshape(-1))
    _multiply_matrices(transposed_keys, len(updates), updates, next_state, _ADD_TO_STATE)


@serial
def _compute_decay(log_decay: np.float32) -> np.float32:
    """Flushes negligible factors to zero, since subnormal products are slow."""
    return np.float32(0) if log_decay < -40 else exp(log_decay)


@serial
def _scale_vector(source: np.ndarray, factor: np.float32, target: np.ndarray) -> None:
    if source.ctypes.data == target.ctypes.data:  # the other loop is not vectorised for aliased arrays
        for index in range(len(target)):
            target[index] *= factor
    else:
        for index in range(len(target)):
            target[index] = source[index] * factor


@serial
def _multiply_matrices(
    left: np.ndarray,
    depth: int,
    right: np.ndarray,
    output: np.ndarray,
    mode: np.int32,
) -> None:
    """output[: len(left)] = left[:, :depth] @ right[:depth], or += in the modes that add."""
    rows, left_stride = left.shape
    width = right.shape[1]
    for column in range(0, width, BLOCK_COLUMNS):
        right_start, right_stride = (
            (column * depth, BLOCK_COLUMNS) if mode == _FROM_STATE else (column, width)
        )
        output_start, output_stride = (
            (column * rows, BLOCK_COLUMNS) if mode == _ADD_TO_STATE else (column, width)
        )
        for row in range(0, rows, BLOCK_ROWS):
            multiply_block(
                BLOCK_ROWS,
                rows - row,
                depth,
                (left, row * left_stride, left_stride),
                (right, right_start, right_stride),
                _PREFETCH_WORDS,
                (output, output_start + row * output_stride, output_stride),
                mode == _ADD or mode == _ADD_TO_STATE,
            )


@serial
def _convolve(
    inputs: np.ndarray,
    history: np.ndarray,
    chunk: np.ndarray,
    filters: np.ndarray,
    first_channel: int,
    first_position: int,
    output: np.ndarray,
) -> None:
    count, width = output.shape
    tap_count, bias = len(filters) - 1, filters[-1, first_channel:]
    for row in range(count):
        for column in range(width):
            output[row, column] = bias[column]
    for tap in range(tap_count):
        weights, tap_position = filters[tap, first_channel:], first_position - (tap_count - 1 - tap)
        for row in range(max(-tap_position, 0), count):
            channels = _get_row(inputs, history, chunk, tap_position + row)[first_channel:]
            for column in range(width):
                output[row, column] += weights[column] * channels[column]
    for row in range(count):
        for column in range(width):
            output[row, column] /= _ONE + exp(-output[row, column])


@serial
def _normalize_rows(vectors: np.ndarray, length: float) -> None:
    for row in range(len(vectors)):
        squares = np.float32(L2_NORM_EPSILON)
        for column in range(vectors.shape[1]):
            squares += vectors[row, column] * vectors[row, column]
        _scale_vector(vectors[row], np.float32(length / np.sqrt(squares)), vectors[row])


@serial
def _gated_rms_norm(
    values: np.ndarray,
    gate: np.ndarray,
    weight: np.ndarray,
    group_size: int,
    epsilon: float,
    gates_before_norm: bool,
    has_sigmoid_gate: bool,
) -> np.ndarray:
    tokens, width = values.shape
    output = np.empty((tokens, width), np.float32)
    size = group_size or width
    for token in range(tokens):
        for start in range(0, width, size):
            group_values, group_gate, group_weight = (
                values[token, start:],
                gate[token, start:],
                weight[start:],
            )
            group_output, squares = output[token, start : start + size], np.float32(0)
            for column in range(size):
                factor = (_ONE if has_sigmoid_gate else group_gate[column]) / (
                    _ONE + exp(-group_gate[column])
                )
                gated = group_values[column] * factor
                normalized = gated if gates_before_norm else group_values[column]
                squares += normalized * normalized
                group_output[column] = gated * group_weight[column]
            if group_size:
                _scale_vector(group_output, np.float32(1 / np.sqrt(squares / size + epsilon)), group_output)
    return output
