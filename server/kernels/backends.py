"""The sets of kernels that an engine can run on. `reference` documents each signature."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from server.kernels.interface import Array, PenaltyMetadata, SamplingMetadata

Linear = Callable[..., Array]  # see `reference.layers.pack_linear`


@dataclass(frozen=True, slots=True)
class ExpertKernels:
    group_by_expert: Callable[[Array, int], Any]
    pack_experts: Callable[[Tensor, Tensor | None], Callable[[Array, Any], Array]]
    sum_expert_outputs: Callable[[Array, Array], Array]


@dataclass(frozen=True, slots=True)
class KernelBackend:
    to_backend_array: Callable[[Tensor], Array]  # shares the tensor's memory
    paged_attention: Callable[..., Array]
    select_positions: Callable[..., Array]
    fused_add_rms_norm: Callable[..., Array]
    split_qkv_and_apply_rope: Callable[..., tuple[Array, Array, Array]]
    silu_and_mul: Callable[[Array], Array]
    gather_history: Callable[..., Array]
    store_history: Callable[..., None]
    convolve_and_scan: Callable[..., Array]
    gated_rms_norm: Callable[..., Array]
    gelu_and_mul: Callable[[Array], Array]
    rms_norm: Callable[[Array, Array | None, float], Array]
    pack_linear: Callable[..., Linear]
    packs_stored_dtype: bool  # whether weights are packed from any dtype, or from the activations' only
    experts: ExpertKernels
    apply_penalties: Callable[[Tensor, PenaltyMetadata], None]
    compute_top_k_thresholds: Callable[[Tensor, SamplingMetadata, Tensor, Tensor, int], None]
    sample_tokens: Callable[[Tensor, SamplingMetadata], Tensor]
    compute_logprobs: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int], list[Tensor]]


def load_reference_backend() -> KernelBackend:
    """Plain torch, for any device and dtype."""
    from server.kernels.reference import (
        attention,
        experts,
        indexer,
        layers,
        logprobs,
        penalties,
        recurrent,
        sampling,
    )

    return KernelBackend(
        to_backend_array=torch.as_tensor,
        paged_attention=attention.paged_attention,
        select_positions=indexer.select_positions,
        fused_add_rms_norm=layers.fused_add_rms_norm,
        split_qkv_and_apply_rope=layers.split_qkv_and_apply_rope,
        silu_and_mul=layers.silu_and_mul,
        gelu_and_mul=layers.gelu_and_mul,
        rms_norm=layers.rms_norm,
        experts=ExpertKernels(experts.group_by_expert, experts.PackedExperts, experts.sum_expert_outputs),
        pack_linear=layers.pack_linear,
        gather_history=recurrent.gather_history,
        store_history=recurrent.store_history,
        convolve_and_scan=recurrent.convolve_and_scan,
        gated_rms_norm=recurrent.gated_rms_norm,
        packs_stored_dtype=False,
        apply_penalties=penalties.apply_penalties,
        compute_top_k_thresholds=sampling.compute_top_k_thresholds,
        sample_tokens=sampling.sample_tokens,
        compute_logprobs=logprobs.compute_logprobs,
    )


def load_cpu_backend() -> KernelBackend:
    """numba, for float32 on a CPU."""
    from server.kernels.cpu import (
        attention,
        experts,
        indexer,
        layers,
        linear,
        logprobs,
        penalties,
        recurrent,
        sampling,
        simd,
    )

    simd.use_torch_thread_count()
    return KernelBackend(
        to_backend_array=Tensor.numpy,
        paged_attention=attention.paged_attention,
        select_positions=indexer.select_positions,
        fused_add_rms_norm=layers.fused_add_rms_norm,
        split_qkv_and_apply_rope=layers.split_qkv_and_apply_rope,
        silu_and_mul=layers.silu_and_mul,
        gelu_and_mul=layers.gelu_and_mul,
        rms_norm=layers.rms_norm,
        experts=ExpertKernels(experts.group_by_expert, experts.PackedExperts, experts.sum_expert_outputs),
        pack_linear=linear.PackedLinear,
        gather_history=recurrent.gather_history,
        store_history=recurrent.store_history,
        convolve_and_scan=recurrent.convolve_and_scan,
        gated_rms_norm=recurrent.gated_rms_norm,
        packs_stored_dtype=True,
        apply_penalties=penalties.apply_penalties,
        compute_top_k_thresholds=sampling.compute_top_k_thresholds,
        sample_tokens=sampling.sample_tokens,
        compute_logprobs=logprobs.compute_logprobs,
    )


def load_cuda_backend() -> KernelBackend:
    """Triton, which only torch's CUDA builds include, hence the late import."""
    from server.kernels.cuda import attention, experts, indexer, layers, penalties, recurrent, sampling

    return replace(
        load_reference_backend(),
        paged_attention=attention.paged_attention,
        select_positions=indexer.select_positions,
        fused_add_rms_norm=layers.fused_add_rms_norm,
        split_qkv_and_apply_rope=layers.split_qkv_and_apply_rope,
        silu_and_mul=layers.silu_and_mul,
        gather_history=recurrent.gather_history,
        store_history=recurrent.store_history,
        convolve_and_scan=recurrent.convolve_and_scan,
        gated_rms_norm=recurrent.gated_rms_norm,
        gelu_and_mul=layers.gelu_and_mul,
        rms_norm=layers.rms_norm,
        experts=ExpertKernels(experts.group_by_expert, experts.PackedExperts, experts.sum_expert_outputs),
        apply_penalties=penalties.apply_penalties,
        sample_tokens=sampling.sample_tokens,
    )
