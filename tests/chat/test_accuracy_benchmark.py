"""The accuracy benchmark's report, from a file of results."""

import json
import subprocess
import sys


def test_report_uses_the_latest_results_and_lists_lost_cases(tmp_path):
    rows = [
        ("gramserve", "a", False),
        ("gramserve", "a", True),
        ("gramserve", "b", False),
        ("gramserve", "c", True),
        *(("unconstrained", case_id, case_id != "c") for case_id in "abc"),
    ]
    shared = {"model": "m", "task": "tools", "request_digest": "", "is_valid": True, "output": ""}
    results_path = tmp_path / "results.jsonl"
    results_path.write_text(
        "".join(
            json.dumps(shared | {"system": system, "case_id": case_id, "is_correct": is_correct}) + "\n"
            for system, case_id, is_correct in rows
        )
    )
    report = subprocess.check_output([sys.executable, "-m", "benchmarks.accuracy", results_path], text=True)
    assert "| m | tools | 2/3 (67%) | 2/3 (67%) | - | 1/2 (50%) |" in report
    assert [line for line in report.splitlines() if line.startswith("Lost")] == ["Lost: m, tools, b"]
