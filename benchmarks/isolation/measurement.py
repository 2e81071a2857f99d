"""Sends one row's requests beside a steady stream, and measures their effect on it and on memory."""

import asyncio
import io
import json
import time
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.isolation.heartbeat import parse_longest_stalls
from benchmarks.isolation.rows import COMPLETIONS, CONTEXT, Row
from benchmarks.server_process import ServerProcess

_SAMPLING_INTERVAL_SECONDS = 0.05
_SHORT_REQUEST_INTERVAL_SECONDS = 0.2
_SETTLING_SECONDS = 0.3  # deallocation after a reply can pause the stream too


@dataclass
class Measurement:
    request_bytes: int = 0
    reply_bytes: int = 0
    seconds: float = 0
    pause_seconds: float = 0  # the steady stream's longest
    short_request_seconds: float = 0  # the slowest one-token request
    loop_cpu_seconds: float = 0  # see `parse_longest_stalls`
    front_end_cpu_seconds: float = 0
    growth_bytes: int = 0
    error: str | None = None


class MemoryCapError(Exception):
    """The server's memory grew by more than the cap."""


def measure_memory(server: ServerProcess) -> int:
    """Resident bytes of all processes. Pages that forked compile workers share count once."""
    total_bytes = 0
    for process in server.list_processes():
        with suppress(psutil.Error):
            is_worker = "forkserver" in " ".join(process.cmdline())
            memory = process.memory_full_info() if is_worker else process.memory_info()
            total_bytes += getattr(memory, "pss", memory.rss)
    return total_bytes


async def measure_row(
    server: ServerProcess, row: Row, timeout_seconds: float, max_growth_bytes: int
) -> Measurement:
    bodies = [
        json.dumps(row.build_body() | row.vary_body(index), separators=(",", ":")).encode()
        for index in range(row.request_count)
    ]
    result = Measurement(request_bytes=sum(map(len, bodies)))
    stream_started = asyncio.Event()

    async def read_steady_stream() -> None:
        body = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
        while True:  # the wait for a new stream's first token is queueing, not a pause
            async with session.post(COMPLETIONS, json=body, raise_for_status=True) as response:
                previous_time = time.monotonic()
                async for data in response.content.iter_any():
                    if b'data: {"error"' in data:
                        raise aiohttp.ClientError(f"the steady stream failed: {data[-200:]!r}")
                    result.pause_seconds = max(result.pause_seconds, time.monotonic() - previous_time)
                    previous_time = time.monotonic()
                    stream_started.set()

    async def send_short_requests() -> None:
        while True:
            start_time = time.monotonic()
            async with session.post(
                COMPLETIONS, json={"prompt": "b", "max_tokens": 1}, raise_for_status=True
            ):
                result.short_request_seconds = max(
                    result.short_request_seconds, time.monotonic() - start_time
                )
            await asyncio.sleep(_SHORT_REQUEST_INTERVAL_SECONDS)

    async def sample_memory(baseline_bytes: int) -> None:
        while result.growth_bytes <= max_growth_bytes:
            await asyncio.sleep(_SAMPLING_INTERVAL_SECONDS)
            growth_bytes = await asyncio.to_thread(measure_memory, server) - baseline_bytes
            result.growth_bytes = max(result.growth_bytes, growth_bytes)
        raise MemoryCapError(f"memory grew by more than {max_growth_bytes >> 20} MiB")

    async def send_request(body: bytes) -> None:
        async with session.post(row.path, data=io.BytesIO(body), headers=row.headers) as response:
            await asyncio.sleep(row.read_delay_seconds)
            tail = b""
            async for data in response.content.iter_any():
                result.reply_bytes += len(data)
                tail = (tail + data[-400:])[-400:]
            if response.status != row.expected_status or b'data: {"error"' in tail:
                result.error = f"status {response.status}: {tail.decode(errors='replace')}"

    log_offset = len(server.log_path.read_text())
    start_time = time.monotonic()
    try:
        async with (
            aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout()) as session,
            asyncio.timeout(timeout_seconds),
            asyncio.TaskGroup() as group,
        ):
            monitors = [group.create_task(read_steady_stream())]
            await stream_started.wait()
            monitors += map(group.create_task, [sample_memory(measure_memory(server)), send_short_requests()])
            await asyncio.gather(*map(send_request, bodies))
            await asyncio.sleep(_SETTLING_SECONDS)
            for monitor in monitors:
                monitor.cancel()
    except* TimeoutError:
        result.error = f"not finished after {timeout_seconds} s"
    except* (MemoryCapError, aiohttp.ClientError) as errors:
        result.error = str(errors.exceptions[0])
    result.seconds = time.monotonic() - start_time
    log = server.log_path.read_text()[log_offset:]
    result.loop_cpu_seconds, result.front_end_cpu_seconds = parse_longest_stalls(log)
    return result
