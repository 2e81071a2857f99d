"""Mixtures of experts as two grouped matmuls, with no host synchronization."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from server.kernels.interface import Array
from server.models.layers.linear import LinearMethod
from server.models.layers.mlp import GATED_ACTIVATIONS
from server.models.layers.verification import ProbeMethod, is_close

_PROBE_SIZE = 16


class FusedExperts:
    """Implements transformers' `ExpertsInterface` for one module, whose attributes describe its layout."""

    def __init__(self, module: Any, method: LinearMethod, probe: ProbeMethod) -> None:
        self._kernels, self._to_backend_array = method.kernels.experts, method.kernels.to_backend_array
        self._normalize = (
            module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        )
        up_name = "gate_up_proj" if module.has_gate else "up_proj"
        self._expert_count = len(module.down_proj)
        up_width = getattr(module, up_name).shape[2 if module.is_transposed else 1]
        self._activate = _select_activation(module, up_width, method, probe)
        self._up, self._down = (_load_projection(module, name, method) for name in (up_name, "down_proj"))

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` has a row for each token, or for each of a token's chosen experts."""
        kernels, convert = self._kernels, self._to_backend_array
        groups = kernels.group_by_expert(convert(top_k_index.contiguous()), self._expert_count)
        outputs = self._down(self._activate(self._up(convert(hidden_states.contiguous()), groups)), groups)
        if self._normalize is not None:
            outputs = convert(self._normalize(torch.as_tensor(outputs), top_k_index.flatten()))
        return torch.as_tensor(kernels.sum_expert_outputs(outputs, convert(top_k_weights.contiguous())))


def fuse_experts(module: Any, method: LinearMethod, probe: ProbeMethod) -> FusedExperts | None:
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj")):
        return None
    return FusedExperts(module, method, probe)


class InputScaledMoE:
    """A block, such as Llama 4's, that scales each expert's input by its score and runs every expert."""

    def __init__(self, module: Any, method: LinearMethod, probe: ProbeMethod) -> None:
        experts = module.experts
        experts.has_gate, experts.has_bias, experts.is_transposed = True, False, True
        experts._apply_gate = partial(_apply_concatenated_gate, experts.act_fn)
        self._module, self._experts = module, FusedExperts(experts, method, probe)
        experts.forward = self._experts  # marks it as fused

    def __call__(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        states = hidden_states.reshape(-1, hidden_states.shape[-1])
        all_scores, router_logits = self._module.router(states)
        scores, expert_ids = all_scores.topk(self._module.top_k)
        inputs = (states[:, None] * scores[..., None]).flatten(0, 1)
        routed = self._experts(inputs, expert_ids, torch.ones_like(scores))
        return self._module.shared_expert(states) + routed, router_logits


def fuse_input_scaled_moe(module: Any, method: LinearMethod, probe: ProbeMethod) -> InputScaledMoE | None:
    if not all(hasattr(module, name) for name in ("experts", "router", "shared_expert", "top_k")):
        return None
    if hasattr(module.experts, "has_gate") or not hasattr(module.shared_expert, "config"):
        return None
    try:  # compares on a small instance of the class, since the original reads every expert's weights
        config = deepcopy(module.shared_expert.config)
        config.hidden_size = config.intermediate_size = _PROBE_SIZE
        small = type(module)(config).to(probe.device, torch.float32).requires_grad_(False)
        for parameter in small.parameters():
            parameter.copy_(probe.create_random(*parameter.shape))
        states = probe.create_states(_PROBE_SIZE)
        expected = small(states)[0]
        is_equal = is_close(InputScaledMoE(small, probe, probe)(states)[0], expected, tolerance=1e-4)
    except Exception:  # whatever the model's code raises, the pattern does not apply
        return None
    return InputScaledMoE(module, method, probe) if is_equal else None


def _load_projection(module: Any, name: str, method: LinearMethod) -> Callable[[Array, Any], Array]:
    weight, bias = (
        getattr(module, name).data,
        getattr(module, f"{name}_bias").data if module.has_bias else None,
    )
    setattr(module, name, method.create_placeholder())
    return method.load_experts(weight.mT if module.is_transposed else weight, bias)


def _select_activation(
    module: Any, width: int, method: LinearMethod, probe: ProbeMethod
) -> Callable[[Array], Array]:
    """A fused kernel if one equals the module's gate, and otherwise the module's own code."""
    activate = module._apply_gate if module.has_gate else module.act_fn
    if module.has_gate:
        projected = probe.create_states(width)[0]
        expected = activate(projected.clone())
        for name in GATED_ACTIVATIONS:
            if is_close(getattr(probe.kernels, name)(projected), expected):
                return getattr(method.kernels, name)
    return lambda projected: method.kernels.to_backend_array(
        activate(torch.as_tensor(projected)).contiguous()
    )


def _apply_concatenated_gate(activate: Callable[[Tensor], Tensor], projected: Tensor) -> Tensor:
    gate, values = projected.chunk(2, dim=-1)
    return activate(gate) * values
