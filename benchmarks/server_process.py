"""Starts `gramserve serve` as a child process on a free loopback port."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ONE_LAYER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_STARTUP_TIMEOUT_SECONDS = 900
_SHUTDOWN_TIMEOUT_SECONDS = 15


@dataclass(frozen=True, slots=True)
class ServerProcess:
    url: str  # without a path
    process: psutil.Process  # the HTTP front end
    log_path: Path  # its standard output and standard error

    def list_processes(self) -> list[psutil.Process]:
        """The front end, then the engine and all other descendants."""
        return [self.process, *self.process.children(recursive=True)]


def save_one_layer_model(directory: Path, **config_overrides: object) -> list[str]:
    """Returns the `serve` arguments for a one-layer CPU model with random weights and a real tokenizer."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER_MODEL, name), directory / name)
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text()) | _ONE_LAYER_CONFIG | config_overrides
    config_path.write_text(json.dumps(config))
    return [str(directory), "--random-weights", "--device", "cpu"]


@contextlib.contextmanager
def start_server(
    arguments: Sequence[str],
    environment: Mapping[str, str] | None = None,
    program: Sequence[str] = (sys.executable, "-m", "server"),
) -> Iterator[ServerProcess]:
    """Yields once the server accepts requests. On exit, stops it and its child processes."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "server.log")
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*program, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"],
                env={**os.environ, **(environment or {})},
                stdout=log,
                stderr=log,
            )
        try:
            yield ServerProcess(_wait_for_url(process, log_path), psutil.Process(process.pid), log_path)
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
            process.kill()  # its children exit when it does
            process.wait()


def _wait_for_url(process: subprocess.Popen[bytes], log_path: Path) -> str:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not (match := re.search(r"at (http://\S+)/v1", log_path.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start. Its log:\n{log_path.read_text()}")
        time.sleep(0.05)
    return match[1]
