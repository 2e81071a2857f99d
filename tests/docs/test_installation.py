"""The installed package works without a checkout. `TORCH` is a requirement, as for `make`."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import grammars
from tests.support.server_process import MODEL, ServerProcess

ROOT = Path(__file__).parents[2]


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.extended
@pytest.mark.parametrize("method", ["wheel", "git"])
def test_clean_installation_serves_and_includes_its_data_files(method, tmp_path, monkeypatch):
    """The git method installs the last commit, not the working tree."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    bin_directory = tmp_path / "venv" / "bin"
    run_command(sys.executable, "-m", "venv", "venv")
    requirement = f"git+{ROOT.as_uri()}"
    if method == "wheel":
        run_command(bin_directory / "pip", "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("gramserve-*.whl")
    run_command(bin_directory / "pip", "install", os.environ.get("TORCH", "torch"), requirement)

    assert run_command(bin_directory / "python", "-c", "import server; print(server.__file__)").startswith(
        str(tmp_path)
    )
    assert run_command(bin_directory / "gramserve", "check", "chess", "--text", "1. e4 e5") == "--text: ok\n"
    with ServerProcess(tmp_path, MODEL, program=[bin_directory / "gramserve"]) as server:
        server.wait_until_serving()
        with httpx.Client(base_url=server.url, timeout=600) as http:
            body = {
                "messages": [{"role": "user", "content": "Is ice cold?"}],
                "grammar": 'root ::= "Ja" | "Nein"',
            }
            (choice,) = http.post("/v1/chat/completions", json=body).json()["choices"]
            assert choice["message"]["content"] in ("Ja", "Nein") and choice["finish_reason"] == "stop"
            assert "<title>gramserve playground</title>" in http.get("/").text
            for file in (ROOT / "server" / "playground").iterdir():
                assert http.get(f"/playground/{file.name}").content == file.read_bytes()
            for name in grammars.names():
                assert http.get(f"/v1/grammars/{name}").json()["grammar"] == grammars.read(name)
