"""Layers with a recurrent state, a page at a time in the chunkwise form of arXiv 2412.06464.

A program keeps a block of one head's state in registers. Decoding reads the state at every step, but writes
it only once a page. The batch decides only the grid, so each kernel has one variant for a model.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.kernels.interface import PAGE_TOKENS
from server.kernels.recurrent_interface import (
    CHUNK_FIELD_COUNT,
    L2_NORM_EPSILON,
    MAX_UNCOMMITTED_TOKENS,
    GatedNormConfig,
    RecurrentCache,
    RecurrentMetadata,
    ScanConfig,
)

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_PAGE_BITS = tl.constexpr(PAGE_TOKENS.bit_length() - 1)
_CHUNK_FIELD_COUNT = tl.constexpr(CHUNK_FIELD_COUNT)
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)
_MAX_UNCOMMITTED_TOKENS = tl.constexpr(MAX_UNCOMMITTED_TOKENS)
_MIN_DOT_SIZE = 16
_MAX_VALUE_BLOCK = 64
_ROW_BLOCK, _COLUMN_BLOCK = 8, 512


def gather_history(
    inputs: Tensor, history: Tensor, metadata: RecurrentMetadata, tap_count: int, dilation: int
) -> Tensor:
    tokens, width = inputs.shape
    taps = inputs.new_empty((tap_count, tokens, width))
    _gather_history[(tokens, triton.cdiv(width, _COLUMN_BLOCK), tap_count)](
        *(inputs, history, metadata.chunks, metadata.chunk_indices, taps),
        DILATION=dilation,
        LENGTH=history.shape[1],
        WIDTH=width,
        BLOCK=_COLUMN_BLOCK,
    )
    return taps


def store_history(inputs: Tensor, history: Tensor, metadata: RecurrentMetadata) -> None:
    _, length, width = history.shape
    _store_history[(len(metadata.chunks), triton.cdiv(width, _COLUMN_BLOCK))](
        inputs, history, metadata.chunks, LENGTH=length, WIDTH=width, BLOCK=_COLUMN_BLOCK
    )


def convolve_and_scan(
    inputs: Tensor,
    filters: Tensor,
    head_parameters: Tensor,
    cache: RecurrentCache,
    config: ScanConfig,
    metadata: RecurrentMetadata,
) -> Tensor:
    # The convolution is a kernel of its own because Triton would repeat it in each warp of a matmul.
    # Its output has a row for each token, then MAX_UNCOMMITTED_TOKENS rows for each chunk's replayed tokens.
    tokens, chunk_count = len(inputs), len(metadata.chunks)
    channels = inputs.new_empty((tokens + chunk_count * MAX_UNCOMMITTED_TOKENS, config.channel_count))
    sizes = {
        "CHANNEL_COUNT": config.channel_count,
        "LENGTH": cache.history.shape[1],
        "WIDTH": config.input_width,
    }
    _convolve[(triton.cdiv(len(channels), _ROW_BLOCK), triton.cdiv(config.channel_count, _COLUMN_BLOCK))](
        *(
            inputs,
            cache.history,
            metadata.chunks,
            metadata.chunk_indices,
            filters,
            channels,
            tokens,
            len(channels),
        ),
        ROW_BLOCK=_ROW_BLOCK,
        BLOCK=_COLUMN_BLOCK,
        **sizes,
    )

    output = inputs.new_zeros((tokens, config.head_count * config.value_size))
    # A power of two that divides `value_size`, so that values need no mask.
    value_block = min(config.value_size & -config.value_size, _MAX_VALUE_BLOCK)
    query_offset, key_offset, value_offset = config.channel_offsets
    _scan[(config.head_count, config.value_size // value_block, chunk_count)](
        *(inputs, channels, head_parameters, *cache, output, metadata.chunks, tokens),
        HEAD_COUNT=config.head_count,
        GROUP=config.head_count // config.key_head_count,
        KEY_SIZE=config.key_size,
        KEY_BLOCK=max(triton.next_power_of_2(config.key_size), _MIN_DOT_SIZE),
        VALUE_SIZE=config.value_size,
        VALUE_BLOCK=value_block,
        QUERY_OFFSET=query_offset,
        KEY_OFFSET=key_offset,
        VALUE_OFFSET=value_offset,
        HAS_DELTA_RULE=config.has_delta_rule,
        QUERY_SCALE=config.key_size**-0.5,
        MAX_BETA=config.max_beta,
        MIN_TIME_STEP=config.min_time_step,
        MAX_TIME_STEP=min(config.max_time_step, 1e30),
        # A state may exceed the range of float16.
        DOT_DTYPE=tl.bfloat16 if inputs.dtype == torch.bfloat16 else tl.float32,
        PRECISION="ieee" if inputs.dtype == torch.float32 else "tf32",
        num_warps=4,
        num_stages=1,
        **sizes,
    )
    return output


def gated_rms_norm(values: Tensor, gate: Tensor, weight: Tensor, config: GatedNormConfig) -> Tensor:
    tokens, width = values.shape
    output, size = torch.empty_like(values), config.group_size or width
    block = triton.next_power_of_2(size)
    _gated_rms_norm[(tokens, width // size)](
        *(values, gate, weight, output),
        EPSILON=config.epsilon,
        HAS_NORM=config.group_size > 0,
        GATES_BEFORE_NORM=config.gates_before_norm,
        HAS_SIGMOID_GATE=config.has_sigmoid_gate,
        WIDTH=width,
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 8),
    )
    return output


@triton.jit
def _load_rows(
    inputs: tl.tensor,
    history: tl.tensor,
    chunk: tl.tensor,
    positions: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The inputs at `positions`, which broadcast with `columns`. They are zero outside the sequence."""
    first_token, start, end, source = (
        tl.load(chunk),
        tl.load(chunk + 1),
        tl.load(chunk + 2),
        tl.load(chunk + 3),
    )
    new_rows = inputs + (first_token + positions - start).to(tl.int64) * WIDTH
    old_rows = history + (source * LENGTH + positions % LENGTH).to(tl.int64) * WIDTH
    # Two loads, since Triton does not vectorise one from a selection of pointers.
    old_values = tl.load(old_rows + columns, mask=mask & (positions >= 0) & (positions < start), other=0)
    return tl.load(new_rows + columns, mask=mask & (positions >= start) & (positions < end), other=old_values)


@triton.jit
def _gather_history(
    inputs: tl.tensor,
    history: tl.tensor,
    chunks: tl.tensor,
    chunk_indices: tl.tensor,
    taps: tl.tensor,
    DILATION: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, tap = tl.program_id(0), tl.program_id(2)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chunk_index = tl.load(chunk_indices + token)
    chunk = chunks + tl.maximum(chunk_index, 0) * _CHUNK_FIELD_COUNT
    position = tl.load(chunk + 1) + token - tl.load(chunk) - (tl.num_programs(2) - 1 - tap) * DILATION
    positions = tl.zeros((1,), tl.int32) + tl.where(chunk_index >= 0, position, -1)
    row = _load_rows(inputs, history, chunk, positions, columns, columns < WIDTH, LENGTH, WIDTH)
    tl.store(
        taps + (tap * tl.num_programs(0) + token).to(tl.int64) * WIDTH + columns, row, mask=columns < WIDTH
    )


@triton.jit
def _store_history(
    inputs: tl.tensor,
    history: tl.tensor,
    chunks: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) * _CHUNK_FIELD_COUNT
    start, end, source = tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
    target, commit_position = tl.load(chunk + 5), tl.load(chunk + 6)
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    # In place, only new rows are written, so no program overwrites a row that it has yet to read.
    first = tl.maximum(
        commit_position - (LENGTH - _MAX_UNCOMMITTED_TOKENS), tl.where(source == target, start, 0)
    )
    while first < end:
        positions = (first + tl.arange(0, 8))[:, None]
        mask = (columns < WIDTH) & (positions < end)
        rows = _load_rows(inputs, history, chunk, positions, columns, mask, LENGTH, WIDTH)
        tl.store(
            history + (target * LENGTH + positions % LENGTH).to(tl.int64) * WIDTH + columns, rows, mask=mask
        )
        first += 8


@triton.jit(do_not_specialize=["token_count", "row_count"])
def _convolve(
    inputs: tl.tensor,
    history: tl.tensor,
    chunks: tl.tensor,
    chunk_indices: tl.tensor,
    filters: tl.tensor,
    output: tl.tensor,
    token_count: tl.tensor,
    row_count: tl.tensor,
    ROW_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    LOOKBACK: tl.constexpr = LENGTH - _MAX_UNCOMMITTED_TOKENS
    rows = tl.minimum(tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK), row_count - 1)[:, None]
    is_new, replay_rows = rows < token_count, tl.maximum(rows - token_count, 0)
    indices = tl.load(chunk_indices + rows, mask=is_new, other=0) + replay_rows // _MAX_UNCOMMITTED_TOKENS
    chunk = chunks + tl.maximum(indices, 0) * _CHUNK_FIELD_COUNT
    first_tokens, starts, source_positions = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 4)
    positions = tl.where(
        is_new, starts + rows - first_tokens, source_positions + replay_rows % _MAX_UNCOMMITTED_TOKENS
    )
    is_used = (indices >= 0) & (is_new | (positions < starts))
    if tl.max(is_used.to(tl.int32)) == 0:
        return
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    in_row = columns < CHANNEL_COUNT
    sums = tl.zeros((ROW_BLOCK, BLOCK), tl.float32)
    sums += tl.load(filters + (LOOKBACK + 1) * CHANNEL_COUNT + columns, mask=in_row, other=0.0)
    for tap in tl.static_range(LOOKBACK + 1):
        taps = _load_rows(
            inputs, history, chunk, positions - LOOKBACK + tap, columns, is_used & in_row, LENGTH, WIDTH
        )
        sums += taps.to(tl.float32) * tl.load(filters + tap * CHANNEL_COUNT + columns, mask=in_row, other=0.0)
    tl.store(
        output + rows.to(tl.int64) * CHANNEL_COUNT + columns, sums * tl.sigmoid(sums), mask=is_used & in_row
    )


@triton.jit
def _invert_unit_triangular(upper: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus the strictly upper part of `upper`, by doubling the block size."""
    rows, columns = tl.arange(0, _PAGE_TOKENS)[:, None], tl.arange(0, _PAGE_TOKENS)[None, :]
    inverse = tl.where(
        rows == columns, 1.0, tl.where((rows < columns) & ((rows ^ columns) == 1), -upper, 0.0)
    )
    for level in tl.static_range(1, _PAGE_BITS):
        corners = tl.where((rows < columns) & (((rows ^ columns) >> level) == 1), upper, 0.0)
        product = tl.dot(corners, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, product, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["token_count"])
def _scan(
    inputs: tl.tensor,
    channels: tl.tensor,
    head_parameters: tl.tensor,
    history: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    chunks: tl.tensor,
    token_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERY_OFFSET: tl.constexpr,
    KEY_OFFSET: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    HAS_DELTA_RULE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    MAX_BETA: tl.constexpr,
    MIN_TIME_STEP: tl.constexpr,
    MAX_TIME_STEP: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Values and states are transposed, which makes the state the operand that stays in registers."""
    head, value_rows = tl.program_id(0), (tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[:, None]
    chunk = chunks + tl.program_id(2) * _CHUNK_FIELD_COUNT
    first_token, start, end = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    if end == start:
        return
    source, page_start = tl.load(chunk + 3).to(tl.int64), tl.load(chunk + 4)
    target, commit_position = tl.load(chunk + 5).to(tl.int64), tl.load(chunk + 6)
    replay_shift = token_count + tl.program_id(2) * _MAX_UNCOMMITTED_TOKENS - page_start
    decay_rate = tl.load(head_parameters + head)
    time_step_bias = tl.load(head_parameters + HEAD_COUNT + head)
    skip_weight = tl.load(head_parameters + 2 * HEAD_COUNT + head)

    key_columns = tl.arange(0, KEY_BLOCK)[None, :]
    state_offsets, in_key = value_rows * KEY_SIZE + key_columns, key_columns < KEY_SIZE
    source_state = states + (source * HEAD_COUNT + head) * KEY_SIZE * VALUE_SIZE
    target_state = states + (target * HEAD_COUNT + head) * KEY_SIZE * VALUE_SIZE
    state = tl.zeros((VALUE_BLOCK, KEY_BLOCK), tl.float32)
    if page_start > 0:
        state = tl.load(source_state + state_offsets, mask=in_key, other=0.0)
        if (source != target) & (page_start == commit_position):
            tl.store(target_state + state_offsets, state, mask=in_key)

    offsets = tl.arange(0, _PAGE_TOKENS)
    is_causal = offsets[:, None] <= offsets[None, :]  # [earlier token, later token], as are all scores
    while page_start < end:
        positions, page_end = page_start + offsets, page_start + _PAGE_TOKENS
        in_chunk, is_new = positions < end, positions >= start
        rows = (positions + tl.where(is_new, first_token - start, replay_shift)).to(tl.int64)
        key_channels = channels + rows[:, None] * CHANNEL_COUNT + head // GROUP * KEY_SIZE + key_columns
        queries = tl.load(key_channels + QUERY_OFFSET, mask=in_chunk[:, None] & in_key, other=0.0).to(
            DOT_DTYPE
        )
        keys = tl.load(key_channels + KEY_OFFSET, mask=in_chunk[:, None] & in_key, other=0.0).to(DOT_DTYPE)
        value_channels = (
            channels + rows[None, :] * CHANNEL_COUNT + VALUE_OFFSET + head * VALUE_SIZE + value_rows
        )
        values = tl.load(value_channels, mask=in_chunk[None, :], other=0.0).to(tl.float32)
        gate_column = CHANNEL_COUNT + head
        raw_steps = _load_rows(inputs, history, chunk, positions, gate_column, in_chunk, LENGTH, WIDTH)
        time_steps = _compute_softplus(raw_steps.to(tl.float32) + time_step_bias)
        time_steps = tl.minimum(tl.maximum(time_steps, MIN_TIME_STEP), MAX_TIME_STEP)
        log_decays = tl.cumsum(decay_rate * time_steps, 0)
        decays = tl.exp(log_decays)[None, :]
        pair_decays = tl.exp(tl.where(is_causal, log_decays[None, :] - log_decays[:, None], float("-inf")))
        rounded_state = state.to(DOT_DTYPE)

        # Each token adds the outer product of its update and its unnormalised key to the state.
        if HAS_DELTA_RULE:
            key_scales = _compute_inverse_norms(keys)
            raw_betas = _load_rows(
                inputs, history, chunk, positions, gate_column + HEAD_COUNT, in_chunk, LENGTH, WIDTH
            )
            betas = MAX_BETA * tl.sigmoid(raw_betas.to(tl.float32))
            key_scores = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * pair_decays
            inverse = _invert_unit_triangular(
                key_scores * key_scales[:, None] * (betas * key_scales)[None, :], PRECISION
            )
            predictions = tl.dot(rounded_state, tl.trans(keys), input_precision=PRECISION)
            errors = betas[None, :] * (values - decays * key_scales[None, :] * predictions)
            updates = tl.dot(errors.to(DOT_DTYPE), inverse.to(DOT_DTYPE), input_precision=PRECISION)
            updates *= key_scales[None, :]
        else:
            updates = time_steps[None, :] * values

        scores = pair_decays * tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
        results = decays * tl.dot(rounded_state, tl.trans(queries), input_precision=PRECISION)
        results = tl.dot(updates.to(DOT_DTYPE), scores.to(DOT_DTYPE), results, input_precision=PRECISION)
        if HAS_DELTA_RULE:
            results *= QUERY_SCALE * _compute_inverse_norms(queries)[None, :]
        results += skip_weight * values
        output_offsets = (rows[None, :] * HEAD_COUNT + head) * VALUE_SIZE + value_rows
        tl.store(output + output_offsets, results, mask=(is_new & in_chunk)[None, :])

        if (page_end <= commit_position) | (page_end < end):
            page_log_decay = tl.sum(tl.where(offsets == _PAGE_TOKENS - 1, log_decays, 0.0), 0)
            decayed_updates = (updates * tl.exp(page_log_decay - log_decays)[None, :]).to(DOT_DTYPE)
            state = tl.dot(decayed_updates, keys, state * tl.exp(page_log_decay), input_precision=PRECISION)
            if page_end == commit_position:
                tl.store(target_state + state_offsets, state, mask=in_key)
        page_start = page_end


@triton.jit
def _compute_inverse_norms(vectors: tl.tensor) -> tl.tensor:
    elements = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(elements * elements, 1) + _L2_NORM_EPSILON)


@triton.jit
def _compute_softplus(values: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(values))
    # 1 + small would round away most of a small time step.
    return tl.maximum(values, 0.0) + tl.where(small < 2e-3, small - 0.5 * small * small, tl.log(1.0 + small))


@triton.jit
def _gated_rms_norm(
    values: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    EPSILON: tl.constexpr,
    HAS_NORM: tl.constexpr,
    GATES_BEFORE_NORM: tl.constexpr,
    HAS_SIGMOID_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    in_group = tl.arange(0, BLOCK) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    states = tl.load(values + offsets, mask=in_group, other=0.0).to(tl.float32)
    gates = tl.load(gate + offsets, mask=in_group, other=0.0).to(tl.float32)
    gated = states * tl.sigmoid(gates)
    if not HAS_SIGMOID_GATE:
        gated *= gates
    if GATES_BEFORE_NORM:
        states = gated
    if HAS_NORM:
        gated *= tl.rsqrt(tl.sum(states * states, 0) / SIZE + EPSILON)
    tl.store(output + offsets, gated * tl.load(weight + columns, mask=in_group), mask=in_group)
