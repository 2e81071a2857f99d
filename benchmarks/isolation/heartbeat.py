"""`gramserve` with a task that logs the CPU time that passes between its wake-ups.

CPU time excludes the time that other programs take, so it finds stalls on a busy machine too.
"""

import asyncio
import re
import sys
import time
from typing import Any

from server.api import run
from server.cli import main

_INTERVAL_SECONDS = 0.005
_MIN_LOGGED_SECONDS = 0.01


def parse_longest_stalls(log: str) -> tuple[float, float]:
    """The most CPU seconds between two wake-ups: of the event loop's thread, and of the whole front end."""
    stalls = re.findall(r"^stall (\S+) (\S+)$", log, re.MULTILINE) or [("0", "0")]
    return max(float(stall[0]) for stall in stalls), max(float(stall[1]) for stall in stalls)


async def _log_stalls() -> None:
    while True:
        thread_start, process_start = time.thread_time(), time.process_time()
        await asyncio.sleep(_INTERVAL_SECONDS)
        if (process_seconds := time.process_time() - process_start) > _MIN_LOGGED_SECONDS:
            sys.stderr.write(f"stall {time.thread_time() - thread_start:.4f} {process_seconds:.4f}\n")


if __name__ == "__main__":
    run_server = run.run_server

    async def run_server_with_heartbeat(*arguments: Any) -> None:
        heartbeat = asyncio.create_task(_log_stalls())
        await run_server(*arguments)
        heartbeat.cancel()

    run.run_server = run_server_with_heartbeat
    sys.exit(main())
