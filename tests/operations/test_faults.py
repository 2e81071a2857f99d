"""Full queues, stalled clients and killed processes."""

import asyncio
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import fastapi
import httpx
import psutil
import pytest

from server import limits
from server.api.errors import EXPECTED_ERRORS, handle_error
from server.api.middleware.admission import AdmissionMiddleware
from server.api.transport import read_body
from server.engine.process.client import EngineClient
from server.engine.protocol import EngineConfig, Failure, Request, Sampling
from tests.operations.conftest import MAX_QUEUE, MAX_SEQUENCES
from tests.support.server_process import ServerProcess, save_tiny_model, wait_until

ROUTE = "/v1/completions"
SHORT_REQUEST = {"prompt": "a", "max_tokens": 1}
LONG_REQUEST = {"prompt": "a", "min_tokens": 8000, "n": MAX_SEQUENCES + MAX_QUEUE - 1, "stream": True}


def count_open_sequences(url):
    stats = httpx.get(f"{url}/health").json()["engine"]
    return stats["running"] + stats["waiting"]


def read_last_frame(response):
    return json.loads(response.read().split(b"data: ")[-1])


def test_full_queue_returns_429_until_it_has_capacity(server, http):
    with ExitStack() as streams, ThreadPoolExecutor() as executor:
        streams.enter_context(http.stream("POST", ROUTE, json=LONG_REQUEST))
        last_future = executor.submit(http.post, ROUTE, json=SHORT_REQUEST)
        wait_until(lambda: count_open_sequences(server.url) == MAX_SEQUENCES + MAX_QUEUE)
        rejected = http.post(ROUTE, json=SHORT_REQUEST)
        streams.close()
    assert (rejected.status_code, rejected.json()["error"]["code"]) == (429, "server_busy")
    assert int(rejected.headers["retry-after"]) > 0
    assert last_future.result().status_code == 200
    assert http.post(ROUTE, json=SHORT_REQUEST | {"n": 128}).status_code == 200  # more than the queue holds


def test_open_request_count_and_body_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_BODY_BYTES", 100)
    monkeypatch.setattr(limits, "SMALL_BODY_BYTES", 10)
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.5)
    app = fastapi.FastAPI(exception_handlers=dict.fromkeys(EXPECTED_ERRORS, handle_error))
    app.add_middleware(AdmissionMiddleware, 2)
    body_read, release_event = asyncio.Semaphore(0), asyncio.Event()

    @app.post("/")
    async def block_after_reading(request: fastapi.Request):
        await read_body(request)
        body_read.release()
        await release_event.wait()

    async def iter_stalled_body():
        yield b"{"
        await asyncio.Event().wait()

    async def run_scenario():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:

            async def post_body(body):
                return (await http.post("/", content=body)).status_code

            stalled, large = (
                asyncio.create_task(post_body(iter_stalled_body())),
                asyncio.create_task(post_body(bytes(99))),
            )
            await body_read.acquire()
            assert await post_body(bytes(11)) == 429
            small = asyncio.create_task(post_body(bytes(10)))
            await body_read.acquire()
            assert await post_body(b"") == 429
            release_event.set()
            assert await asyncio.gather(stalled, large, small) == [408, 200, 200]
            assert await post_body(bytes(100)) == 200

    asyncio.run(run_scenario())


@contextmanager
def open_non_reading_client(url, body):
    """Sends a request and reads nothing."""
    text = json.dumps(body)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", urlsplit(url).port))
        connection.sendall(
            f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        yield


@contextmanager
def start_dedicated_server(directory, *flags):
    with ServerProcess(directory, *save_tiny_model(directory), *flags) as server:
        server.wait_until_serving()
        yield server


def start_slow_compile(server, executor):
    def is_compiling():
        return any(process.nice() > os.nice(0) for process in server.list_live_processes())

    patterns = {str(count): {"pattern": f"^(?!b)[ab]*a[ab]{{12}}c{{{count}}}$"} for count in range(200)}
    body = SHORT_REQUEST | {"response_format": {"type": "json_object", "schema": {"properties": patterns}}}
    response_future = executor.submit(httpx.post, server.url + ROUTE, json=body, timeout=60)
    wait_until(is_compiling)
    return response_future


def test_engine_death_fails_all_requests_and_exits_the_server(tmp_path):
    with start_dedicated_server(tmp_path, "--max-sequences", "2") as server, ThreadPoolExecutor() as executor:
        with httpx.stream("POST", server.url + ROUTE, json=LONG_REQUEST, timeout=60) as stream:
            queued_future = executor.submit(httpx.post, server.url + ROUTE, json=SHORT_REQUEST, timeout=60)
            wait_until(lambda: count_open_sequences(server.url) > LONG_REQUEST["n"])
            compile_future = start_slow_compile(server, executor)
            server.engine.kill()
            assert read_last_frame(stream)["error"]["type"] == "server_error"
        assert queued_future.result().status_code == compile_future.result().status_code == 500
        assert server.process.wait(30) == 1
        wait_until(lambda: not server.list_live_processes())
    assert "gramserve: The engine process exited with signal SIGKILL." in server.log
    assert "Traceback" not in server.log


def test_sigterm_drains_requests_and_aborts_them_after_the_timeout(tmp_path):
    with start_dedicated_server(tmp_path, "--drain-seconds", "3") as server, ExitStack() as clients:
        clients.enter_context(open_non_reading_client(server.url, LONG_REQUEST | {"n": 32, "logprobs": 5}))
        long_stream, short_stream = (
            clients.enter_context(httpx.stream("POST", server.url + ROUTE, json=body, timeout=60))
            for body in (LONG_REQUEST | {"n": 64}, LONG_REQUEST | {"n": 1, "min_tokens": 4, "max_tokens": 4})
        )
        server.process.terminate()
        assert short_stream.read().endswith(b"data: [DONE]\n\n")
        assert "error" in read_last_frame(long_stream)
        assert server.process.wait(30) == 0
        wait_until(lambda: not server.list_live_processes())
    assert "Traceback" not in server.log


@pytest.mark.extended
def test_hang_timeout_kills_a_hung_engine_but_not_an_idle_one(tmp_path):
    async def run_scenario():
        config = EngineConfig(save_tiny_model(tmp_path)[0], "cpu", random_weights=True)
        engine, events = EngineClient(config, hang_timeout_seconds=0.2), []
        try:
            await engine.start()
            await asyncio.sleep(1)
            assert engine.alive
            psutil.Process(engine.pid).suspend()
            engine.submit([Request(0, [1], Sampling(1))], events.append)
            assert await asyncio.wait_for(engine.wait_until_stopped(), 60) == "signal SIGKILL"
            assert [type(event) for event in events] == [Failure]
        finally:
            await engine.close()

    asyncio.run(run_scenario())


@pytest.mark.extended
def test_child_processes_exit_when_the_server_is_killed(tmp_path):
    with start_dedicated_server(tmp_path) as server, ThreadPoolExecutor() as executor:
        start_slow_compile(server, executor)
        server.process.kill()
        wait_until(lambda: not server.list_live_processes(), 5)


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops such a client")
def test_non_reading_client_is_disconnected(tmp_path):
    with (
        start_dedicated_server(tmp_path) as server,
        open_non_reading_client(server.url, LONG_REQUEST | {"n": 128, "logprobs": 1}),
    ):
        wait_until(lambda: '"status": 499' in server.log, 3 * limits.MAX_STALL_SECONDS)
        wait_until(lambda: not count_open_sequences(server.url))
