"""Mask speed compared with llguidance, xgrammar and glrmask.

    python -m benchmarks.masks schemas maskbench.jsonl.xz --sample 600
    python -m benchmarks.masks gbnf c.gbnf sql.gbnf

Each engine runs in its own single-threaded process. The engines alternate on each case, so noise affects
all equally, and each runs every case once. A step is one mask and one advance.
"""

import argparse
import os
import random
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks.cases import read_cases, serialize_instance
from benchmarks.masks.engines import ENGINES
from benchmarks.masks.workers import Case, Worker, load_tokenizer


def load_schema_cases(options, encode):
    records = list(read_cases(options.file))
    for record in random.Random(options.seed).sample(records, min(options.sample, len(records))):
        case = Case(record["name"], "schema", record["schema"], [])
        for test in record["tests"]:
            (case.valid if test["valid"] else case.invalid).append(encode(serialize_instance(test["data"])))
        yield case


def generate_gbnf_cases(options, encode):
    from grammar_engine import Grammar

    for path in options.files:
        source = path.read_text(encoding="utf-8")
        texts = islice(Grammar.from_gbnf(source).sentences(options.seed), options.walks)
        yield Case(path.name, "gbnf", source, [encode(text[: options.length]) for text in texts])


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def format_figures(*values):
    return " / ".join(f"{value:.3g}" if value < 100 else f"{value:,.0f}" for value in values)


def report_schemas(results):
    case_count = len(next(iter(results.values())))
    shared = [
        i
        for i in range(case_count)
        if all(engine_results[i].outcome == "passed" for engine_results in results.values())
    ]
    print(f"{case_count} schemas; times are over the {len(shared)} that all engines pass.\n")
    rows = []
    for name, engine_results in results.items():
        outcomes = [result.outcome for result in engine_results]
        steps = np.concatenate([engine_results[i].steps_us for i in shared])
        rows.append(
            [
                name,
                f"{outcomes.count('passed') / case_count:.1%}",
                outcomes.count("accepts invalid"),
                outcomes.count("timed out"),
                format_figures(steps.mean(), *np.percentile(steps, [50, 99])),
                format_figures(*np.percentile([engine_results[i].first_ms for i in shared], [50, 99])),
            ]
        )
    header = [
        "",
        "passed",
        "accepts invalid",
        "timed out",
        "step mean / p50 / p99 (µs)",
        "first p50 / p99 (ms)",
    ]
    print_table(header, rows)


def report_gbnf(cases, results):
    def format_cell(result):
        return format_figures(np.mean(result.steps_us)) if result.outcome == "passed" else result.outcome

    rows = [
        [case.name, *(format_cell(engine_results[i]) for engine_results in results.values())]
        for i, case in enumerate(cases)
    ]
    print_table(["mean step (µs)", *results], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=20, help="seconds for one engine on one case")
    kinds = parser.add_subparsers(dest="kind", required=True)
    schemas = kinds.add_parser("schemas")
    schemas.add_argument("file", type=Path, help="MaskBench as xz-compressed JSON Lines")
    schemas.add_argument("--sample", type=int, default=600)
    gbnf = kinds.add_parser("gbnf")
    gbnf.add_argument("files", type=Path, nargs="+")
    gbnf.add_argument("--walks", type=int, default=20)
    gbnf.add_argument("--length", type=int, default=400, help="the maximum length of one walk")
    options = parser.parse_args()

    os.environ["RAYON_NUM_THREADS"] = "1"
    tokenizer = load_tokenizer(options.tokenizer)
    make_cases = load_schema_cases if options.kind == "schemas" else generate_gbnf_cases
    cases = list(make_cases(options, lambda text: tokenizer.encode(text, add_special_tokens=False)))
    names = [name for name in options.engines.split(",") if (options.kind, name) != ("gbnf", "glrmask")]
    workers = {name: Worker(name, options.tokenizer) for name in names}
    results = {name: [] for name in names}
    for case in tqdm(cases, disable=None):
        for name, worker in workers.items():
            results[name].append(worker.run_case(case, options.timeout))
    for worker in workers.values():
        worker.pool.terminate()
    if options.kind == "schemas":
        report_schemas(results)
    else:
        report_gbnf(cases, results)


if __name__ == "__main__":
    main()
