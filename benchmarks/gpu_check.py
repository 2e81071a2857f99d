"""Checks and times the CUDA path in one call. It needs a tokenizer, and no weights.

    python benchmarks/gpu_check.py [PART ...] [--timeout SECONDS] [--device DEVICE] [--tokenizer NAME]

Each part runs in a process of its own, under the timeout. The exit status is 1 if any part fails.
A line that starts with MET or MISS gives a figure beside its target.
`--device cpu` runs the same parts on small shapes, which checks this script and nothing of the GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
import transformers  # noqa: E402

from benchmarks.gpu.models import DEFAULT_TOKENIZER, SHAPES, Target  # noqa: E402
from benchmarks.gpu.serving import check_memory, check_soak, time_serving  # noqa: E402
from benchmarks.gpu.steps import time_steps  # noqa: E402


def run_tests(target: Target) -> list[bool]:
    workers = str(min(os.cpu_count() or 1, 8))
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu", "-q", "--tb=short", "-n", workers]
    return [subprocess.run(command, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode == 0]


PARTS = {
    "tests": run_tests,
    "soak": check_soak,
    "memory": check_memory,
    **{f"steps-{shape}": partial(time_steps, shape) for shape in SHAPES},
    **{f"serving-{shape}": partial(time_serving, shape) for shape in SHAPES},
}


def run_part(name: str, target: Target, timeout: float) -> str:
    print(f"\n== {name}", flush=True)
    options = ["--device", target.device, "--tokenizer", target.tokenizer, "--in-process"]
    part = subprocess.Popen([sys.executable, __file__, name, *options])
    try:
        return "FAILED" if part.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        part.send_signal(signal.SIGINT)  # lets it stop a server that it started
        with suppress(subprocess.TimeoutExpired):
            part.wait(20)
        part.kill()
        return "TIMED OUT"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER, help="a hub name or a directory")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for each part")
    parser.add_argument("--in-process", action="store_true", help="run here, with no timeout")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    names, target = arguments.parts or list(PARTS), Target(arguments.device, arguments.tokenizer)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the project need not be installed
    if arguments.in_process:
        transformers.logging.disable_progress_bar()
        return int(not all([all(PARTS[name](target)) for name in names]))  # noqa: C419 (runs every part)

    if not target.is_cpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    outcomes = {name: run_part(name, target, arguments.timeout) for name in names}
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}")
    print("CPU" if target.is_cpu else torch.cuda.get_device_name(target.device))
    for name, outcome in outcomes.items():
        print(f"{name:12} {outcome}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
