"""Compares a fused implementation with the module that it would replace, without reading large weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from server.kernels.backends import Linear, load_reference_backend
from server.models.layers.linear import LinearMethod, LinearPart
from server.models.weight_files import WeightLoader

# One token has each scale. Small values reveal an epsilon, and large values a clamp.
_TOKEN_SCALES = (1e-4, 1e-2, 1.0, 3.0, 30.0, 1000.0)
PROBE_TOKEN_COUNT = len(_TOKEN_SCALES)


class ProbeMethod(LinearMethod):
    """float32 reference kernels, with a cheap random linear map in place of each module's weight."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(load_reference_backend(), WeightLoader(device, torch.float32))
        self._generator = torch.Generator().manual_seed(0)
        self._linear_maps: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def create_random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)

    def create_states(self, width: int) -> Tensor:
        """[1, PROBE_TOKEN_COUNT, width]. The mean is not 0, which reveals a norm that subtracts it."""
        scales = torch.tensor(_TOKEN_SCALES, device=self.device)[:, None]
        return (self.create_random(1, PROBE_TOKEN_COUNT, width) + 0.5) * scales

    def load_linear(self, parts: Sequence[LinearPart]) -> Linear:
        return lambda inputs, masks=None: torch.cat(
            [self._apply_linear_map(module, inputs)[..., rows] for module, rows in parts], dim=-1
        )

    def run_original(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Returns None if the module rejects the arguments."""
        linears = [child for child in module.children() if isinstance(child, nn.Linear)]
        with override_forwards({linear: partial(self._apply_linear_map, linear) for linear in linears}):
            try:
                return module(*args, **kwargs)
            except Exception:  # the model's code may raise anything
                return None

    def _apply_linear_map(self, module: Any, inputs: Tensor) -> Tensor:
        if module not in self._linear_maps:
            indices = torch.randint(module.in_features, (module.out_features,), generator=self._generator)
            self._linear_maps[module] = indices.to(self.device), self.create_random(module.out_features)
        indices, factors = self._linear_maps[module]
        return inputs.index_select(-1, indices) * factors


@contextmanager
def override_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    previous = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, previous_forward in previous.items():
            del module.forward
            if previous_forward is not None:
                module.forward = previous_forward


def is_close(actual: Tensor, expected: object, tolerance: float = 1e-5) -> bool:
    """Whether the relative error of every row is within `tolerance`. NaN never is."""
    if not isinstance(expected, Tensor) or actual.shape != expected.shape:
        return False
    errors = (actual.float() - expected.float()).norm(dim=-1)
    return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())


def get_parameter_names(module_class: type[nn.Module]) -> tuple[str, ...]:
    """Of the class's `forward`, without `self` and `**kwargs`."""
    parameters = list(inspect.signature(module_class.forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD)
