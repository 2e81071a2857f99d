"""The decorators that compile the core, with types taken from each function's annotations."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from grammar_engine.core.disk_cache import DiskCache

Function = TypeVar("Function", bound=Callable[..., Any])

Int32Array = Annotated[Any, numba.int32[::1]]
Int64Array = Annotated[Any, numba.int64[::1]]
Int32Matrix = Annotated[Any, numba.int32[:, ::1]]
Int64Matrix = Annotated[Any, numba.int64[:, ::1]]
Bytes = Annotated[Any, numba.uint8[::1]]
ReadOnlyBytes = Annotated[Any, numba.types.Array(numba.uint8, 1, "C", readonly=True)]

_SCALARS = {int: numba.int64, bool: numba.boolean}


def _get_argument_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    return tuple(_SCALARS.get(annotation) or get_args(annotation)[1] for annotation in annotations)


class _DeferredLinkLibrary(JITCodeLibrary):
    """The code of one function. Its callees are linked in only when an entry point is compiled.

    numba would link, optimize and assemble all callees again for each caller, which takes minutes here.
    """

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.callees: dict[_DeferredLinkLibrary, None] = {}

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _DeferredLinkLibrary):
            self.callees |= {**library.callees, library: None}  # in postorder
        else:
            super().add_linking_library(library)

    def _get_module_for_linking(self) -> Any:
        module = super()._get_module_for_linking().clone()
        for callee in reversed(self.callees):
            module.link_in(JITCodeLibrary._get_module_for_linking(callee), preserve=True)
        return module


class _DeferredLinkCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _DeferredLinkLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _SingleSignatureDispatcher(CPUDispatcher):
    """Compiles on first use for the annotated types, instead of once for each mix of integer widths.

    An explicit signature, numba's public alternative, would compile every kernel at every import.
    """

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(_get_argument_types(self.py_func), kws)


def _create_dispatcher[Function: Callable[..., Any]](
    function: Function, allocates: bool, inline: bool
) -> Function:
    # Omitted options would be inherited from the first caller.
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    options |= {"_nrt": allocates, "forceinline": inline}
    return cast(
        Function,
        _SingleSignatureDispatcher(function, targetoptions=options, pipeline_class=_DeferredLinkCompiler),
    )


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """For functions that only compiled code calls. They cannot allocate, so they need no refcounting."""
    return _create_dispatcher(function, allocates=False, inline=False)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A small `kernel` on a hot path."""
    return _create_dispatcher(function, allocates=False, inline=True)


def allocating[Function: Callable[..., Any]](function: Function) -> Function:
    """A `kernel` that may create arrays."""
    return _create_dispatcher(function, allocates=True, inline=False)


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """For functions that Python calls. They release the GIL, and are cached on disk at the first import."""
    dispatcher = DiskCache(function).create_dispatcher(nogil=True, no_cfunc_wrapper=True)
    dispatcher.compile(_get_argument_types(function))
    dispatcher.disable_compile()
    return cast(Function, dispatcher)
