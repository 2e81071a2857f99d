"""What the numba kernels share: their compiler options, a block matmul and a vectorisable exp."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from grammar_engine.jit_cache import compile_cached, hash_sources

BLOCK_ROWS = 6  # by 16 columns: twelve of AVX2's sixteen registers
BLOCK_COLUMNS = 16
# AVX-512 has registers for more rows. That is faster only with a large inner dimension.
DEEP_BLOCK_ROWS = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else BLOCK_ROWS
WEIGHT_PREFETCH_WORDS = 512

# numba checks a cached kernel's own file for changes, but not these, which it takes code and constants from.
_SHARED_SOURCES = [
    Path(__file__).parents[1] / name
    for name in (
        "cpu/simd.py",
        "cpu/sampling.py",
        "interface.py",
        "recurrent_interface.py",
        "reference/sampling.py",
    )
]
_SHARED_DIGEST = hash_sources(_SHARED_SOURCES)


def _compile(function: Callable[..., Any], parallel: bool) -> Any:
    # Sums may be reordered, which vectorises them. NaN and infinity keep their meaning.
    fastmath = {"reassoc", "contract", "nsz"}
    return compile_cached(
        function, _SHARED_DIGEST, nogil=True, error_model="numpy", fastmath=fastmath, parallel=parallel
    )


serial = partial(_compile, parallel=False)
parallel = partial(_compile, parallel=True)

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_LANES = ir.VectorType(ir.FloatType(), BLOCK_COLUMNS)
_PAIRS = ir.VectorType(_INT32, BLOCK_COLUMNS // 2)
_ZEROS = _LANES([0.0] * BLOCK_COLUMNS)


def use_torch_thread_count() -> None:
    """torch's count follows OMP_NUM_THREADS and leaves hyperthreads out. numba's does neither."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(thread_count)  # the two share an OpenMP runtime, which numba resets as it starts


@intrinsic
def take_task(typing_context: Any, counter: Any) -> Any:
    """Adds one to `counter[0]` atomically, and returns its previous value.

    Dynamic scheduling balances the thread_count, even if one has a slower or a shared core.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        data = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, _INT64(1), "monotonic")

    return types.int64(counter), generate


@intrinsic(prefer_literal=True)
def multiply_block(
    typing_context: Any,
    max_rows: Any,
    rows: Any,
    depth: Any,
    left: Any,
    right: Any,
    prefetch_offset: Any,
    output: Any,
    accumulate: Any,
) -> Any:
    """output[rows, 16] = left[rows, depth] @ right[depth, 16], or += if `accumulate`.

    Each matrix is (array, index of its first element, row stride), and nothing is
    bounds-checked. At most `max_rows`, a constant, are computed. If `right` is int32, a row is 8 words:
    word j has column j as bfloat16 in its low half, and column j + 8 in its high half. The address
    `prefetch_offset` elements past each row of `right` is prefetched, and need not be valid.

    This is written as LLVM vectors because the vectoriser does not keep a block of accumulators in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> None:
        def get_matrix(index: int) -> tuple[Any, Any]:
            array, first, stride = cgutils.unpack_tuple(builder, arguments[index])
            data = context.make_array(signature.args[index][0])(context, builder, array).data
            return builder.gep(data, [first]), stride

        _, row_count, depth_value, _, _, offset_value, _, accumulates = arguments
        matmul = _BlockMatmul(
            builder, get_matrix(3), get_matrix(4), offset_value, right[0].dtype == types.int32
        )
        target = get_matrix(6)
        done = builder.append_basic_block()
        cases = {count: builder.append_basic_block() for count in range(1, max_rows.literal_value + 1)}
        switch = builder.switch(row_count, cases[max(cases)])
        for count, case in cases.items():
            switch.add_case(_INT64(count), case)
            builder.position_at_end(case)
            matmul.emit_block(count, depth_value, target, accumulates)
            builder.branch(done)
        builder.position_at_end(done)

    integer = types.int64
    return types.void(max_rows, integer, integer, left, right, integer, output, types.boolean), generate


@dataclass(frozen=True)
class _BlockMatmul:
    """Emits the instructions of `multiply_block`. A matrix is a pointer and a row stride."""

    builder: Any
    left: tuple[Any, Any]
    right: tuple[Any, Any]
    prefetch_offset: Any
    is_paired: bool

    def emit_block(self, rows: int, depth: Any, output: tuple[Any, Any], accumulate: Any) -> None:
        builder = self.builder
        # With few rows the loop is bound by FMA latency, so it is unrolled over independent accumulators.
        unroll_count = max(4 // rows, 1)
        accumulators = [
            [cgutils.alloca_once_value(builder, _ZEROS) for _ in range(rows)] for _ in range(unroll_count)
        ]
        unrolled_depth = builder.and_(depth, _INT64(-unroll_count))
        with cgutils.for_range_slice(builder, _INT64(0), unrolled_depth, _INT64(unroll_count)) as (first, _):
            for step in range(unroll_count):
                self._add_term(builder.add(first, _INT64(step)), accumulators[step])
        with cgutils.for_range(builder, depth, start=unrolled_depth) as loop:
            self._add_term(loop.index, accumulators[0])

        for row, parts in enumerate(zip(*accumulators, strict=True)):
            row_total = reduce(builder.fadd, map(builder.load, parts))
            target = builder.bitcast(self._get_row(output, _INT64(row)), _LANES.as_pointer())
            previous = builder.select(accumulate, builder.load(target, align=4), _ZEROS)
            builder.store(builder.fadd(row_total, previous), target, align=4)

    def _add_term(self, index: Any, accumulators: list[Any]) -> None:
        builder = self.builder
        columns = self._load_columns(self._get_row(self.right, index))
        for row, row_sum in enumerate(accumulators):
            factor = builder.load(builder.gep(self._get_row(self.left, _INT64(row)), [index]))
            factors = builder.insert_element(_ZEROS, factor, _INT32(0))
            factors = builder.shuffle_vector(factors, _ZEROS, _make_shuffle_mask([0] * BLOCK_COLUMNS))
            term = builder.fmul(factors, columns, flags=["contract"])
            builder.store(builder.fadd(builder.load(row_sum), term, flags=["contract"]), row_sum)

    def _load_columns(self, source: Any) -> Any:
        builder = self.builder
        prefetch_address = builder.bitcast(builder.gep(source, [self.prefetch_offset]), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for_reading, max_locality, is_data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(prefetch, [prefetch_address, for_reading, max_locality, is_data])
        if not self.is_paired:
            return builder.load(builder.bitcast(source, _LANES.as_pointer()), align=4)
        pairs = builder.load(builder.bitcast(source, _PAIRS.as_pointer()), align=4)
        low = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
        high = builder.and_(pairs, _PAIRS([-1 << 16] * _PAIRS.count))
        return builder.bitcast(
            builder.shuffle_vector(low, high, _make_shuffle_mask(range(BLOCK_COLUMNS))), _LANES
        )

    def _get_row(self, matrix: tuple[Any, Any], index: Any) -> Any:
        first, stride = matrix
        return self.builder.gep(first, [self.builder.mul(index, stride)])


def _make_shuffle_mask(indices: Any) -> ir.Constant:
    return ir.VectorType(_INT32, BLOCK_COLUMNS)(list(indices))


@partial(compile_cached, source_digest=_SHARED_DIGEST, fastmath={"contract"})
def exp(x: np.float32) -> np.float32:
    """Accurate to 2 ULP from -87 to 87, and constant outside. libm's is not vectorised."""
    x = np.float32(-87) if x < -87 else np.float32(87) if x > 87 else x
    exponent = np.floor(x * np.float32(1.442695) + np.float32(0.5))
    remainder = (
        x - exponent * np.float32(0.693359375) + exponent * np.float32(2.1219444e-4)
    )  # ln 2, in two parts
    series = np.float32(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = series * remainder + np.float32(1 / factorial)
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


@serial
def maximum(values: np.ndarray) -> np.float32:
    """Compares float32 bits as integers, which vectorises. NaN is the max, or the min if negative."""
    bits = values.view(np.int32)
    max_bits = np.int32(-(2**31))
    for index in range(len(bits)):
        max_bits = max(max_bits, _to_sortable_bits(bits[index]))
    return np.int32(_to_sortable_bits(max_bits)).view(np.float32)


@serial
def _to_sortable_bits(bits: np.int32) -> np.int32:
    return np.int32(bits ^ 0x7FFFFFFF) if bits < 0 else bits
