"""Feature scaling: times every feature, through each interface, on an input and on one ten times its size.

    python -m benchmarks.features                  # all cases
    python -m benchmarks.features tools "check "   # the cases whose title contains one of these texts

Every run generates a new input, so the prefix and grammar caches miss. A case is warmed up at its small size.
A time is the median of up to five runs, or of the runs that start within a second. A ratio near 10 is linear.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.features.cases import CASES, Case
from benchmarks.features.fixtures import Fixtures
from benchmarks.server_process import TOKENIZER_MODEL

_MAX_RUNS = 5
_REPEAT_BUDGET_SECONDS = 1


def measure_seconds(case: Case, fixtures: Fixtures, size: int) -> float:
    runs: list[float] = []
    while len(runs) < _MAX_RUNS and sum(runs) < _REPEAT_BUDGET_SECONDS:
        timed_function = case.prepare(fixtures, size)
        start = time.perf_counter()
        timed_function()
        runs.append(time.perf_counter() - start)
    return statistics.median(runs)


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="case-insensitive filter on titles")
    parser.add_argument("--list", action="store_true", help="only list the titles")
    parser.add_argument("--model", default=TOKENIZER_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = [
        case for case in CASES if any(text.lower() in case.title.lower() for text in options.texts or [""])
    ]
    if options.list or not cases:
        print("\n".join(case.title for case in CASES))
        return int(not cases)

    print("| Interface | Feature | Size | Small (ms) | Ten times (ms) | Ratio |\n|---|---|---|--:|--:|--:|")
    failed = False
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fixtures = Fixtures(options.model, directory, random.Random(options.seed), stack)
        for case in cases:
            try:
                if case.needs_warm_up:
                    case.prepare(fixtures, case.size)()
                small, large = (measure_seconds(case, fixtures, size) for size in (case.size, 10 * case.size))
                cells = f"{format_milliseconds(small)} | {format_milliseconds(large)} | {large / small:.1f}"
            except Exception as error:  # the other cases still run
                print(f"{case.title}: {error!r:.1000}", file=sys.stderr)
                cells, failed = "failed | | ", True
            sizes = f"{case.size:,} and {10 * case.size:,} {case.unit}"
            print(f"| {case.interface} | {case.feature} | {sizes} | {cells} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
