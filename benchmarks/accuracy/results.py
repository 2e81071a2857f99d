"""The file of per-case results, and the table that summarizes it."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.accuracy.systems import GRAMSERVE, SYSTEMS, UNCONSTRAINED
from benchmarks.cases import read_cases

ResultKey = tuple[str, str, str, str]  # model, task, system, case id


@dataclass(frozen=True, slots=True)
class Result:
    model: str
    task: str
    system: str
    case_id: str
    request_digest: str
    is_valid: bool
    is_correct: bool
    output: Any  # the text, the chat message or the error

    @property
    def key(self) -> ResultKey:
        return self.model, self.task, self.system, self.case_id


def load_results(path: Path) -> dict[ResultKey, Result]:
    """A later line replaces an earlier one with the same key."""
    results = [Result(**row) for row in read_cases(path)] if path.exists() else []
    return {result.key: result for result in results}


def append_result(path: Path, result: Result) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(asdict(result)) + "\n")


def format_report(results: dict[ResultKey, Result]) -> str:
    """A Markdown table, followed by each case that is correct unconstrained and incorrect constrained."""
    rows: dict[tuple[str, str], dict[str, dict[str, Result]]] = defaultdict(lambda: defaultdict(dict))
    for result in results.values():
        rows[result.model, result.task][result.system][result.case_id] = result
    header = ["Model", "Task", *SYSTEMS, "Right and valid unconstrained that stay right"]
    table = [header, ["---"] * len(header)]
    regressions = []
    for (model, task), by_system in sorted(rows.items()):
        pairs = [
            (reference, by_system[GRAMSERVE][case_id])
            for case_id, reference in by_system[UNCONSTRAINED].items()
            if reference.is_correct and case_id in by_system[GRAMSERVE]
        ]
        scores = [_format_ratio(list(by_system[system].values())) for system in SYSTEMS]
        table.append([model, task, *scores, _format_ratio([constrained for _, constrained in pairs])])
        regressions += [
            f"\nLost: {model}, {task}, {constrained.case_id}\n"
            f"  unconstrained: {json.dumps(reference.output)}\n"
            f"  constrained:   {json.dumps(constrained.output)}"
            for reference, constrained in pairs
            if not constrained.is_correct
        ]
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), *regressions])


def _format_ratio(results: list[Result]) -> str:
    correct_count = sum(result.is_correct for result in results)
    return f"{correct_count}/{len(results)} ({correct_count / len(results):.0%})" if results else "-"
