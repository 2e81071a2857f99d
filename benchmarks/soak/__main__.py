"""Sends mixed requests to a server of its own, which has too few KV pages, and checks that it stays correct.

    python -m benchmarks.soak [--requests 10000]

The model has one layer of random weights, and a real tokenizer. The exit status is 1 if a condition fails.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.server_process import save_one_layer_model
from benchmarks.soak.runner import SoakOptions, run_soak

MAX_CONTEXT = 768


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        server_arguments = [*save_one_layer_model(Path(directory)), "--kv-cache-tokens", str(MAX_CONTEXT)]
        return int(
            not run_soak(server_arguments, SoakOptions(arguments.requests, 16, MAX_CONTEXT, arguments.seed))
        )


if __name__ == "__main__":
    sys.exit(main())
