"""Memory for packed weights, from slabs that are large enough for numpy to request huge pages.

A decode step reads each weight once, so with 4 KiB pages every page is a TLB miss.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

_SLAB_BYTES = 256 * 2**20  # only the part that is written becomes resident
_CACHE_LINE_BYTES = 64


class WeightAllocator:
    """A bump allocator. A slab is freed with the last array that uses it."""

    def __init__(self) -> None:
        self._free_bytes = np.empty(0, np.uint8)

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        if byte_count + _CACHE_LINE_BYTES > len(self._free_bytes):
            self._free_bytes = np.empty(max(_SLAB_BYTES, byte_count + _CACHE_LINE_BYTES), np.uint8)
        start = -self._free_bytes.ctypes.data % _CACHE_LINE_BYTES
        array, self._free_bytes = np.split(self._free_bytes[start:], [byte_count])
        return array.view(dtype).reshape(shape)
