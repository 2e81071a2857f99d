"""Times the engine in this process, on random weights: decode steps, prefill and speculative decoding."""

import random
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.engine_timing import (
    TIMED_STEPS,
    make_request,
    measure_median_seconds,
    replay_extraction,
    run_requests,
    time_decode_step,
)
from benchmarks.gpu.models import Target
from benchmarks.gpu.report import report_check, report_ratio
from benchmarks.serving.workloads import generate_cases
from schema_converter import schema_to_grammar
from server.engine.engine import Engine
from server.engine.protocol import EngineConfig
from server.engine.startup import start_engine


def time_steps(shape: str, target: Target) -> list[bool]:
    """Whole steps, with masks, sampling and the host's work, against floors measured in the same run."""
    bandwidth, flops = measure_ceilings(target)
    with target.create_model_directory(shape) as directory:
        config, tokenizer = (
            loader.from_pretrained(directory)
            for loader in (transformers.AutoConfig, transformers.AutoTokenizer)
        )
        started = time.perf_counter()
        engine = start_engine(EngineConfig(directory, target.device, random_weights=True))
    print(f"{engine.info}\nstart {time.perf_counter() - started:.0f} s, {engine.stats.total_pages} pages")
    print(f"copy {bandwidth / 1e12:.2f} TB/s, matmul {flops / 1e12:.0f} TFLOP/s")
    proposer, engine.proposer = engine.proposer, None
    _time_decoding(engine, config, bandwidth, target)
    _time_prefill(engine, config, flops, target)
    passed = []
    for client_count in (1, 16) if target.is_cpu else (1, 16, 64, 256):
        seconds = []
        for engine.proposer in (None, proposer):
            # A seed of its own, so that neither run finds the other's prompts or schemas cached.
            rng = random.Random(f"{client_count} {len(seconds)}")
            elapsed, is_exact = replay_extraction(engine, tokenizer, client_count, rng, 3 * client_count + 8)
            seconds.append(elapsed)
            passed.append(is_exact or report_check("the answers were replayed", False))
        name = f"drafts on against off, {client_count} clients ({1 / seconds[1]:.0f} tokens/s)"
        report_ratio(name, seconds[0] / seconds[1], minimum={64: 2, 256: 1}.get(client_count, 3))
    return passed


def _count_layer_weights(config: Any) -> int:
    kv_width = 2 * config.num_key_value_heads * config.head_dim
    layer_weights = config.hidden_size * (2 * config.hidden_size + kv_width + 3 * config.intermediate_size)
    return config.num_hidden_layers * layer_weights


def _time_decoding(engine: Engine, config: Any, bandwidth: float, target: Target) -> None:
    grammar = schema_to_grammar(next(generate_cases("endless", random.Random(0))).schema)
    # The embedding table is not read, and each element has two bytes.
    weight_bytes = 2 * (_count_layer_weights(config) + config.vocab_size * config.hidden_size)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    variants = {
        "free": {},
        "grammar": {"grammar": grammar},
        "top-k, top-p, penalty": {"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1},
    }
    sizes = [(1, 512), (8, 512)] + ([] if target.is_cpu else [(64, 512), (256, 512), (16, 8000)])
    for batch_size, context in sizes:
        floor = (weight_bytes + batch_size * (context + TIMED_STEPS / 2) * token_bytes) / bandwidth * 1e3
        # The variants share their prompts, so only the first one prefills.
        prompts = [make_request(context, 1).prompt_tokens for _ in range(batch_size)]
        times = {name: time_decode_step(engine, prompts, **options) for name, options in variants.items()}
        figures = ", ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in times.items())
        print(f"batch {batch_size}, context {context}, ms: floor {floor:.2f}, {figures}")
        if batch_size in (1, 16, 64):
            report_ratio(
                f"decode over the memory floor, batch {batch_size}", times["free"] / floor, maximum=1.3
            )


def _time_prefill(engine: Engine, config: Any, flops: float, target: Target) -> None:
    for length in (1000,) if target.is_cpu else (1000, 32000):
        attention_flops = 2 * config.num_hidden_layers * config.hidden_size * length**2
        floor = (2 * _count_layer_weights(config) * length + attention_flops) / flops
        seconds = min(run_requests(engine, [make_request(length, 1)], 1)[0] for _ in range(2))
        report_ratio(
            f"prefill of {length} tokens ({seconds * 1e3:.0f} ms) over the compute floor",
            seconds / floor,
            maximum=1.4,
        )


def measure_ceilings(target: Target) -> tuple[float, float]:
    """The bytes that a large copy reads and writes in a second, and the FLOP/s of a large matmul."""
    size, dtype = (512, torch.float32) if target.is_cpu else (8192, torch.bfloat16)
    source = torch.randn(8, size, size, dtype=dtype, device=target.device)
    result = torch.empty_like(source)

    def measure_seconds(operation: Callable[[], object]) -> float:
        return (
            measure_median_seconds(lambda: [*(operation() for _ in range(10)), result[0, 0, 0].item()], 5)
            / 10
        )

    copy_seconds = measure_seconds(lambda: result.copy_(source))
    matmul_seconds = measure_seconds(lambda: torch.mm(source[0], source[1], out=result[0]))
    return 2 * source.nbytes / copy_seconds, 2 * size**3 / matmul_seconds
