"""Keeps embedding tables in their stored dtype, and converts only the rows that are read."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from server.models.weight_files import WeightLoader

_ROW_LOOKUPS = {getattr(torch.ops.aten, name) for name in ("embedding", "select", "index", "index_select")}


def load_embeddings(model: nn.Module, loader: WeightLoader) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            weight, dtype = module.weight, loader.get_final_dtype(module.weight)
            stays_narrow = weight.dtype.itemsize < dtype.itemsize
            # In place, so that a tied output head shares the result.
            weight.data = loader.load_tensor(weight.data, weight.dtype if stays_narrow else dtype)
            if stays_narrow:
                del module.weight
                module.weight = _UpcastTable(weight.data, dtype)


class _UpcastTable(Tensor):
    """Behaves as `table.to(dtype)`. Models read an embedding's `weight` directly, and scale by its dtype."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    table: Tensor

    def __new__(cls, table: Tensor, dtype: torch.dtype) -> "_UpcastTable":
        wrapper = Tensor._make_wrapper_subclass(cls, table.shape, dtype=dtype, device=table.device)
        wrapper.table = table
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function.overloadpacket in _ROW_LOOKUPS and isinstance(args[0], cls):
            return function(args[0].table, *args[1:], **kwargs or {}).to(args[0].dtype)
        args, kwargs = tree_map_only(
            cls, lambda wrapper: wrapper.table.to(wrapper.dtype), (args, kwargs or {})
        )
        return function(*args, **kwargs)
