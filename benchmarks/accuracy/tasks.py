"""The benchmark's tasks: seeded samples of cases, each with its request fields and expected answer."""

import json
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.accuracy.extraction import generate_extraction
from benchmarks.cases import read_cases

TASKS = ("tools", "response_format", "extraction")
_BASE_MAX_TOKENS = 96

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Case:
    """Has either `tools` or `output_schema`.

    `expected` lists the calls, or the one output object, as `{name, arguments}`. Each argument lists its
    correct values, and `""` among them means that it may be omitted.
    """

    id: str
    task: str
    messages: list[Json]
    expected: list[Json]
    tools: list[Json] | None = None
    output_schema: Json | None = None  # `{name, description, schema}`

    @property
    def max_tokens(self) -> int:
        """Several times the expected answer's length, so that only runaway output is truncated."""
        return _BASE_MAX_TOKENS + len(json.dumps(self.expected)) // 2


def sample_cases(task: str, data_path: Path, count: int, seed: int) -> list[Case]:
    """With the same `seed`, a smaller `count` gives a prefix of a larger one."""
    if task == "extraction":
        return [_make_extraction_case(f"{seed}-{index}") for index in range(count)]
    rows = list(read_cases(data_path))
    Random(f"{task}-{seed}").shuffle(rows)
    if task == "tools":
        return [Case(row["id"], task, row["messages"], row["calls"], row["tools"]) for row in rows[:count]]
    single_calls = [row for row in rows if len(row["tools"]) == len(row["calls"]) == 1]
    return [_make_arguments_case(row) for row in single_calls[:count]]


def _make_arguments_case(row: Json) -> Case:
    (tool,) = row["tools"]
    output_schema = {"name": tool["name"], "description": tool["description"], "schema": tool["parameters"]}
    return Case(row["id"], "response_format", row["messages"], row["calls"], output_schema=output_schema)


def _make_extraction_case(case_id: str) -> Case:
    prompt, schema, arguments = generate_extraction(Random(case_id))
    return Case(
        case_id,
        "extraction",
        [{"role": "user", "content": prompt}],
        [{"name": "record", "arguments": arguments}],
        output_schema={"name": "record", "schema": schema},
    )
