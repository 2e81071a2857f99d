"""Runs the CPU-bound parts of requests off the event loop."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Each size class has its own threads, so work never queues behind far larger work. Large classes have one,
# which bounds their memory and the number of threads that compete with the event loop for the GIL.
_CLASS_MAX_BYTES = (2**16, 2**20)
_EXECUTORS = [ThreadPoolExecutor(thread_count, "request") for thread_count in (4, 1, 1)]


async def run_in_thread[T](byte_count: int, function: Callable[[], T]) -> T:
    """`byte_count` is the size of the data that `function` processes."""
    executor = _EXECUTORS[bisect_left(_CLASS_MAX_BYTES, byte_count)]
    return await asyncio.get_running_loop().run_in_executor(executor, function)
