"""Runs Triton kernels on the CPU."""

import pytest

from server.kernels.backends import load_cuda_backend


def load_interpreted_backend():
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    # Triton's own helpers, such as tl.sum, were already made for the compiler when it was imported.
    triton.JITFunction.__call__ = lambda self, *args, **options: InterpretedFunction(self.fn)(
        *args, **options
    )
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        return load_cuda_backend()
