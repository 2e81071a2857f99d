"""Two experiments of a server under load: a slow compile beside other requests, and memory over many."""

import asyncio
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import psutil

from benchmarks.serving.client import Load, compute_percentiles_ms, run_load
from benchmarks.serving.workloads import Case, make_slow_case

SLOW_SECONDS = 5
_MEMORY_SAMPLES = 10


async def measure_slow_compile(cases: Iterator[Case], load: Load, slow_seconds: float) -> dict[str, Any]:
    """The time between tokens while a slow schema is on its way to its first token, and as long after."""
    rng = random.Random()  # a schema that an earlier run has left in a cache would not be slow

    async def time_slow_request(size: int) -> float:
        run = await run_load(
            [make_slow_case(size, rng)], replace(load, concurrency=1, max_tokens=1, free=False)
        )
        if (result := run.results[0]).outcome != "length":
            raise SystemExit(f"The slow request ended as {result.outcome}: {result.detail}")
        return run.seconds

    size = 10
    while (alone := await time_slow_request(size)) < 0.9 * slow_seconds:
        size = round(size * min(slow_seconds / alone, 8))
    marks = []

    async def arrive_and_wait() -> None:
        await asyncio.sleep(slow_seconds)  # until the load is steady
        marks.append(time.perf_counter())
        seconds = await time_slow_request(size)
        marks.append(time.perf_counter())
        await asyncio.sleep(seconds)
        marks.append(time.perf_counter())

    run = await run_load(cases, load, until=arrive_and_wait())
    if len(marks) < 3:
        raise SystemExit("The load ended before the experiment did.")
    gaps = [pair for result in run.results for pair in pairwise(result.arrivals)]
    beside, after = (
        compute_percentiles_ms([later - earlier for earlier, later in gaps if start < later <= end])
        for start, end in pairwise(marks)
    )
    return {
        "slow_request_alone_seconds": round(alone, 2),
        "slow_request_under_load_seconds": round(marks[1] - marks[0], 2),
        "between_tokens_beside_it_ms": beside,
        "between_tokens_after_it_ms": after,
        "p99_ratio": round(beside["p99"] / after["p99"], 2) if beside and after else None,
    }


async def measure_memory(cases: Iterator[Case], load: Load, requests: int, pid: int) -> dict[str, Any]:
    """The memory of a local server and its children, after each tenth of the requests."""
    server = psutil.Process(pid)
    megabytes, answered = [], 0
    for _ in range(_MEMORY_SAMPLES):
        run = await run_load(islice(cases, max(requests // _MEMORY_SAMPLES, 1)), load)
        answered += sum(result.outcome in ("stop", "length") for result in run.results)
        # PSS counts a page that forked workers share once in all.
        processes = [server, *server.children(recursive=True)]
        megabytes.append(round(sum(each.memory_full_info().pss for each in processes) / 2**20))
    return {"answered": answered, "memory_mib": megabytes}
