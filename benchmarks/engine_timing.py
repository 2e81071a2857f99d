"""Drives an engine in this process, and times it."""

import json
import random
import statistics
import time
from collections.abc import Callable
from itertools import count, islice, pairwise
from typing import Any

import numpy as np
import torch

from benchmarks.serving.workloads import generate_cases
from grammar_engine import Grammar
from schema_converter import schema_to_grammar
from server.engine.engine import Engine
from server.engine.protocol import Output, Request, Sampling

TIMED_STEPS = 30
_request_ids = count()


def make_request(
    prompt: list[int] | int, max_tokens: int, grammar: Grammar | None = None, **options: Any
) -> Request:
    """An integer stands for a random prompt of that length."""
    request_id = next(_request_ids)
    if isinstance(prompt, int):
        prompt = np.random.default_rng(request_id).integers(100_000, size=prompt).tolist()
    return Request(request_id, prompt, Sampling(max_tokens, seed=request_id, **options), grammar)


def time_decode_step(engine: Engine, prompts: list[list[int]], **options: Any) -> float:
    """The median, in milliseconds. Early sequences grow a little while later ones are prefilled."""
    requests = [make_request(prompt, 400, min_tokens=400, **options) for prompt in prompts]
    for request in requests:
        engine.add(request)
    while len(output := engine.step()) < len(requests):
        assert not (output.failures or output.finish_reasons), list(output)
    seconds = measure_median_seconds(engine.step, TIMED_STEPS)
    assert engine.stats.running == len(requests), "the batch does not fit in the KV cache"
    for request in requests:
        engine.abort(request.id)
    engine.step()
    return seconds * 1e3


def replay_extraction(
    engine: Engine, tokenizer: Any, client_count: int, rng: random.Random, request_count: int
) -> tuple[float, bool]:
    """Lifts the logit of each reference answer's next token. Returns the seconds for each output token."""
    requests, expected = [], {}
    for case in islice(generate_cases("extraction", rng), request_count):
        chat = [{"role": "user", "content": case.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        requests.append(
            make_request(prompt, 256, schema_to_grammar(case.schema, "single_line"), temperature=0)
        )
        expected[requests[-1].id] = tokenizer.encode(json.dumps(case.answer), add_special_tokens=False)
    answers, first_id = np.zeros((len(requests), 256), np.int64), requests[0].id
    for request_id, tokens in expected.items():
        answers[request_id - first_id, : len(tokens)] = tokens
    sample, batch = engine.sampler.sample, engine.scheduler.batch

    def sample_answers(logits: torch.Tensor, rows: Any, masks: Any) -> Any:
        slots = rows.row_slots
        tokens = answers[batch.request_ids[slots] - first_id, rows.positions - batch.prompt_lengths[slots]]
        return sample(logits.scatter_(1, engine.device.upload(tokens)[:, None], 1e4), rows, masks)

    engine.sampler.sample = sample_answers
    seconds, outputs = run_requests(engine, requests, client_count)
    engine.sampler.sample = sample
    return seconds / sum(map(len, outputs.values())), outputs == expected


def run_requests(
    engine: Engine, requests: list[Request], client_count: int
) -> tuple[float, dict[int, list[int]]]:
    """Adds a request as another ends. Returns the seconds, and each request's output."""
    outputs: dict[int, list[int]] = {request.id: [] for request in requests}
    waiting, idle_count, started = iter(requests), client_count, time.perf_counter()
    while idle_count or engine.busy:
        for request in islice(waiting, idle_count):
            engine.add(request)
        idle_count = 0
        for event in engine.step():
            assert isinstance(event, Output), event
            outputs[event.request_id] += event.tokens
            idle_count += event.finish_reason is not None
    return time.perf_counter() - started, outputs


def measure_median_seconds(work: Callable[[], object], repeat_count: int) -> float:
    times = [time.perf_counter()]
    for _ in range(repeat_count):
        work()
        times.append(time.perf_counter())
    return statistics.median(end - start for start, end in pairwise(times))
