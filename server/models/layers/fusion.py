"""Loads a model's deferred weights, and replaces the `forward` of every module that matches a fused pattern.

A module keeps its class and attributes. A pattern applies only if it computes what the module does.
"""

import inspect
import re
import sys
from functools import cache
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from server.kernels.backends import KernelBackend
from server.models.layers.embedding import load_embeddings
from server.models.layers.experts import fuse_experts, fuse_input_scaled_moe
from server.models.layers.linear import LinearMethod, PackedLinear
from server.models.layers.mlp import fuse_mlp
from server.models.layers.norm import fuse_rms_norm
from server.models.layers.projections import fuse_projections
from server.models.layers.verification import ProbeMethod
from server.models.weight_files import WeightLoader

_WEIGHT_READ = re.compile(r"self\.(?:\w+\.)*(\w+)\.weight\b(?!\.(?:dtype|device))")
_ALWAYS_PACKED = {"out_proj", "lm_head"}  # only optional kernels and weight tying read these directly


def fuse_modules(model: Any, kernels: KernelBackend, loader: WeightLoader, uses_own_cache: bool) -> None:
    """With `uses_own_cache`, attention modules keep the code that updates transformers' cache."""
    method, probe = LinearMethod(kernels, loader), ProbeMethod(loader.device)
    patterns: list[Any] = [fuse_experts, fuse_input_scaled_moe, fuse_mlp, fuse_rms_norm]
    if not uses_own_cache:
        patterns.append(fuse_projections)
    load_embeddings(model, loader)
    _replace_conv1d_modules(model)

    def visit_children(parent: nn.Module) -> None:
        for name, module in parent.named_children():
            if "forward" in vars(module):
                continue
            if not method.can_load(module):
                if fused := next(filter(None, (fuse(module, method, probe) for fuse in patterns)), None):
                    module.forward = fused  # type: ignore[method-assign]
                visit_children(module)
            elif module.weight.numel() and _is_packable(parent, name):  # type: ignore[operator]
                module.forward = PackedLinear(module, method)  # type: ignore[method-assign]

    visit_children(model)
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.data = loader.load_tensor(tensor.data)


def _replace_conv1d_modules(model: nn.Module) -> None:
    """GPT-2's `Conv1D` is a linear module with a transposed weight."""
    for parent in list(model.modules()):
        for name, module in parent.named_children():
            if type(module) is Conv1D:
                linear = nn.Linear(module.weight.shape[0], module.weight.shape[1], device="meta")
                linear.weight, linear.bias = nn.Parameter(module.weight.T, requires_grad=False), module.bias
                setattr(parent, name, linear)


def _is_packable(parent: nn.Module, name: str) -> bool:
    """A packed module has no `weight`, so the model's code must only call it."""
    return name in _ALWAYS_PACKED or name not in _find_direct_reads(type(parent).__module__)


@cache
def _find_direct_reads(python_module: str) -> set[str]:
    return set(_WEIGHT_READ.findall(inspect.getsource(sys.modules[python_module])))
