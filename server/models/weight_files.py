"""Maps a checkpoint's safetensors files, so that a weight is read only when it is packed or uploaded."""

import json
import mmap
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_HEADER_LENGTH_BYTES = 8


def find_optional_file(name: str, revision: str | None, filename: str) -> str | None:
    """Downloads the file if `name` is on the hub."""
    return cached_file(
        name,
        filename,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def find_safetensors_files(name: str, revision: str | None) -> list[str]:
    if path := find_optional_file(name, revision, SAFE_WEIGHTS_NAME):
        return [path]
    if index_path := find_optional_file(name, revision, SAFE_WEIGHTS_INDEX_NAME):
        return get_checkpoint_shard_files(name, index_path, revision=revision)[0]
    return []


class WeightLoader:
    """Moves weights from mapped files to the model's device and dtype.

    A weight is *deferred* while it is mapped, or has a 16-bit dtype other than the model's.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._mappings: dict[range, mmap.mmap] = {}  # by their addresses

    def map_file(self, path: str) -> dict[str, Tensor]:
        """A state dict for `from_pretrained`."""
        with safe_open(path, "pt") as validated, Path(path).open("rb") as file:
            header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_length))
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
            self._mappings[range(address, address + len(mapping))] = mapping
            state_dict: dict[str, Tensor] = {}
            for key in validated.keys():  # noqa: SIM118 (not a dict)
                dtype, (start, end) = _FLOAT_DTYPES.get(header[key]["dtype"]), header[key]["data_offsets"]
                if dtype is None or start == end:
                    tensor = validated.get_tensor(key)
                else:
                    offset, count = (
                        _HEADER_LENGTH_BYTES + header_length + start,
                        (end - start) // dtype.itemsize,
                    )
                    tensor = torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset)
                stored = state_dict[key] = tensor.view(header[key]["shape"]).as_subclass(_StoredTensor)
                stored.loader = self
        return state_dict

    def is_mapped(self, tensor: Tensor) -> bool:
        return any(tensor.data_ptr() in addresses for addresses in self._mappings)

    def get_final_dtype(self, tensor: Tensor) -> torch.dtype:
        """transformers keeps some weights of a half-precision model in float32."""
        return self.dtype if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype

    def load_tensor(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Returns `tensor` itself if it is not deferred. The result does not depend on the file."""
        is_mapped = self.is_mapped(tensor)
        loaded = tensor.to(self.device, dtype or self.get_final_dtype(tensor), copy=is_mapped)
        if is_mapped:
            self.release_pages()
        return loaded

    def release_pages(self) -> None:
        """Removes the files' pages from this process's resident set. They stay in the page cache."""
        for mapping in self._mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)


class _StoredTensor(Tensor):
    """Defers the conversion that `from_pretrained` applies to every tensor, as `tensor[...].to(...)`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    loader: WeightLoader

    def __getitem__(self, index: Any) -> Tensor:
        return self if index is ... else super().__getitem__(index)

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        tensor, loader = self.as_subclass(Tensor), self.loader
        if tensor.dim() < 2:
            return tensor.to(loader.device, dtype, copy=True)
        if dtype == loader.dtype == loader.get_final_dtype(tensor):
            return tensor
        return loader.load_tensor(tensor, dtype)
