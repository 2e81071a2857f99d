"""Decode time against the memory floor, and the speed-up from drafts, on a CPU with random weights."""

import random
import statistics

import numpy as np
import torch

from benchmarks.engine_timing import measure_median_seconds, replay_extraction, time_decode_step
from benchmarks.gpu.report import report_check, report_ratio
from benchmarks.models.shapes import count_active_bytes, create_model_directory
from server.engine.engine import Engine
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine
from server.kernels.cpu.pinning import pin_threads
from server.models.tokenizer import load_tokenizer

_ROUND_COUNT = 3
_PROMPT = list(range(1000, 1128))
_BANDWIDTH_SHAPE = (2**18, 2**10)  # 1 GiB of float32, far more than any CPU cache


def time_decoding(shape: str) -> None:
    """Bandwidth and decode time alternate, so that both see the same load on the machine."""
    with create_model_directory(shape) as directory:
        engine, active_bytes = _start_engine(directory), count_active_bytes(directory)
    engine.proposer = None
    # The floor is the faster of torch's reduction and the engine's own matmul.
    matrix = torch.from_numpy(np.full(_BANDWIDTH_SHAPE, 0.1, np.float32))
    matmul, row = engine.device.kernels.pack_linear(matrix, None), matrix[:1].numpy()
    ratios = []
    for _ in range(_ROUND_COUNT):
        seconds = min(measure_median_seconds(read, 5) for read in (matrix.sum, lambda: matmul(row)))
        bandwidth, milliseconds = matrix.nbytes / seconds, time_decode_step(engine, [_PROMPT], temperature=0)
        floor = 1e3 * active_bytes / bandwidth
        print(f"{shape}: {milliseconds:.1f} ms a token, floor {floor:.1f} ms at {bandwidth / 1e9:.1f} GB/s")
        ratios.append(milliseconds / floor)
    name = f"{shape} decode over the time to read {active_bytes / 1e6:.0f} MB"
    report_ratio(name, statistics.median(ratios), maximum=1.5)


def time_drafts(shape: str, request_count: int) -> None:
    """One client. Both runs get the same requests, with no prefix cache, and include their prefills."""
    with create_model_directory(shape) as directory:
        engine, tokenizer = _start_engine(directory), load_tokenizer(directory)
    seconds = []
    for proposer in (engine.proposer, None):  # drafts first, so that their run includes the cold grammars
        engine.proposer = proposer
        elapsed, is_exact = replay_extraction(engine, tokenizer, 1, random.Random(0), request_count)
        report_check("the answers were replayed", is_exact, f"at {1 / elapsed:.1f} tokens/s")
        seconds.append(elapsed)
    report_ratio(f"{shape} extraction, drafts on against off", seconds[1] / seconds[0], minimum=2)


def _start_engine(directory: str) -> Engine:
    engine = start_engine(EngineConfig(directory, "cpu", random_weights=True, prefix_cache=False))
    pin_threads()  # as the engine's process does
    return engine
