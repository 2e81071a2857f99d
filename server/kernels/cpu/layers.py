"""The operations between the matmuls of a decoder layer. Each takes [tokens, width]."""

import numpy as np
from numba import prange

from server.kernels.cpu.simd import exp, parallel, serial
from server.kernels.interface import AttentionConfig
from server.kernels.reference.layers import GELU_COEFFICIENTS


def split_qkv_and_apply_rope(
    projected: np.ndarray,
    cos: np.ndarray | None,
    sin: np.ndarray | None,
    rotary_size: int,
    config: AttentionConfig,
    norms: np.ndarray | None,
    epsilon: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if cos is None:  # never read, but avoids another specialization
        cos = sin = projected
    sizes = config.head_count, config.kv_head_count, config.head_size
    return _split_qkv_and_apply_rope(projected, cos, sin, rotary_size // 2, *sizes, norms, epsilon)


def fused_add_rms_norm(
    residual: np.ndarray, update: np.ndarray, weight: np.ndarray, epsilon: float, update_scale: float = 1.0
) -> np.ndarray:
    return _fused_add_rms_norm(residual, update, weight, epsilon, update_scale)


def silu_and_mul(projected: np.ndarray) -> np.ndarray:
    return _activate_and_mul(projected, 1.0, 0.0)


def gelu_and_mul(projected: np.ndarray) -> np.ndarray:
    return _activate_and_mul(projected, *GELU_COEFFICIENTS)


@serial
def rms_norm(states: np.ndarray, weight: np.ndarray | None, epsilon: float) -> np.ndarray:
    output = np.empty(states.shape, np.float32)
    for token in range(len(states)):
        _rms_norm_row(states[token], weight, epsilon, output[token])
    return output


@serial
def _fused_add_rms_norm(
    residual: np.ndarray, update: np.ndarray, weight: np.ndarray, epsilon: float, update_scale: float
) -> np.ndarray:
    token_count, width = residual.shape
    output = np.empty((token_count, width), np.float32)
    for token in range(token_count):
        for column in range(width):
            residual[token, column] += update[token, column] * np.float32(update_scale)
        _rms_norm_row(residual[token], weight, epsilon, output[token])
    return output


@serial
def _split_qkv_and_apply_rope(
    projected: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    half: int,
    head_count: int,
    kv_head_count: int,
    head_size: int,
    norms: np.ndarray | None,
    epsilon: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    token_count, second_start = len(projected), cos.shape[1] - half
    query = np.empty((token_count, head_count, head_size), np.float32)
    key = np.empty((token_count, kv_head_count, head_size), np.float32)
    value = np.empty((token_count, kv_head_count, head_size), np.float32)
    normalized = np.empty(head_size, np.float32)
    for token in range(token_count):
        first_cos, first_sin = cos[token], sin[token]
        second_cos, second_sin = cos[token, second_start:], sin[token, second_start:]
        for head in range(head_count + kv_head_count):
            states = projected[token, head * head_size : (head + 1) * head_size]
            if norms is not None:
                _rms_norm_row(states, norms[int(head >= head_count)], epsilon, normalized)
                states = normalized
            target = query[token, head] if head < head_count else key[token, head - head_count]
            second_states, second_target = states[half:], target[half:]
            for column in range(half):
                first, second = states[column], second_states[column]
                target[column] = first * first_cos[column] - second * first_sin[column]
                second_target[column] = second * second_cos[column] + first * second_sin[column]
            for column in range(2 * half, head_size):
                target[column] = states[column]
        for head in range(kv_head_count):
            states = projected[token, (head_count + kv_head_count + head) * head_size :]
            for column in range(head_size):
                value[token, head, column] = states[column]
    return query, key, value


@parallel
def _activate_and_mul(projected: np.ndarray, linear: float, cubic: float) -> np.ndarray:
    """The activation is x * sigmoid(linear * x + cubic * x**3)."""
    token_count, width = len(projected), projected.shape[1] // 2
    output = np.empty((token_count, width), np.float32)
    for token in prange(token_count):
        gate, values = projected[token, :width], projected[token, width:]
        _activate_and_mul_row(gate, values, np.float32(linear), np.float32(cubic), output[token])
    return output


@serial
def _activate_and_mul_row(
    gate: np.ndarray, values: np.ndarray, linear: np.float32, cubic: np.float32, output: np.ndarray
) -> None:
    for column in range(len(output)):
        x = gate[column]
        output[column] = x * values[column] / (np.float32(1) + exp(-x * (linear + cubic * x * x)))


@serial
def _rms_norm_row(states: np.ndarray, weight: np.ndarray | None, epsilon: float, output: np.ndarray) -> None:
    square_sum = np.float32(0)
    for column in range(len(states)):
        square_sum += states[column] * states[column]
    scale = np.float32(1 / np.sqrt(square_sum / len(states) + epsilon))
    for column in range(len(states)):
        if weight is None:
            output[column] = states[column] * scale
        else:
            output[column] = states[column] * scale * weight[column]
