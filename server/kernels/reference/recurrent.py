"""Layers with a recurrent state. `inputs` are [tokens, width], and padding tokens have finite outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from server.kernels.recurrent_interface import (
    L2_NORM_EPSILON,
    MAX_UNCOMMITTED_TOKENS,
    GatedNormConfig,
    RecurrentCache,
    RecurrentChunk,
    RecurrentMetadata,
    ScanConfig,
)


def gather_history(
    inputs: Tensor, history: Tensor, metadata: RecurrentMetadata, tap_count: int, dilation: int
) -> Tensor:
    """[tap_count, tokens, width]: the inputs that a causal convolution reads, oldest first.

    They are zero before the start of a sequence.
    """
    taps = inputs.new_zeros((tap_count, *inputs.shape))
    for chunk in _list_chunks(metadata):
        rows = _read_rows(inputs, history, chunk, chunk.start - (tap_count - 1) * dilation, chunk.end)
        count = chunk.end - chunk.start
        for tap in range(tap_count):
            taps[tap, chunk.first_token : chunk.first_token + count] = rows[tap * dilation :][:count]
    return taps


def store_history(inputs: Tensor, history: Tensor, metadata: RecurrentMetadata) -> None:
    """Stores the inputs that later forward passes read. Call it after the kernels that read `history`."""
    length = history.shape[1]
    for chunk in _list_chunks(metadata):
        first = max(chunk.commit_position - (length - MAX_UNCOMMITTED_TOKENS), 0)
        ring_indices = torch.arange(first, chunk.end, device=inputs.device) % length
        history[chunk.target, ring_indices] = _read_rows(inputs, history, chunk, first, chunk.end)


def convolve_and_scan(
    inputs: Tensor,
    filters: Tensor,
    head_parameters: Tensor,
    cache: RecurrentCache,
    config: ScanConfig,
    metadata: RecurrentMetadata,
) -> Tensor:
    """A causal convolution and SiLU, then the recurrence. Returns [tokens, head_count * value_size].

    `filters` is float32 [taps + 1, channels], with the bias last. `head_parameters` is float32 [3, heads]:
    the log decay per unit of time, the time step's bias, and the weight of the skip connection.
    """
    output = inputs.new_zeros((len(inputs), config.head_count, config.value_size))
    lookback = len(filters) - 2
    for chunk in _list_chunks(metadata):
        rows = _read_rows(inputs, cache.history, chunk, chunk.source_position - lookback, chunk.end).float()
        state = cache.states[chunk.source].clone()
        if not chunk.source_position:
            state.zero_()
        for index, position in enumerate(range(chunk.source_position, chunk.end)):
            if position == chunk.commit_position:
                cache.states[chunk.target] = state
            window = rows[index : index + lookback + 1]
            token_output = _advance_state(state, window, filters, head_parameters, config)
            if position >= chunk.start:
                output[chunk.first_token + position - chunk.start] = token_output
        if chunk.end == chunk.commit_position:
            cache.states[chunk.target] = state
    return output.flatten(1)


def gated_rms_norm(values: Tensor, gate: Tensor, weight: Tensor, config: GatedNormConfig) -> Tensor:
    """`weight` is float32 [width]."""
    factors = gate.float().sigmoid() if config.has_sigmoid_gate else functional.silu(gate.float())
    output = values.float() * factors if config.gates_before_norm else values.float()
    if config.group_size:
        groups = output.unflatten(1, (-1, config.group_size))
        output = functional.rms_norm(groups, [config.group_size], eps=config.epsilon).flatten(1)
    return (output * weight * (1 if config.gates_before_norm else factors)).to(values.dtype)


def _advance_state(
    state: Tensor, window: Tensor, filters: Tensor, head_parameters: Tensor, config: ScanConfig
) -> Tensor:
    """Updates `state` in place for the last token of `window`, and returns that token's output."""
    channels = functional.silu((window[:, : config.channel_count] * filters[:-1]).sum(0) + filters[-1])
    query, key, value = (
        channels[offset : offset + count * size].view(count, size).repeat_interleave(len(state) // count, 0)
        for offset, count, size in zip(
            config.channel_offsets,
            (config.key_head_count, config.key_head_count, config.head_count),
            (config.key_size, config.key_size, config.value_size),
            strict=True,
        )
    )
    decay_rates, time_step_biases, skip_weights = head_parameters[:, :, None]
    gates = window[-1, config.channel_count :].view(-1, config.head_count, 1)
    time_steps = functional.softplus(gates[0] + time_step_biases)
    time_steps = time_steps.clamp(config.min_time_step, config.max_time_step)
    state *= (decay_rates * time_steps).exp()[:, None]
    if config.has_delta_rule:
        query, key = (
            vectors * (vectors.square().sum(1, keepdim=True) + L2_NORM_EPSILON).rsqrt()
            for vectors in (query, key)
        )
        query = query * config.key_size**-0.5
        update = config.max_beta * gates[1].sigmoid() * (value - (key[:, None] @ state)[:, 0])
    else:
        update = time_steps * value
    state += key[:, :, None] * update[:, None]
    return (query[:, None] @ state)[:, 0] + skip_weights * value


def _list_chunks(metadata: RecurrentMetadata) -> list[RecurrentChunk]:
    return [chunk for chunk in map(RecurrentChunk._make, metadata.chunks.tolist()) if chunk.end > chunk.start]


def _read_rows(inputs: Tensor, history: Tensor, chunk: RecurrentChunk, start: int, end: int) -> Tensor:
    """The inputs at the positions from `start`, which may be negative, to `end`."""
    old_positions = torch.arange(min(start, chunk.start), chunk.start, device=inputs.device)
    old_rows = history[chunk.source, old_positions % history.shape[1]]
    new_rows = inputs[chunk.first_token :][max(start - chunk.start, 0) : end - chunk.start]
    return torch.cat([old_rows.masked_fill(old_positions[:, None] < 0, 0), new_rows])
