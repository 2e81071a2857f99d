"""Inputs for the mixture-of-experts kernels, on every backend."""

from typing import NamedTuple

import torch


class ExpertCase(NamedTuple):
    token_count: int
    expert_count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    has_bias: bool = False
    is_transposed: bool = False
    weight_dtype: torch.dtype = torch.bfloat16


EXPERT_CASES = {
    "one-token": ExpertCase(1, 6, 2, 32, 16),
    "odd-sizes": ExpertCase(9, 5, 3, 70, 37, has_bias=True, weight_dtype=torch.float32),
    "transposed": ExpertCase(40, 7, 2, 48, 24, has_bias=True, is_transposed=True),
    "several-tiles": ExpertCase(530, 3, 2, 16, 8),
}
REAL_EXPERT_CASES = {
    "qwen3-decode": ExpertCase(8, 128, 8, 2048, 768),
    "qwen3-prefill": ExpertCase(1024, 128, 8, 2048, 768),
    "gpt-oss-prefill": ExpertCase(512, 32, 4, 2880, 2880, has_bias=True, is_transposed=True),
}


def run_expert_case(kernels, case, dtype=torch.float32, device="cpu", fill=True):
    """The outputs of both matmuls and of the weighted sum. Without `fill`, weights are uninitialized."""
    generator = torch.Generator(device).manual_seed(0)
    convert, experts = kernels.to_backend_array, kernels.experts

    def make_random(*size):
        return torch.randn(size, generator=generator, device=device)

    def pack_random_experts(width, depth):
        shape = (case.expert_count, *((depth, width) if case.is_transposed else (width, depth)))
        weight = (
            (make_random(*shape) / depth**0.5).to(case.weight_dtype)
            if fill
            else torch.empty(shape, dtype=dtype)
        )
        weight = weight if kernels.packs_stored_dtype else weight.to(dtype)
        bias = make_random(case.expert_count, width).to(dtype) if case.has_bias else None
        return experts.pack_experts(weight.mT if case.is_transposed else weight, bias)

    # Experts differ in popularity, so that some have no token and others many.
    scores = make_random(case.token_count, case.expert_count) + make_random(case.expert_count)
    route_weights, expert_ids = scores.topk(case.top_k)
    groups = experts.group_by_expert(convert(expert_ids), case.expert_count)
    states = convert(make_random(case.token_count, case.hidden_size).to(dtype))
    up = pack_random_experts(case.intermediate_size, case.hidden_size)(states, groups)
    down = pack_random_experts(case.hidden_size, case.intermediate_size)(up, groups)
    return [
        torch.as_tensor(output)
        for output in (up, down, experts.sum_expert_outputs(down, convert(route_weights)))
    ]
