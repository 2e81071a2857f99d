"""Measures how much the largest legal requests disturb a steady stream on a one-layer model.

pause    the stream's longest gap between two reads; the target is under 100 ms
short    the slowest of the one-token requests sent meanwhile, queueing included
loop     the most CPU time between two wake-ups of a task, in the event loop's thread
front    the same in all threads of the front end, which includes work that holds the GIL
growth   the peak increase of resident memory over all processes
ratio    growth, less a fixed 32 MiB, over the bytes of request and reply; the target is at most 30

The reply counts because a tiny body can ask for a large one. The fixed part covers the KV cache (16 MiB
here, resident only once used) and the allocators' granularity. The server restarts after a row that leaves
it larger, so that freed memory does not hide the next row's growth.

Exit status: 1 if a request failed or passed a cap, or with --check if a row missed a target.
"""

import argparse
import asyncio
import sys
import tempfile
from collections import deque
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.isolation.measurement import Measurement, measure_memory, measure_row
from benchmarks.isolation.rows import COMPLETIONS, CONTEXT, ROWS, Row
from benchmarks.server_process import save_one_layer_model, start_server

_MIB = 2**20
_MAX_PAUSE_SECONDS = 0.1
_MAX_GROWTH_RATIO = 30
_FIXED_GROWTH_BYTES = 32 * _MIB
_SERVER_FLAGS = ["--max-context", str(CONTEXT), "--kv-cache-tokens", str(2**17), "--no-request-log"]
_SERVER_PROGRAM = [sys.executable, "-m", "benchmarks.isolation.heartbeat"]
# Touches what has a fixed size and belongs to no request: the logits and penalty tables of a full batch, a
# compile worker, and the background matcher's token trie.
_WARM_UP_FIELDS = {"prompt": ["a"] * 256, "max_tokens": 2, "repetition_penalty": 1.1}
_WARM_UP_GRAMMARS = ["root ::= .*", "root ::= " + "|".join(f"<[{token}]>" for token in range(100, 150))]
_WARM_UP_ROW = Row(
    COMPLETIONS,
    lambda: _WARM_UP_FIELDS,
    request_count=len(_WARM_UP_GRAMMARS),
    vary_body=lambda index: {"grammar": _WARM_UP_GRAMMARS[index]},
)
_HEADER = (
    f"{'row':<30}{'body MiB':>9}{'reply MiB':>10}{'s':>7}{'pause ms':>9}{'short ms':>9}{'loop ms':>8}"
    f"{'front ms':>9}{'growth MiB':>11}{'ratio':>8}"
)


def report_row(name: str, result: Measurement) -> bool:
    """Prints the row, and returns whether it met both targets."""
    ratio = max(result.growth_bytes - _FIXED_GROWTH_BYTES, 0) / (result.request_bytes + result.reply_bytes)
    misses = ["pause"] * (result.pause_seconds >= _MAX_PAUSE_SECONDS) + ["memory"] * (
        ratio > _MAX_GROWTH_RATIO
    )
    print(
        f"{name:<30}{result.request_bytes / _MIB:9.2f}{result.reply_bytes / _MIB:10.2f}{result.seconds:7.1f}"
        f"{1000 * result.pause_seconds:9.0f}{1000 * result.short_request_seconds:9.0f}"
        f"{1000 * result.loop_cpu_seconds:8.0f}{1000 * result.front_end_cpu_seconds:9.0f}"
        f"{result.growth_bytes / _MIB:11.0f}{ratio:8.1f}",
        *(f"MISSED:{miss}" for miss in misses),
        *([f"FAILED: {result.error}"] if result.error else []),
        flush=True,
    )
    return not misses


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="ROW", help="names or glob patterns")
    parser.add_argument("--list", action="store_true", help="print the names of the selected rows")
    parser.add_argument("--check", action="store_true", help="fail if a row misses a target")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="cap on one row's time")
    parser.add_argument("--max-growth", type=int, default=1536, metavar="MIB", help="cap on one row's growth")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in ROWS):
            parser.error(f"no row matches {pattern!r}; see --list")
    names = deque(name for name in ROWS if any(fnmatch(name, pattern) for pattern in arguments.patterns))
    if arguments.list:
        print(*names, sep="\n")
        return 0

    print(_HEADER)
    caps, has_failed = (arguments.timeout, arguments.max_growth * _MIB), False
    with tempfile.TemporaryDirectory() as directory:
        model = save_one_layer_model(Path(directory))
        while names:
            with start_server([*model, *_SERVER_FLAGS], program=_SERVER_PROGRAM) as server:
                asyncio.run(measure_row(server, _WARM_UP_ROW, *caps))
                baseline_bytes = measure_memory(server)
                while names:
                    name = names.popleft()
                    result = asyncio.run(measure_row(server, ROWS[name], *caps))
                    meets_targets = report_row(name, result)
                    has_failed |= bool(result.error) or (arguments.check and not meets_targets)
                    if result.error or measure_memory(server) - baseline_bytes > _FIXED_GROWTH_BYTES:
                        break
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
