import subprocess
import sys
from pathlib import Path


def test_short_soak_meets_every_condition():
    command = [sys.executable, "-m", "benchmarks.soak", "--requests", "200"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
