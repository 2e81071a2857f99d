"""The disk cache of the compiled entry points, optimized for load time."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba.core.caching import CompileResultCacheImpl
from numba.core.runtime import rtsys

from grammar_engine.jit_cache import JitCache, hash_sources

_CORE = Path(__file__).parent
_SOURCE_DIGEST = hash_sources([*sorted(_CORE.rglob("*.py")), _CORE.parent / "limits.py"])
_WHEEL_DIRECTORY = _CORE / "compiled"  # see `hatch_build.py`


class _ObjectCodeSerializer(CompileResultCacheImpl):
    def reduce(self, compiled: Any) -> Any:
        """Replaces numba's bitcode for linking, which is slow to load, with a stub of its symbol."""
        (name, kind, (object_code, _)), *rest = super().reduce(compiled)
        wrapper = compiled.fndesc.llvm_cpython_wrapper_name
        names = binding.parse_assembly(f'define void @"{wrapper}"() {{ ret void }}').as_bitcode()
        return ((name, kind, (object_code, names)), *rest)


class DiskCache(JitCache):
    """For functions that only Python calls: compiled code cannot link to a loaded entry."""

    _impl_class = _ObjectCodeSerializer

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, _SOURCE_DIGEST, _WHEEL_DIRECTORY)

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # numba would import all of its compiler here
        compiled = self._load_overload(signature, context)
        if compiled is None:
            _announce_compiling()
        return compiled


@cache
def _announce_compiling() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("Compiling the grammar engine. This happens once, and takes half a minute.", file=sys.stderr)
