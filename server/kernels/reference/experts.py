"""The matmuls of a mixture of experts. A route is one (token, chosen expert) pair, in row-major order."""

import torch
from torch import Tensor
from torch.nn import functional


def group_by_expert(expert_ids: Tensor, expert_count: int) -> list[Tensor]:
    """Groups the routes of int64 `expert_ids` [tokens, top_k], in a form that only `PackedExperts` reads."""
    route_experts = expert_ids.flatten()
    return list(route_experts.argsort().split(route_experts.bincount(minlength=expert_count).tolist()))


class PackedExperts:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [experts, outputs, inputs] with any strides, and `bias` [experts, outputs]."""
        self._weight, self._bias = weight, bias

    def __call__(self, inputs: Tensor, groups: list[Tensor]) -> Tensor:
        """Returns [routes, outputs]. `inputs` has a row for each token, or for each route."""
        route_count = sum(map(len, groups))
        output = inputs.new_empty((route_count, self._weight.shape[1]))
        for expert, routes in enumerate(groups):
            if len(routes):
                rows = inputs[routes // (route_count // len(inputs))]
                bias = None if self._bias is None else self._bias[expert]
                output[routes] = functional.linear(rows, self._weight[expert], bias)
        return output


def sum_expert_outputs(outputs: Tensor, route_weights: Tensor) -> Tensor:
    """Each token's weighted sum of `outputs` [routes, width], with `route_weights` [tokens, top_k]."""
    by_token = outputs.unflatten(0, route_weights.shape)
    return torch.bmm(route_weights.to(outputs.dtype)[:, None], by_token)[:, 0]
