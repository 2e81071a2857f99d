import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from grammar_engine import Grammar
from server.engine.process.client import EngineClient
from server.engine.protocol import EngineConfig, EngineError, Failure
from tests.support.engine_harness import Completion, make_request

ROOT = Path(__file__).parents[2]


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def test_client_handles_submit_abort_and_engine_death(tiny):
    async def run_scenario():
        client = EngineClient(EngineConfig(tiny.directory, device="cpu", max_sequences=1))

        def submit_request(max_tokens, grammar=None):
            completion, request_id = Completion(), client.new_request_id()
            client.submit(
                [make_request(request_id, [1], max_tokens, grammar, min_tokens=max_tokens)],
                completion.add_event,
            )
            return request_id, completion

        try:
            assert (await client.start()).max_context == 256
            assert client.alive and client.stats.free_pages == client.stats.total_pages > 0
            assert os.getpgid(client.pid) != os.getpgid(0)  # so Ctrl-C does not reach it

            client.submit([make_request(client.new_request_id(), [1])], lambda event: 1 / 0)
            _, completion = submit_request(9, Grammar.from_gbnf("root ::= [0-9]{4}"))
            await wait_until(lambda: completion.finish_reason)
            assert (len(completion.tokens), completion.finish_reason) == (4, "stop")

            aborted = [submit_request(250) for _ in range(50)]
            await wait_until(lambda: aborted[0][1].tokens)
            client.abort([*(request_id for request_id, _ in aborted), 10**6])
            token_counts = [len(completion.tokens) for _, completion in aborted]
            await wait_until(lambda: not client.stats.running and not client.stats.waiting)
            assert [len(completion.tokens) for _, completion in aborted] == token_counts
            assert client.stats.free_pages == client.stats.total_pages

            _, interrupted = submit_request(250)
            os.kill(client.pid, signal.SIGKILL)
            await wait_until(lambda: interrupted.finish_reason)
            _, submitted_after_exit = submit_request(1)
            await wait_until(lambda: submitted_after_exit.finish_reason)
            assert (
                isinstance(interrupted.finish_reason, Failure)
                and isinstance(submitted_after_exit.finish_reason, Failure)
                and not client.alive
            )
        finally:
            await client.close()

    asyncio.run(run_scenario())


def test_start_raises_the_engine_error():
    with pytest.raises(EngineError, match="no such directory"):
        asyncio.run(EngineClient(EngineConfig("./no/such/model")).start())


PARENT_PROGRAM = """
import asyncio, os, sys
from server.engine.process.client import EngineClient
from server.engine.protocol import EngineConfig

async def main():
    client = EngineClient(EngineConfig(sys.argv[1]))
    start_task = asyncio.create_task(client.start())
    while not client.pid:
        await asyncio.sleep(0.01)
    print("torch" in sys.modules, flush=True)
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


def test_engine_exits_when_its_torch_free_parent_is_killed(tiny):
    # The child shares the parent's standard error, so the pipe closes only when both have exited.
    result = subprocess.run(
        [sys.executable, "-c", PARENT_PROGRAM, tiny.directory], cwd=ROOT, capture_output=True, timeout=60
    )
    assert (result.returncode, result.stdout.strip()) == (-signal.SIGKILL, b"False")
