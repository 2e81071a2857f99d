"""Runs one engine in its own process. A spawned process cannot import a package's `__main__`."""

import multiprocessing
from dataclasses import dataclass, field
from time import perf_counter_ns

from benchmarks.masks.engines import ENGINES

_engine = None  # in a worker


@dataclass
class Case:
    name: str
    kind: str  # "schema" or "gbnf"
    source: object
    valid: list[list[int]]  # texts as tokens; for GBNF they may stop before a sentence's end
    invalid: list[list[int]] = field(default_factory=list)


@dataclass
class Result:
    outcome: str  # "passed", "rejected", "rejects valid", "accepts invalid" or "timed out"
    first_ms: float = 0.0
    steps_us: list[float] = field(default_factory=list)


def load_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def start_worker(engine_name, tokenizer_name):
    global _engine
    _engine = ENGINES[engine_name](load_tokenizer(tokenizer_name))


def replay_tokens(sequence, tokens, steps_us):
    fill, arguments, advance, _ = sequence
    for token in tokens:
        start = perf_counter_ns()
        fill(*arguments)
        accepted = advance(token)
        steps_us.append((perf_counter_ns() - start) / 1e3)
        if not (accepted and _engine.row[token >> 5] >> (token & 31) & 1):
            return False
    return True


def run_case(case):
    start = perf_counter_ns()
    try:
        compiled = getattr(_engine, f"from_{case.kind}")(case.source)
        sequence = _engine.start_sequence(compiled)
        sequence.fill(*sequence.fill_arguments)
    except Exception:  # each library raises its own exception types
        return Result("rejected")
    result = Result("passed", (perf_counter_ns() - start) / 1e6)
    for tokens in case.valid:
        sequence = _engine.start_sequence(compiled)
        if not (
            replay_tokens(sequence, tokens, result.steps_us)
            and (case.kind == "gbnf" or sequence.is_complete())
        ):
            result.outcome = "rejects valid"
    for tokens in case.invalid:
        sequence = _engine.start_sequence(compiled)
        if replay_tokens(sequence, tokens, []) and sequence.is_complete():
            result.outcome = "accepts invalid"
    return result


class Worker:
    def __init__(self, engine_name, tokenizer_name):
        self.setup = (engine_name, tokenizer_name)
        self.start_pool()

    def start_pool(self):
        self.pool = multiprocessing.get_context("spawn").Pool(1, start_worker, self.setup)
        self.pool.apply(int)  # waits until it is ready

    def run_case(self, case, timeout):
        try:
            return self.pool.apply_async(run_case, (case,)).get(timeout)
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.start_pool()
            return Result("timed out")
