"""Measures a server that speaks OpenAI's chat API, and validates what it returns.

    python -m benchmarks.serving extraction --requests 64 --concurrency 16 [--free]
    python -m benchmarks.serving maskbench maskbench.jsonl.xz --requests 200 --concurrency 16

Every request streams and brings a schema of its own. gramserve adds the schema to the prompt, so
start it with --no-schema-in-prompt to compare the same prompts with --free or with another server.
A run prints one line of JSON; plot.py draws a file of such lines.
The exit status is 1 if a request failed, or a constrained reply said `stop` and was invalid.
"""

import argparse
import asyncio
import json
import random
import sys
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.serving.client import Load, run_load, summarize
from benchmarks.serving.experiments import SLOW_SECONDS, measure_memory, measure_slow_compile
from benchmarks.serving.workloads import WORKLOADS, generate_cases, read_maskbench_cases


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    workloads = parser.add_subparsers(dest="workload", required=True)
    summaries = {name: make_case.__doc__ for name, make_case in WORKLOADS.items()}
    for name, summary in {**summaries, "maskbench": "schemas drawn from a MaskBench file"}.items():
        workload = workloads.add_parser(
            name, help=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        add = workload.add_argument
        if name == "maskbench":
            add("path", type=Path, help="JSON Lines, plain or .xz, with `name` and `schema`")
        add("--url", default=Load.url, help="the server's base URL")
        add("--model", default=Load.model, help="for servers that check the name")
        add("--api-key", default=Load.api_key, help="sent as a bearer token")
        add("--label", default="gramserve", help="the server's name in the output and the plot")
        add("--requests", type=int, default=64, help="how many to measure")
        add("--warm-up", type=int, default=2, help="unmeasured extraction requests to send first")
        add("--concurrency", type=int, default=Load.concurrency, help="how many at a time")
        add("--seconds", type=float, default=Load.seconds, help="stop after this long")
        add("--max-tokens", type=int, default=Load.max_tokens, help="in each reply")
        add("--temperature", type=float, default=float(name in ("maskbench", "endless")), help="of sampling")
        add("--free", action="store_true", help="send no schema, but validate against it")
        add("--seed", type=int, default=0, help="picks the cases; change it to find a server's caches cold")
        add_experiment = workload.add_mutually_exclusive_group().add_argument
        add_experiment(
            "--slow-compile",
            type=float,
            nargs="?",
            const=SLOW_SECONDS,
            metavar="SECONDS",
            help=f"time this load beside a schema that takes {SLOW_SECONDS} s, or SECONDS, and without it",
        )
        add_experiment(
            "--memory", type=int, metavar="PID", help="follow the memory of this process and its children"
        )
    return parser.parse_args()


async def measure(options: argparse.Namespace) -> dict[str, Any]:
    load = Load(**{field.name: getattr(options, field.name) for field in fields(Load)})
    rng = random.Random(options.seed)
    await run_load(
        islice(generate_cases("extraction", random.Random(f"warm {options.seed}")), options.warm_up), load
    )
    if options.workload == "maskbench":
        cases = read_maskbench_cases(options.path, rng)
    else:
        cases = generate_cases(options.workload, rng)
    if options.slow_compile:
        return await measure_slow_compile(cases, load, options.slow_compile)
    if options.memory:
        return await measure_memory(cases, load, options.requests, options.memory)
    return summarize(await run_load(list(islice(cases, options.requests)), load))


def main() -> int:
    options = parse_options()
    summary = asyncio.run(measure(options))
    names = {name: getattr(options, name) for name in ("label", "workload", "concurrency")}
    print(json.dumps({**names, **summary}))
    return 1 if summary.get("failed") or (summary.get("invalid") and not options.free) else 0


if __name__ == "__main__":
    sys.exit(main())
