"""Gated MLPs as two matmuls and one activation kernel."""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any

from torch import Tensor, nn

from server.kernels.interface import Array
from server.models.layers.linear import ALL_OUTPUTS, LinearMethod, flatten_tokens, unflatten_tokens
from server.models.layers.verification import ProbeMethod, get_parameter_names, is_close

GATED_ACTIVATIONS = ("silu_and_mul", "gelu_and_mul")  # fields of `KernelBackend`


class FusedMLP:
    def __init__(self, linears: tuple[nn.Module, ...], activation: str, method: LinearMethod) -> None:
        """`linears` are the gate, up and down projections. The first two may be one module."""
        self._gate_up = method.load_linear([(linear, ALL_OUTPUTS) for linear in linears[:-1]])
        self._down = method.load_linear([(linears[-1], ALL_OUTPUTS)])
        self._activate: Callable[[Array], Array] = getattr(method.kernels, activation)
        self._to_backend_array = method.kernels.to_backend_array

    def __call__(self, states: Tensor) -> Tensor:
        return unflatten_tokens(self.compute_output(flatten_tokens(self._to_backend_array, states)), states)

    def compute_output(self, states: Array) -> Array:
        return self._down(self._activate(self._gate_up(states)))


def fuse_mlp(module: nn.Module, method: LinearMethod, probe: ProbeMethod) -> FusedMLP | None:
    linears: list[Any] = [child for child in module.children() if method.can_load(child)]
    if len(linears) not in (2, 3) or len(get_parameter_names(type(module))) != 1:
        return None
    if len(list(module.parameters())) != sum(len(list(linear.parameters())) for linear in linears):
        return None
    for order, activation in product(permutations(linears), GATED_ACTIVATIONS):
        *projections, down = order
        shape = (down.out_features, 2 * down.in_features // len(projections))
        if all((linear.in_features, linear.out_features) == shape for linear in projections):
            states = probe.create_states(down.out_features)
            if is_close(FusedMLP(order, activation, probe)(states), probe.run_original(module, states)):
                return FusedMLP(order, activation, method)
    return None
