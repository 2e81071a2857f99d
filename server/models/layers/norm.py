"""RMS norms in one kernel, whether they scale by `weight`, by `1 + weight` or not at all."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from server.models.layers.linear import LinearMethod, flatten_tokens, unflatten_tokens
from server.models.layers.verification import ProbeMethod, get_parameter_names, is_close

_EPSILON_NAMES = ("variance_epsilon", "eps", "epsilon")
_PROBE_WIDTH = 96  # for a norm that has no weight


class NormParameters(NamedTuple):
    weight: Tensor | None  # float32, with any offset added
    epsilon: float


class FusedRMSNorm:
    def __init__(self, module: nn.Module, parameters: NormParameters, method: LinearMethod) -> None:
        self._kernels, self._dtype, self._original_forward = method.kernels, method.dtype, module.forward
        self.weight = (
            None if parameters.weight is None else method.kernels.to_backend_array(parameters.weight)
        )
        self.epsilon = parameters.epsilon

    def __call__(self, states: Tensor) -> Tensor:
        if states.dtype != self._dtype:  # models differ in which dtype they then return
            return self._original_forward(states)
        inputs = flatten_tokens(self._kernels.to_backend_array, states)
        return unflatten_tokens(self._kernels.rms_norm(inputs, self.weight, self.epsilon), states)


def fuse_rms_norm(module: nn.Module, method: LinearMethod, probe: ProbeMethod) -> FusedRMSNorm | None:
    parameters = match_rms_norm(module, probe)
    if parameters is None or any(weight.dtype != method.dtype for weight in module.parameters()):
        return None
    return FusedRMSNorm(module, parameters, method)


def match_rms_norm(module: Any, probe: ProbeMethod) -> NormParameters | None:
    if "Norm" not in type(module).__name__ or len(get_parameter_names(type(module))) != 1:
        return None
    epsilon = next((getattr(module, name) for name in _EPSILON_NAMES if hasattr(module, name)), None)
    weight = getattr(module, "weight", None)
    if not isinstance(epsilon, float) or (weight is not None and weight.dim() != 1):
        return None
    states = probe.create_states(_PROBE_WIDTH if weight is None else len(weight))
    expected = probe.run_original(module, states)
    for candidate in [None] if weight is None else [weight.data.float(), weight.data.float() + 1]:
        if is_close(probe.kernels.rms_norm(states, candidate, epsilon), expected):
            return NormParameters(candidate, epsilon)
    return None
