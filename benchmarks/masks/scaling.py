"""How masks scale: large bounds, long and deep outputs, many schemas, and start-up.

python -m benchmarks.masks.scaling maskbench.jsonl.xz
"""

import argparse
import json
import lzma
import subprocess
import sys
import tracemalloc
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from benchmarks.cases import serialize_instance
from benchmarks.masks.__main__ import format_figures, print_table
from benchmarks.masks.workers import load_tokenizer
from grammar_engine import Grammar, GrammarError, Matcher, Vocabulary
from schema_converter import schema_to_grammar

WINDOW = 500  # steps
START_UP = """
import sys, time, tokenizers
tokenizer = tokenizers.Tokenizer.from_pretrained(sys.argv[1])
start = time.perf_counter()
from grammar_engine import Vocabulary
Vocabulary.from_tokenizer(tokenizer)
print(time.perf_counter() - start)
"""


class Benchmark:
    def __init__(self, tokenizer_name):
        self.tokenizer = load_tokenizer(tokenizer_name)
        self.vocabulary = Vocabulary.from_tokenizer(self.tokenizer)
        self.row = self.vocabulary.new_bitmask()

    def measure_steps(self, grammar, text):
        matcher, steps = Matcher(grammar, self.vocabulary), []
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            start = perf_counter()
            matcher.fill_bitmask(self.row)
            accepted = matcher.advance(token)
            steps.append((perf_counter() - start) * 1e6)
            if not accepted:
                break
        return steps

    def measure_first_mask(self, compile_grammar, bounds):
        """Median milliseconds and the compiler's peak kilobytes, over bounds that are new to the engine."""
        times = []
        for bound in bounds[1:]:
            start = perf_counter()
            Matcher(compile_grammar(bound), self.vocabulary).fill_bitmask(self.row)
            times.append((perf_counter() - start) * 1e3)
        tracemalloc.start()
        compile_grammar(bounds[0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return format_figures(np.median(times), peak / 1e3)


def report_large_bounds(benchmark):
    compilers = {
        "`[a-z]{0,n}`": lambda bound: Grammar.from_gbnf(f"root ::= [a-z]{{0,{bound}}}"),
        "`maxLength: n`": lambda bound: schema_to_grammar({"type": "string", "maxLength": bound}),
    }
    rows = [
        [name, *(benchmark.measure_first_mask(compiler, range(n, n + 6)) for n in (10, 1_000_000))]
        for name, compiler in compilers.items()
    ]
    print_table(["to the first mask (ms) / compiler's memory (kB)", "n = 10", "n = 1,000,000"], rows)


def report_long_outputs(benchmark):
    prose = " ".join(f"item {number} of the list" for number in range(2000))
    record = {"type": "object", "properties": {"id": {"type": "integer"}, "name": {"type": "string"}}}
    cases = {
        "a string with `maxLength`": ({"type": "string", "maxLength": 10**6}, json.dumps(prose)),
        "an array of records with `maxItems`": (
            {"type": "array", "items": record, "maxItems": 10**6},
            json.dumps([{"id": number, "name": "a name"} for number in range(900)]),
        ),
        "an object with new keys": ({"type": "object"}, json.dumps({f"key_{n}": n for n in range(1400)})),
        "objects nested 1,000 deep": ({}, '{"a": ' * 1000),
    }
    rows = []
    for name, (schema, text) in cases.items():
        steps = benchmark.measure_steps(schema_to_grammar(schema), text)
        rows.append(
            [
                name,
                f"{len(steps):,}",
                *(format_figures(np.median(part)) for part in (steps[:WINDOW], steps[-WINDOW:])),
            ]
        )
    print_table(["median step (µs)", "tokens", f"first {WINDOW}", f"last {WINDOW}"], rows)


def report_memory_growth(benchmark, path, count):
    """A wrapper with a unique key keeps schemas distinct after the file is exhausted."""
    with lzma.open(path, "rt") as lines:
        records = list(lines)
    process, growth = psutil.Process(), {}
    before = process.memory_info().rss
    for number, line in enumerate(islice(cycle(records), count), 1):
        record, key = json.loads(line), f"case {number}"
        schema = {"properties": {key: {"$id": "urn:case"} | record["schema"]}, "type": "object"}
        try:
            grammar = schema_to_grammar(schema)
        except GrammarError:
            grammar = None
        for test in record["tests"][:1] if grammar else ():
            benchmark.measure_steps(grammar, serialize_instance({key: test["data"]}))
        if number % (count // 5) == 0:
            growth[f"{number:,}"] = f"{(process.memory_info().rss - before) / 1e6:.0f}"
    print_table(["distinct schemas", *growth], [["memory gained (MB)", *growth.values()]])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="MaskBench as xz-compressed JSON Lines")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--schemas", type=int, default=20_000)
    options = parser.parse_args()

    seconds = float(subprocess.check_output([sys.executable, "-c", START_UP, options.tokenizer]))
    print(f"Import and vocabulary, given a loaded tokenizer: {seconds:.2f} s\n")
    benchmark = Benchmark(options.tokenizer)
    report_memory_growth(benchmark, options.file, options.schemas)
    report_large_bounds(benchmark)
    report_long_outputs(benchmark)


if __name__ == "__main__":
    main()
