"""`gramserve serve` as a child process on a free port."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTALLED_PROGRAM = Path(sys.executable).with_name("gramserve")


def save_tiny_model(parent_directory):
    """Returns the `serve` arguments for a one-layer model with random weights and MODEL's tokenizer."""
    directory = parent_directory / "tiny"
    directory.mkdir(exist_ok=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), directory / name)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | sizes))
    return [str(directory), "--random-weights", "--device", "cpu"]


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"`condition` is still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


class ServerProcess:
    def __init__(self, directory, *arguments, program=(INSTALLED_PROGRAM,), environment=None):
        self._log_path = directory / "server.log"
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*program, "serve", "--port", "0", *arguments],
                cwd=directory,
                env={**os.environ, **(environment or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that a test can signal its process group, as a terminal does
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until_serving(self):
        def find_url():
            assert self.process.poll() is None, self.log
            return re.search(r"at (http://\S+)/v1", self.log)

        self.url = wait_until(find_url, 600)[1]

    @property
    def engine(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "server.engine.process.worker" in child.cmdline())

    def list_live_processes(self):
        """The server and its descendants, including orphans: all inherit its log file as their stderr."""
        return [process for process in psutil.process_iter(["open_files"]) if self._has_log_open(process)]

    def _has_log_open(self, process):
        return any(file.path == str(self._log_path) for file in process.info["open_files"] or ())
