"""Pins each thread of the CPU kernels to a separate core."""

import os
import sys

import numba
import numpy as np
from numba import types

from server.kernels.cpu.simd import parallel

_set_affinity = types.ExternalFunction("sched_setaffinity", types.intc(types.intc, types.uintp, types.uintp))


def pin_threads() -> None:
    """Acts only on two threads that have two cores. Call it from the thread that runs the kernels.

    If another process is busy, Linux schedules both threads on one core. They then wait for each
    other in every kernel, and a forward pass takes five times as long. Pinning more threads is not safe:
    OpenMP replaces some after a smaller team has run, and the new ones would inherit the caller's core.
    """
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if not len(cores) == numba.get_num_threads() == 2:
        return
    affinities = np.zeros((len(cores), cores[-1] // 64 * 64 + 64), bool)
    affinities[range(len(cores)), cores] = True
    _set_thread_affinities(np.packbits(affinities, axis=1, bitorder="little"))


@parallel
def _set_thread_affinities(masks: np.ndarray) -> None:
    for thread in numba.prange(len(masks)):
        _set_affinity(0, masks.shape[1], masks[thread].ctypes.data)
