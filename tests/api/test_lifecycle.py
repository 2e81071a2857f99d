"""Client disconnects, and server startup and shutdown."""

import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from tests.support.server_process import MODEL, ServerProcess, save_tiny_model, wait_until

LONG_REQUEST = {"prompt": "Once upon a time", "min_tokens": 2000, "n": 2}


def is_idle(http):
    stats = http.get("/health").json()["engine"]
    return stats["running"] == stats["waiting"] == 0 and stats["free_pages"] == stats["total_pages"]


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_frees_the_pages(server, http, stream):
    body = json.dumps(LONG_REQUEST | {"stream": stream})
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: http.get("/health").json()["engine"]["running"] == 2)
    wait_until(lambda: is_idle(http), timeout_seconds=10)


def test_stop_string_frees_the_pages(http):
    body = {"prompt": "a", "grammar": 'root ::= "a." [a-z]{9000}', "stop": "."}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "a"
    wait_until(lambda: is_idle(http), timeout_seconds=10)


def test_the_log_has_no_prompts_and_no_tracebacks(server, http):
    http.post("/v1/completions", json={"prompt": "private words", "max_tokens": 1})
    http.post("/v1/completions", json={"prompt": "private words", "grammar": "?"})
    assert "private" not in server.log
    assert "Traceback" not in server.log


def test_http2_upgrade_header_is_ignored(http):
    """Java's client and `curl --http2` make it."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AAMAAABk", "Upgrade": "h2c"}
    for text in ("first", "second"):
        body = {"prompt": "a", "grammar": f'root ::= "{text}"'}
        assert http.post("/v1/completions", json=body, headers=offer).json()["choices"][0]["text"] == text


def test_only_the_engine_loads_torch(server):
    front_end = psutil.Process(server.process.pid)
    processes = [front_end, *front_end.children(recursive=True)]
    with_torch = [
        process for process in processes if any("libtorch" in part.path for part in process.memory_maps())
    ]
    assert with_torch == [server.engine]
    assert "PyTorch was not found" not in server.log


def test_port_in_use_fails_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        with ServerProcess(tmp_path, MODEL, "--port", port) as server:
            assert server.process.wait(30) == 1
    assert f"cannot listen on 127.0.0.1:{port}" in server.log
    assert "Loading" not in server.log


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "server", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-schema-in-prompt" in result.stdout
    assert not [name for name in ("numpy", "torch", "fastapi") if name in result.stderr]


def test_directory_with_no_model_is_one_clear_error(tmp_path):
    with ServerProcess(tmp_path, str(tmp_path)) as server:
        assert server.process.wait(120) == 1
        wait_until(lambda: not server.list_live_processes())
    assert "gramserve: " in server.log
    assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_while_loading_leaves_no_child(tmp_path, number):
    with ServerProcess(tmp_path, MODEL) as server:
        wait_until(lambda: len(server.list_live_processes()) > 2, 120)
        os.killpg(server.process.pid, number)
        wait_until(lambda: server.process.poll() is not None and not server.list_live_processes())
    assert "Serving" not in server.log and "Traceback" not in server.log


@pytest.mark.extended
def test_ctrl_c_finishes_open_streams_and_leaves_no_child(tmp_path):
    with ServerProcess(tmp_path, *save_tiny_model(tmp_path)) as server:
        server.wait_until_serving()
        body = {"prompt": "a", "grammar": "root ::= [0-9]{200}", "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as response:
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends it
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(30) == 0
        wait_until(lambda: not server.list_live_processes())
    assert "Traceback" not in server.log
