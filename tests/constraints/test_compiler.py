"""Compiling in worker processes."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import sys

import pytest
from prometheus_client import REGISTRY

from server import limits
from server.constraints.compiler import GrammarCompiler
from server.constraints.specs import Constraint, JsonStyle
from server.errors import QueueFullError, RequestError, ServiceError
from tests.constraints.worker_functions import allocate_bytes, consume_cpu


def make_gbnf_constraint(text):
    return Constraint("gbnf", text, "grammar")


def make_object_constraint(*names):
    schema = {
        "type": "object",
        "properties": {name: {"const": 1} for name in names},
        "required": sorted(names),
    }
    return Constraint("schema", json.dumps(schema), "response_format")


def get_newest_child():
    return max(multiprocessing.active_children(), key=lambda child: int(child.name.rpartition("-")[2]))


FAST_GRAMMAR = make_gbnf_constraint('root ::= "a"')
SLOW_GRAMMAR = make_gbnf_constraint(
    "root ::= " + " | ".join(f'"{number}" [a-z]* "x"?' for number in range(80_000))
)


async def is_cached(compiler, constraint):
    before = REGISTRY.get_sample_value("gramserve_grammar_cache_hits_total")
    with contextlib.suppress(RequestError):
        await compiler.compile(constraint)
    return REGISTRY.get_sample_value("gramserve_grammar_cache_hits_total") > before


@pytest.fixture
def run_with_compiler():
    """Runs a test's coroutine with a new compiler."""

    async def run_scenario(check_compiler):
        compiler = GrammarCompiler(JsonStyle("single_line"))
        await compiler.start()
        try:
            await check_compiler(compiler)
        finally:
            compiler.close()

    return lambda check_compiler: asyncio.run(run_scenario(check_compiler))


def test_grammars_are_cached_by_content_and_property_order(run_with_compiler):
    async def check_compiler(compiler):
        concurrent_calls = [
            compiler.compile(make_object_constraint("a", "b")),
            is_cached(compiler, make_object_constraint("a", "b")),
        ]
        first, second_was_cached = await asyncio.gather(*concurrent_calls)
        assert second_was_cached
        assert first.accepts('{"a":1,"b":1}')
        assert (await compiler.compile(make_object_constraint("b", "a"))).accepts('{"b":1,"a":1}')

    run_with_compiler(check_compiler)


def test_concurrent_compiles_return_their_own_grammars(run_with_compiler):
    async def check_compiler(compiler):
        grammars = await asyncio.gather(
            *(compiler.compile(make_gbnf_constraint(f'root ::= "{n}"')) for n in range(100))
        )
        assert all(grammar.accepts(str(n)) for n, grammar in enumerate(grammars))

    run_with_compiler(check_compiler)


def test_schemas_use_the_default_whitespace(run_with_compiler):
    async def check_compiler(compiler):
        grammar = await compiler.compile(make_object_constraint("a"))
        assert grammar.accepts('{"a": 1}') and not grammar.accepts('{\n"a": 1}')

    run_with_compiler(check_compiler)


def test_cache_is_bounded_and_fast_compiles_do_not_evict_slow_ones(run_with_compiler, monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_CACHE_ENTRIES", 8)
    monkeypatch.setattr(limits, "COMPILE_TIERS", [(0.02, 8), (0.1, 1)])

    async def check_compiler(compiler):
        assert [
            await is_cached(compiler, constraint) for constraint in (SLOW_GRAMMAR, FAST_GRAMMAR, FAST_GRAMMAR)
        ] == [False, False, True]
        for number in range(12):
            await compiler.compile(make_gbnf_constraint(f'root ::= "{number}"'))
        assert [await is_cached(compiler, constraint) for constraint in (SLOW_GRAMMAR, FAST_GRAMMAR)] == [
            True,
            False,
        ]

    run_with_compiler(check_compiler)


def test_slow_compile_blocks_no_other_and_stops_when_cancelled(run_with_compiler):
    async def check_compiler(compiler):
        worker = get_newest_child()
        slow = asyncio.create_task(compiler.compile(SLOW_GRAMMAR))
        await asyncio.sleep(0)
        assert (await compiler.compile(FAST_GRAMMAR)).accepts("a")
        assert slow.cancel()
        await asyncio.to_thread(worker.join, 10)
        assert worker.exitcode < 0

    run_with_compiler(check_compiler)


def test_only_slow_calls_run_at_lower_priority(run_with_compiler):
    async def check_compiler(compiler):
        assert await compiler.run(consume_cpu, 0.3, param="grammar") > os.nice(0)
        assert await compiler.run(os.nice, 0, param="grammar") == os.nice(0)

    run_with_compiler(check_compiler)


def test_slow_calls_block_no_fast_call_and_their_queue_is_bounded(run_with_compiler, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_TIERS", [(0.02, 2), (0.1, 1), (600, 1)])
    monkeypatch.setattr(limits, "MAX_WAITING_COMPILES", 3)

    async def check_compiler(compiler):
        long_tasks = [asyncio.create_task(compiler.run(consume_cpu, 600, param="grammar")) for _ in range(5)]
        rejected, running = await asyncio.wait(long_tasks, return_when=asyncio.FIRST_COMPLETED)
        assert [type(task.exception()) for task in rejected] == [QueueFullError]
        assert (await compiler.compile(FAST_GRAMMAR)).accepts("a")
        assert not any(task.done() for task in running)
        compiler.close()
        results = await asyncio.gather(*running, return_exceptions=True)
        assert {type(result) for result in results} == {ServiceError}

    run_with_compiler(check_compiler)


def test_new_call_does_not_wait_for_an_entire_burst(run_with_compiler, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_TIERS", [(30, 1)])

    async def check_compiler(compiler):
        burst = [asyncio.create_task(compiler.run(consume_cpu, 0.01, param="grammar")) for _ in range(20)]
        await asyncio.sleep(0)
        burst.pop(5).cancel()
        await compiler.compile(FAST_GRAMMAR)
        assert sum(task.done() for task in burst) <= 2
        await asyncio.gather(*burst)

    run_with_compiler(check_compiler)


def test_call_that_waited_for_a_tier_completes(run_with_compiler, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_TIERS", [(0.02, 2), (30, 1)])

    async def check_compiler(compiler):
        assert min(
            await asyncio.gather(*(compiler.run(consume_cpu, 0.2, param="x") for _ in range(2)))
        ) > os.nice(0)

    run_with_compiler(check_compiler)


def test_time_limit_rejects_the_call(run_with_compiler, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_TIERS", [(0.05, 1), (0.5, 1)])

    async def check_compiler(compiler):
        await compiler.run(consume_cpu, 0.3, param="grammar")
        with pytest.raises(RequestError, match=r"took more than 0\.5 s"):
            await compiler.run(consume_cpu, 600, param="grammar")
        assert (await compiler.compile(FAST_GRAMMAR)).accepts("a")

    run_with_compiler(check_compiler)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_memory_limit_rejects_the_call(run_with_compiler):
    async def check_compiler(compiler):
        await compiler.run(allocate_bytes, limits.MAX_COMPILE_BYTES * 9 // 10, param="grammar")
        with pytest.raises(RequestError, match="needs more than 2048 MiB"):
            await compiler.run(allocate_bytes, limits.MAX_COMPILE_BYTES * 2, param="grammar")
        assert (await compiler.compile(FAST_GRAMMAR)).accepts("a")

    run_with_compiler(check_compiler)


def test_worker_death_fails_only_its_request(run_with_compiler):
    async def check_compiler(compiler):
        slow = asyncio.create_task(compiler.compile(SLOW_GRAMMAR))
        await asyncio.sleep(0)
        get_newest_child().kill()
        with pytest.raises(ServiceError):
            await slow
        assert (await compiler.compile(FAST_GRAMMAR)).accepts("a")

    run_with_compiler(check_compiler)
