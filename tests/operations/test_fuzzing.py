"""Short, seeded runs of the fuzzers in the `fuzz` extra."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.server_process import ServerProcess, save_tiny_model

pytestmark = pytest.mark.extended


def run_module(*arguments, cwd):
    result = subprocess.run([sys.executable, "-m", *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    print(result.stdout)


@pytest.mark.skipif(not find_spec("atheris"), reason="needs the `fuzz` extra")
@pytest.mark.parametrize(("kind", "run_count"), [("gbnf", 50_000), ("regex", 3000), ("schema", 2000)])
def test_parser_raises_only_grammar_errors(tmp_path, kind, run_count):
    options = [f"-runs={run_count}", "-seed=1"]
    run_module("tests.operations.fuzz", kind, tmp_path / kind, *options, cwd=Path(__file__).parents[2])


@pytest.mark.skipif(not find_spec("schemathesis"), reason="needs the `fuzz` extra")
def test_schemathesis_finds_no_server_error(tmp_path):
    # A short context, because few generated requests set `max_tokens`.
    with ServerProcess(tmp_path, *save_tiny_model(tmp_path), "--max-context", "128") as server:
        server.wait_until_serving()
        options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=40", "--request-timeout=120"]
        options += ["--suppress-health-check=all", "--continue-on-failure"]
        run_module("schemathesis.cli", "run", f"{server.url}/openapi.json", *options, cwd=tmp_path)
    assert "Traceback" not in server.log
