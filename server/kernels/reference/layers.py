"""The dense matmul, and the operations between the matmuls of a decoder layer. Each takes [tokens, width]."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from server.kernels.interface import AttentionConfig

# GELU's tanh approximation equals x * sigmoid(a * x + b * x**3), with these a and b.
GELU_COEFFICIENTS = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def pack_linear(weight: Tensor | Sequence[Tensor], bias: Tensor | None) -> Callable[..., Tensor]:
    """Several weights are concatenated along their outputs.

    The result takes inputs and optional token masks. Outputs that a row's mask excludes may have any value.
    """
    parts = [weight] if isinstance(weight, Tensor) else list(weight)
    merged = torch.cat(parts) if len(parts) > 1 else parts[0]
    return lambda inputs, masks=None: functional.linear(inputs, merged, bias)


def rms_norm(states: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return _rms_norm(states, weight, epsilon).to(states.dtype)


def fused_add_rms_norm(
    residual: Tensor, update: Tensor, weight: Tensor, epsilon: float, update_scale: float = 1.0
) -> Tensor:
    """Adds `update * update_scale` to `residual` in place, and returns the RMS norm of the sum."""
    return rms_norm(residual.add_(update, alpha=update_scale), weight, epsilon)


def split_qkv_and_apply_rope(
    projected: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary_size: int,
    config: AttentionConfig,
    norms: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [tokens, heads, head_size], from the leading columns of `projected`.

    The first `rotary_size` elements of each head are rotated, in two halves. `cos` and `sin` have that width,
    or half of it if both halves use the same values, and are None if `rotary_size` is 0. `norms`, if given,
    is [2, head_size]: the weights of an RMS norm on each head of the queries and of the keys.
    """
    counts = [config.head_count, config.kv_head_count, config.kv_head_count]
    heads = projected[:, : sum(counts) * config.head_size].unflatten(1, (-1, config.head_size))
    query, key, value = heads.split(counts, dim=1)

    def rotate_heads(states: Tensor, norm_index: int) -> Tensor:
        states = states.float() if norms is None else _rms_norm(states, norms[norm_index], epsilon)
        if cos is not None and sin is not None:
            half = rotary_size // 2
            first, second, rest = states.split([half, half, config.head_size - rotary_size], dim=2)
            rotated_first = first * cos[:, None, :half] - second * sin[:, None, :half]
            rotated_second = second * cos[:, None, -half:] + first * sin[:, None, -half:]
            states = torch.cat([rotated_first, rotated_second, rest], dim=2)
        return states.to(value.dtype).contiguous()

    return rotate_heads(query, 0), rotate_heads(key, 1), value.contiguous()


def silu_and_mul(projected: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second half."""
    gate, values = projected.float().chunk(2, dim=1)
    return (functional.silu(gate) * values).to(projected.dtype)


def gelu_and_mul(projected: Tensor) -> Tensor:
    """As `silu_and_mul`, with the tanh approximation of GELU."""
    gate, values = projected.float().chunk(2, dim=1)
    return (functional.gelu(gate, approximate="tanh") * values).to(projected.dtype)


def _rms_norm(states: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return functional.rms_norm(
        states.float(), states.shape[-1:], None if weight is None else weight.float(), epsilon
    )
