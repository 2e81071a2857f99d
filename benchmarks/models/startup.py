"""The time until `gramserve serve` accepts requests, and its peak memory by then. Linux only."""

import re
import sys
import time
from pathlib import Path

from benchmarks.server_process import start_server


def time_startup(model: str, source_trees: list[Path]) -> None:
    """The first start of each tree fills the page cache and numba's cache."""
    for tree in source_trees:
        for label in ("first", "warm"):
            started = time.perf_counter()
            program = (sys.executable, "-P", "-m", "server")  # -P keeps the working directory off sys.path
            with start_server([model, "--device", "cpu"], {"PYTHONPATH": str(tree)}, program) as server:
                seconds, processes = time.perf_counter() - started, server.list_processes()
                cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
                peaks = [_read_peak_bytes(process.pid) for process in processes]
            print(
                f"{tree}, {label} start: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), peak resident memory "
                f"{max(peaks) / 1e9:.2f} GB in the engine and {sum(peaks) / 1e9:.2f} GB in all processes",
                flush=True,
            )


def _read_peak_bytes(pid: int) -> int:
    """Includes the resident pages of mapped files."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
