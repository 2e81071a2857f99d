"""Drives the recurrent kernels through prefill, rejected drafts, and forks from a checkpoint."""

import random

import torch

from server.kernels.interface import PAGE_TOKENS
from server.kernels.recurrent_interface import (
    CHUNK_FIELD_COUNT,
    MAX_UNCOMMITTED_TOKENS,
    GatedNormConfig,
    RecurrentCache,
    RecurrentMetadata,
    ScanConfig,
)

SCAN_CONFIGS = {
    "delta": ScanConfig(2, 1, 24, 32, has_delta_rule=True, max_beta=2.0),
    "mamba2": ScanConfig(4, 2, 8, 16, has_delta_rule=False, min_time_step=0.2, max_time_step=1.5),
}
REAL_SCAN_CONFIGS = {
    "qwen3.5-9b": ScanConfig(32, 16, 128, 128, has_delta_rule=True),
    "granite-4.0-h-tiny": ScanConfig(48, 1, 128, 64, has_delta_rule=False),
}
NORM_CONFIGS = [
    GatedNormConfig(24, 1e-5, gates_before_norm=False, has_sigmoid_gate=True),
    GatedNormConfig(96, 1e-5, gates_before_norm=True, has_sigmoid_gate=False),
    GatedNormConfig(0, 0.0, gates_before_norm=False, has_sigmoid_gate=False),
]
TAP_COUNT = 4
# For each forward pass and sequence: the accepted tokens in its chunk, and the rejected tokens after them.
CHUNK_PLANS = [[(2, 0), (37, 0)], [(14, 16), (1, 3)], [(1, 0), (10, 0)], [(16, 0), (1, 16)], [(1, 0), (2, 0)]]


def run_in_chunks(kernels, run_kernel, sequences, lookback, state_shape=(0, 0, 0)):
    """The outputs of the accepted tokens of `sequences`, a [2, tokens, width] tensor, under `CHUNK_PLANS`."""
    convert, rng, device = kernels.to_backend_array, random.Random(0), sequences.device
    history = sequences.new_full((12, MAX_UNCOMMITTED_TOKENS + lookback, sequences.shape[2]), torch.nan)
    cache = RecurrentCache(
        convert(history), convert(torch.full((12, *state_shape), torch.nan, device=device))
    )
    starts, state_indices, state_positions, outputs = [0, 0], [0, 1], [0, 0], [[], []]
    for step, plan in enumerate(CHUNK_PLANS):
        rows, chunks, chunk_indices = [], [], []
        for index, (accepted_count, rejected_count) in enumerate(plan):
            start, source = starts[index], state_indices[index]
            target = source + 2 * (step in (2, 4) or rng.random() < 0.3)
            commit_position = (start + accepted_count - (step != 2)) // PAGE_TOKENS * PAGE_TOKENS
            end = start + accepted_count + rejected_count
            chunks.append(
                [len(chunk_indices), start, end, source, state_positions[index], target, commit_position]
            )
            rows += [sequences[index, start : start + accepted_count], -sequences[index, :rejected_count]]
            chunk_indices += [index] * (end - start)
            starts[index], state_indices[index], state_positions[index] = (
                start + accepted_count,
                target,
                commit_position,
            )
        inputs = convert(torch.cat([*rows, sequences[0, :3]]))  # with three padding tokens
        metadata = RecurrentMetadata(
            *(
                convert(torch.tensor(values, dtype=torch.int32, device=device))
                for values in ([*chunks, [0] * CHUNK_FIELD_COUNT], [*chunk_indices, -1, -1, -1])
            )
        )
        output = torch.as_tensor(run_kernel(inputs, cache, metadata))
        kernels.store_history(inputs, cache.history, metadata)
        for index, (accepted_count, _) in enumerate(plan):
            outputs[index].append(output[..., chunks[index][0] : chunks[index][0] + accepted_count, :])
    return [torch.cat(parts, -2) for parts in outputs]


def make_scan_inputs(config, dtype=torch.float32, device="cpu"):
    """Two sequences, the filters and the head parameters."""
    torch.manual_seed(0)
    sequences = torch.randn(2, 51, config.input_width)
    sequences[1, 18:34] = sequences[1, 18]  # equal keys give the delta rule its worst conditioning
    head_parameters = torch.randn(3, config.head_count)
    head_parameters[0] = -torch.logspace(-2, 1, config.head_count)
    filters = 0.5 * torch.randn(TAP_COUNT + 1, config.channel_count)
    return sequences.to(device, dtype), filters.to(device), head_parameters.to(device)


def run_scan_case(kernels, config, dtype=torch.float32, device="cpu"):
    sequences, *weights = make_scan_inputs(config, dtype, device)

    def run_kernel(inputs, cache, metadata):
        return kernels.convolve_and_scan(
            inputs, *map(kernels.to_backend_array, weights), cache, config, metadata
        )

    state_shape = config.head_count, config.key_size, config.value_size
    return run_in_chunks(kernels, run_kernel, sequences, TAP_COUNT - 1, state_shape)


def run_gather_case(kernels, sequences, dilation):
    def run_kernel(inputs, cache, metadata):
        return kernels.gather_history(inputs, cache.history, metadata, TAP_COUNT, dilation)

    return run_in_chunks(kernels, run_kernel, sequences, (TAP_COUNT - 1) * dilation)


def run_norm_case(kernels, config, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    tensors = *torch.randn(2, 3, 96).to(device, dtype), torch.randn(96).to(device)
    return torch.as_tensor(kernels.gated_rms_norm(*map(kernels.to_backend_array, tensors), config))
