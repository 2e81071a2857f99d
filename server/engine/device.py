"""What differs between a CPU and a GPU. The rest of the engine is the same code on both."""

import logging
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from server.engine.host_resources import count_usable_cores, get_available_bytes
from server.engine.protocol import EngineConfig, EngineError
from server.kernels.backends import load_cpu_backend, load_cuda_backend, load_reference_backend

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DEFAULT_CPU_CACHE_BYTES = 2 * 2**30
# Prefixes of the model types whose activations exceed the range of float16.
_FLOAT16_OVERFLOWS = ("gemma", "glm4", "plamo")


class Device:
    """The CPU, where every call has done its work when it returns."""

    overlap_scheduling = False  # whether a forward pass is launched before the last step's tokens are read
    skips_masked_logits = True  # whether the output head is cheaper with token masks
    graph_sizes: tuple[int, ...] = ()  # forward passes are padded to one of these token counts, and replayed
    default_step_tokens = 256
    forward_pass_cost = 6.0  # the fixed cost of a forward pass, in units of the cost of one more token

    def __init__(self, dtype: torch.dtype) -> None:
        torch.set_num_threads(count_usable_cores(torch.get_num_threads()))
        self.torch = torch.device("cpu")
        self.dtype = dtype
        self.kernels = load_cpu_backend() if dtype == torch.float32 else load_reference_backend()
        if dtype != torch.float32:
            self.forward_pass_cost = 0.0  # these matmuls take time in proportion to their rows

    def create_host_buffer(self, *shape: int) -> Tensor:
        """A new int32 buffer to fill and then upload. Nothing may write to it after that."""
        return torch.empty(shape, dtype=torch.int32)

    def stage(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def upload(self, array: np.ndarray) -> Tensor:
        return self.stage(array).to(self.torch, non_blocking=True)

    def upload_columns(self, integers: list[np.ndarray], floats: list[np.ndarray]) -> list[Tensor]:
        """Uploads arrays of equal length in one copy, as int32 and float32 tensors."""
        length = len(integers[0])
        buffer = self.create_host_buffer(len(integers) + len(floats), align_size(length))
        columns = buffer.numpy()[:, :length]
        columns[: len(integers)] = integers
        columns[len(integers) :].view(np.float32)[:] = floats
        uploaded = buffer.to(self.torch, non_blocking=True)[:, :length]
        return [*uploaded[: len(integers)], *uploaded[len(integers) :].view(torch.float32)]

    def download(self, tensors: list[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Starts copying to the host. The returned function waits for the values."""
        return lambda: [tensor.numpy() for tensor in tensors]

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A faster way to repeat `run`, which must always read the same tensors."""
        return run

    def measure_cache_bytes(self, context_bytes: int, profile_run: Callable[[], None]) -> int:
        """The memory to give the KV cache. `profile_run` uses as much working memory as any step will."""
        return min(get_available_bytes() // 4, max(_DEFAULT_CPU_CACHE_BYTES, context_bytes))


class CudaDevice(Device):
    """A GPU, where calls queue work on one stream, so a buffer on the device is reused in order.

    Every transfer has a new pinned buffer. torch's host allocator does not reuse one until its copy has
    ended, which rules out the races that persistent buffers would have.
    """

    overlap_scheduling = True
    skips_masked_logits = False
    graph_sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 513, 64))
    default_step_tokens = 4096
    forward_pass_cost = 200.0

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.torch = device
        self.dtype = dtype
        self.kernels = load_cuda_backend()
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._can_capture = True

    def create_host_buffer(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, pin_memory=True)

    def stage(self, array: np.ndarray) -> Tensor:
        # `Tensor.pin_memory` would wake one torch thread for each core to copy a long array.
        pinned = torch.empty_like(torch.from_numpy(array), pin_memory=True)
        pinned.numpy()[...] = array
        return pinned

    def download(self, tensors: list[Tensor]) -> Callable[[], list[np.ndarray]]:
        pinned = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.Event()
        copied.record()

        def wait_for_values() -> list[np.ndarray]:
            copied.synchronize()
            return [tensor.numpy().copy() for tensor in pinned]  # so that callers hold no pinned memory

        return wait_for_values

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # compiles kernels and creates handles, which a capture forbids
        if not self._can_capture:
            return run
        graph = torch.cuda.CUDAGraph()
        try:
            # A failed capture can leave the stream unusable, so check for the usual cause beforehand.
            with forbid_host_sync():
                run()
            with torch.cuda.graph(graph, pool=self._graph_pool):
                output = run()
        except RuntimeError as error:
            logger.warning("Running without CUDA graphs, which is slower: %s", error)
            self._can_capture = False
            return run

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def measure_cache_bytes(self, context_bytes: int, profile_run: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        free_before, total = torch.cuda.mem_get_info()
        profile_run()
        # torch still holds the peak, and would carve the cache out of it.
        working_bytes = free_before - torch.cuda.mem_get_info()[0]
        torch.cuda.empty_cache()
        return free_before - working_bytes - max(total // 16, 2**30)  # headroom for graphs and fragmentation


def align_size(size: int) -> int:
    """Rounds an int32 count up to 16 bytes, since Triton recompiles a kernel for each pointer alignment."""
    return (size + 3) & ~3


@contextmanager
def forbid_host_sync() -> Iterator[None]:
    """Makes torch raise `RuntimeError` where the host would wait for the GPU."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def choose_cuda_dtype(model_type: str, supports_bfloat16: bool) -> torch.dtype:
    if supports_bfloat16:
        return torch.bfloat16
    return torch.float32 if model_type.startswith(_FLOAT16_OVERFLOWS) else torch.float16


def check_triton_toolchain() -> None:
    """Triton builds its launchers at run time, and would otherwise fail in the first kernel."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise EngineError(
            f"Triton needs a C compiler, and {' or '.join(compilers)} is not on PATH. Install gcc, or set CC."
        )
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if not header.exists() and not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise EngineError(
            f"Triton needs Python's C headers, and {header} does not exist. "
            f"Install them, for example with the package python{sysconfig.get_python_version()}-dev."
        )


def open_device(config: EngineConfig, model_type: str = "") -> Device:
    if config.dtype != "auto" and config.dtype not in _DTYPES:
        raise EngineError(f"Unknown dtype {config.dtype!r}. Choose auto, {', '.join(_DTYPES)}.")
    name = config.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return Device(_DTYPES.get(config.dtype, torch.float32))

    kind, _, index = (name if ":" in name else f"{name}:0").partition(":")
    if kind != "cuda" or not index.isdecimal():
        raise EngineError(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if int(index) >= (count := torch.cuda.device_count()):
        raise EngineError(f"Device {name!r} is not available: torch {torch.__version__} sees {count} GPUs.")
    check_triton_toolchain()
    device = torch.device("cuda", int(index))
    torch.cuda.set_device(device)
    default_dtype = choose_cuda_dtype(model_type, torch.cuda.is_bf16_supported(including_emulation=False))
    return CudaDevice(device, _DTYPES.get(config.dtype, default_dtype))
