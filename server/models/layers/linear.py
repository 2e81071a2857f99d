"""The linear method, which turns stored weights into matmuls, and linear modules that run on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from server.kernels.backends import KernelBackend, Linear
from server.kernels.interface import Array
from server.models.weight_files import WeightLoader

LinearPart = tuple[Any, slice]  # a linear module, and a range of its outputs
ALL_OUTPUTS = slice(None)


class LinearMethod:
    """Every large weight passes through here once. A quantised format or a shard would be another method."""

    def __init__(self, kernels: KernelBackend, loader: WeightLoader) -> None:
        self.kernels = kernels
        self.device, self.dtype = loader.device, loader.dtype
        self._loader = loader

    def can_load(self, module: nn.Module | None) -> bool:
        """Subclasses of `nn.Linear` have a `forward` of their own."""
        return type(module) is nn.Linear and self._loader.get_final_dtype(module.weight) == self.dtype

    def load_linear(self, parts: Sequence[LinearPart]) -> Linear:
        """One matmul that concatenates the outputs of `parts`. Their modules lose their weights."""
        weights = [self._load_weight(module.weight.data[rows]) for module, rows in parts]
        bias = None
        if any(module.bias is not None for module, _ in parts):
            bias = torch.cat([self._get_bias(module)[rows] for module, rows in parts])
        matmul = self.kernels.pack_linear(weights, bias)
        for module, _ in parts:
            module.weight = self.create_placeholder()
        self._loader.release_pages()
        return matmul

    def load_experts(self, weight: Tensor, bias: Tensor | None) -> Callable[[Array, Any], Array]:
        """`weight` is [experts, outputs, inputs]."""
        bias = None if bias is None else self._loader.load_tensor(bias, self.dtype)
        matmul = self.kernels.experts.pack_experts(self._load_weight(weight), bias)
        self._loader.release_pages()
        return matmul

    def create_placeholder(self) -> nn.Parameter:
        """Replaces a packed weight, for code that reads its dtype or device."""
        return nn.Parameter(torch.empty(0, dtype=self.dtype, device=self.device), requires_grad=False)

    def _load_weight(self, weight: Tensor) -> Tensor:
        return weight if self.kernels.packs_stored_dtype else self._loader.load_tensor(weight, self.dtype)

    def _get_bias(self, module: Any) -> Tensor:
        if module.bias is None:
            return torch.zeros(module.out_features, dtype=self.dtype, device=self.device)
        return module.bias.data


class PackedLinear:
    """Replaces the `forward` of a linear module."""

    def __init__(self, module: nn.Module, method: LinearMethod) -> None:
        self.matmul = method.load_linear([(module, ALL_OUTPUTS)])
        self.masks: Array | None = None  # see `use_token_masks`
        self._to_backend_array = method.kernels.to_backend_array

    def __call__(self, states: Tensor) -> Tensor:
        output = self.matmul(flatten_tokens(self._to_backend_array, states), self.masks)
        return unflatten_tokens(output, states)


@contextmanager
def use_token_masks(head: Any, masks: Array | None, vocabulary_size: int) -> Iterator[None]:
    """Lets a packed output head skip the tokens that `masks` exclude, wherever the model's code calls it."""
    packed = getattr(head, "forward", None)
    if not isinstance(packed, PackedLinear) or head.out_features != vocabulary_size:
        yield
        return
    packed.masks = masks
    try:
        yield
    finally:
        packed.masks = None


def flatten_tokens(to_backend_array: Callable[[Tensor], Array], states: Tensor) -> Array:
    """[..., width] as a contiguous [tokens, width]. numpy reshapes faster than torch, hence the order."""
    return to_backend_array(states.contiguous()).reshape(-1, states.shape[-1])


def unflatten_tokens(output: Array, states: Tensor) -> Tensor:
    """[tokens, width] with the leading dimensions of `states`."""
    output = output.reshape(*states.shape[:-1], output.shape[-1])
    return output if isinstance(output, Tensor) else torch.from_numpy(output)
