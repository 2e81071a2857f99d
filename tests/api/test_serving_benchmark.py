"""The serving benchmark counts what a real server does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from schema_converter import schema_to_grammar

ROOT = Path(__file__).parents[2]
PRINT_CASES = """
import itertools, json, random, sys
from benchmarks.serving.workloads import generate_cases

cases = itertools.islice(generate_cases(sys.argv[1], random.Random(0)), 50)
print(json.dumps([(case.schema, case.answer) for case in cases]))
"""


def run_benchmark(server, *arguments):
    command = [
        sys.executable,
        "-m",
        "benchmarks.serving",
        *arguments,
        "--url",
        f"{server.url}/v1",
        "--warm-up",
        "0",
    ]
    return json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(ROOT)}))


def test_truncated_extraction_is_not_valid(server):
    summary = run_benchmark(server, "extraction", "--requests", "2", "--max-tokens", "4")
    assert (summary["length"], summary["valid"], summary["completion_tokens"]) == (2, 0, 8)


@pytest.mark.parametrize("workload", ["extraction", "classification", "long-document"])
def test_each_workload_has_new_schemas_that_admit_its_answers(workload):
    command = [sys.executable, "-c", PRINT_CASES, workload]
    cases = json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(ROOT)}))
    assert len({json.dumps(schema) for schema, _ in cases}) == 50
    assert all(schema_to_grammar(schema).accepts(json.dumps(answer, indent=2)) for schema, answer in cases)


def test_classification_is_valid(server):
    summary = run_benchmark(server, "classification", "--requests", "2", "--label", "ours")
    assert (summary["label"], summary["valid"]) == ("ours", 2)


def test_schemas_from_a_file(server, tmp_path):
    path = tmp_path / "schemas.jsonl"
    schemas = {"date": {"type": "string", "format": "date"}, "broken": {"type": "strnig"}}
    path.write_text(
        "\n".join(json.dumps({"name": name, "schema": schema}) for name, schema in schemas.items())
    )
    summary = run_benchmark(server, "maskbench", path)
    assert [summary[key] for key in ("stop", "valid", "rejected", "invalid")] == [1, 1, 1, 0]
