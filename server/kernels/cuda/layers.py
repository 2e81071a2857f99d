"""The operations between the matmuls of a decoder layer. Each takes [tokens, width]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from server.kernels.interface import AttentionConfig
from server.kernels.reference.layers import GELU_COEFFICIENTS

_GATE_BLOCK = 1024


def rms_norm(states: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return fused_add_rms_norm(states, None, weight, epsilon)


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, update_scale: float = 1.0
) -> Tensor:
    token_count, width = residual.shape
    output = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    _fused_add_rms_norm[(token_count,)](
        *(residual, update, weight, output),
        EPSILON=epsilon,
        UPDATE_SCALE=update_scale,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 8),
    )
    return output


def split_qkv_and_apply_rope(
    projected: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary_size: int,
    config: AttentionConfig,
    norms: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    token_count = len(projected)
    query, key, value = (
        projected.new_empty((token_count, head_count, config.head_size))
        for head_count in (config.head_count, config.kv_head_count, config.kv_head_count)
    )
    _split_qkv_and_apply_rope[(token_count, config.head_count + 2 * config.kv_head_count)](
        *(projected, cos, sin, norms, query, key, value),
        EPSILON=epsilon,
        WIDTH=projected.shape[1],
        HEAD_COUNT=config.head_count,
        KV_HEAD_COUNT=config.kv_head_count,
        HEAD_SIZE=config.head_size,
        HALF=rotary_size // 2,
        COS_WIDTH=0 if cos is None else cos.shape[1],
        BLOCK=triton.next_power_of_2(config.head_size),
        num_warps=1,
    )
    return query, key, value


def silu_and_mul(projected: Tensor) -> Tensor:
    return _launch_activate_and_mul(projected, 1.0, 0.0)


def gelu_and_mul(projected: Tensor) -> Tensor:
    return _launch_activate_and_mul(projected, *GELU_COEFFICIENTS)


def _launch_activate_and_mul(projected: Tensor, linear: float, cubic: float) -> Tensor:
    token_count, width = len(projected), projected.shape[1] // 2
    output = projected.new_empty((token_count, width))
    _activate_and_mul[(token_count, triton.cdiv(width, _GATE_BLOCK))](
        projected, output, LINEAR=linear, CUBIC=cubic, WIDTH=width, BLOCK=_GATE_BLOCK
    )
    return output


@triton.jit
def _fused_add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    EPSILON: tl.constexpr,
    UPDATE_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    states = tl.load(residual + offsets, mask=in_row, other=0.0).to(tl.float32)
    if update is not None:
        states += tl.load(update + offsets, mask=in_row, other=0.0).to(tl.float32) * UPDATE_SCALE
        rounded = states.to(residual.dtype.element_ty)
        tl.store(residual + offsets, rounded, mask=in_row)
        states = rounded.to(tl.float32)
    states *= tl.rsqrt(tl.sum(states * states, 0) / WIDTH + EPSILON)
    if weight is not None:
        states *= tl.load(weight + columns, mask=in_row)
    tl.store(output + offsets, states, mask=in_row)


@triton.jit
def _split_qkv_and_apply_rope(
    projected: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norms: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    COS_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    in_head, is_first, is_rotated = columns < HEAD_SIZE, columns < HALF, columns < 2 * HALF
    source = projected + token * WIDTH + head * HEAD_SIZE
    states = tl.load(source + columns, mask=in_head, other=0.0).to(tl.float32)
    if head < HEAD_COUNT + KV_HEAD_COUNT:
        paired_columns = tl.where(is_first, columns + HALF, columns - HALF)
        paired = tl.load(source + paired_columns, mask=is_rotated, other=0.0).to(tl.float32)
        if norms is not None:
            scale = tl.rsqrt(tl.sum(states * states, 0) / HEAD_SIZE + EPSILON)
            weights = norms + tl.where(head < HEAD_COUNT, 0, HEAD_SIZE)
            states *= scale * tl.load(weights + columns, mask=in_head, other=0.0)
            paired *= scale * tl.load(weights + paired_columns, mask=is_rotated, other=0.0)
        if cos is not None:
            offsets = token * COS_WIDTH + tl.where(is_first, columns, columns + (COS_WIDTH - 2 * HALF))
            cosines = tl.load(cos + offsets, mask=is_rotated, other=1.0).to(tl.float32)
            sines = tl.load(sin + offsets, mask=is_rotated, other=0.0).to(tl.float32)
            states = states * cosines + tl.where(is_first, -paired, paired) * sines
    if head < HEAD_COUNT:
        tl.store(query + (token * HEAD_COUNT + head) * HEAD_SIZE + columns, states, mask=in_head)
    elif head < HEAD_COUNT + KV_HEAD_COUNT:
        key_row = token * KV_HEAD_COUNT + head - HEAD_COUNT
        tl.store(key + key_row * HEAD_SIZE + columns, states, mask=in_head)
    else:
        value_row = token * KV_HEAD_COUNT + head - HEAD_COUNT - KV_HEAD_COUNT
        tl.store(value + value_row * HEAD_SIZE + columns, states, mask=in_head)


@triton.jit
def _activate_and_mul(
    projected: tl.tensor,
    output: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The activation is x * sigmoid(LINEAR * x + CUBIC * x**3)."""
    row_start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    gate = tl.load(projected + 2 * row_start + columns, mask=in_row).to(tl.float32)
    values = tl.load(projected + 2 * row_start + WIDTH + columns, mask=in_row)
    activated = gate * tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate))
    tl.store(output + row_start + columns, activated * values, mask=in_row)
