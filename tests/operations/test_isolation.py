"""Every row of the isolation benchmark gets its expected status within time and memory limits."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.extended
def test_largest_valid_requests_stay_within_time_and_memory_limits():
    command = [sys.executable, "-m", "benchmarks.isolation", "--timeout", "600", "--max-growth", "1536"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=3600
    )
    assert result.returncode == 0, result.stdout + result.stderr
