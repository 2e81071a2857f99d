"""Runs a real server on random weights, over HTTP on the loopback."""

import asyncio
import random
from dataclasses import replace
from itertools import islice

from benchmarks.gpu.models import Target
from benchmarks.gpu.report import report_check, report_ratio
from benchmarks.server_process import start_server
from benchmarks.serving.client import Load, run_load, summarize
from benchmarks.serving.workloads import generate_cases
from benchmarks.soak.runner import SoakOptions, run_soak


def _get_arguments(directory: str, target: Target) -> list[str]:
    return [directory, "--device", target.device, "--random-weights"]


def time_serving(shape: str, target: Target) -> list[bool]:
    """Tokens a second with and without schemas, in the order free, constrained, constrained, free."""
    cases, passed, rates = generate_cases("endless", random.Random(0)), [], {True: 0.0, False: 0.0}
    client_count, max_tokens = (4, 16) if target.is_cpu else (256, 256)
    with (
        target.create_model_directory(shape) as directory,
        start_server([*_get_arguments(directory, target), "--no-schema-in-prompt", "--no-drafts"]) as server,
    ):
        load = Load(f"{server.url}/v1", concurrency=client_count, max_tokens=max_tokens, temperature=1)
        asyncio.run(run_load(islice(cases, client_count), replace(load, max_tokens=8)))
        for is_free in (True, False, False, True):
            run = asyncio.run(run_load(list(islice(cases, client_count)), replace(load, free=is_free)))
            summary = summarize(run)
            is_answered = summary["length"] + summary["stop"] == client_count
            passed.append(report_check("free" if is_free else "constrained", is_answered, str(summary)))
            rates[is_free] += summary["tokens_per_second"] / 2
    report_ratio("constrained against free tokens a second", rates[False] / rates[True], minimum=0.97)
    return passed


def check_soak(target: Target) -> list[bool]:
    """The mixed load on the 8B shape, with a KV cache that is too small for it."""
    options = SoakOptions(100, 8, 1024) if target.is_cpu else SoakOptions(2000, 256, 32768)
    with target.create_model_directory("8b") as directory:
        cache_tokens = str(options.max_context * 5 // 4)
        return [run_soak([*_get_arguments(directory, target), "--kv-cache-tokens", cache_tokens], options)]


def check_memory(target: Target) -> list[bool]:
    """The largest requests, with the KV cache sized from the device's memory."""
    options = SoakOptions(100, 8, 1024) if target.is_cpu else SoakOptions(500, 256, 32768)
    with target.create_model_directory("8b") as directory:
        options = replace(options, expects_preemption=False, starts_with_largest=True)
        return [run_soak(_get_arguments(directory, target), options)]
