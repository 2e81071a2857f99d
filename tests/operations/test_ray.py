"""Two replicas on a local Ray cluster, from the shipped config file."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support.server_process import save_tiny_model, wait_until

pytestmark = [pytest.mark.extended, pytest.mark.skipif(not find_spec("ray"), reason="needs the `ray` extra")]

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TEXT_OPTIONS = {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}
LOCAL_ONLY_ENVIRONMENT = {
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def write_config(directory, port):
    config = yaml.safe_load((Path(__file__).parents[2] / "docker/ray-serve.yaml").read_text())
    config["http_options"]["port"] = port
    (application,) = config["applications"]
    application["deployments"][0]["ray_actor_options"] = {"num_cpus": 0}
    application["runtime_env"]["env_vars"] = {
        "GRAMSERVE_MODEL": save_tiny_model(directory)[0],
        "GRAMSERVE_RANDOM_WEIGHTS": "1",
        "GRAMSERVE_DEVICE": "cpu",
        "GRAMSERVE_KV_CACHE_TOKENS": "8192",
    }
    (path := directory / "config.yaml").write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ray")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    # Without this file in its home directory, Ray queries cloud metadata services.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(directory), "GRAMSERVE_API_KEYS": "secret,other"}
    environment["RAY_worker_niceness"] = "0"  # with the default, 15, replicas starve on a loaded machine
    process = psutil.Popen(
        [sys.executable, "-m", "ray.serve.scripts", "run", write_config(directory, port)],
        env={**os.environ, **LOCAL_ONLY_ENVIRONMENT, **environment},
        stdin=subprocess.DEVNULL,
    )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=("", "secret"), timeout=120) as http:
            yield process, http
    finally:
        process_tree = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(process_tree, 30)[1]:
            survivor.kill()


def list_engines(process):
    engines = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            engines += [child] * ("server.engine.process.worker" in child.cmdline())
    return engines


def count_responses_by_replica(http):
    with suppress(httpx.TransportError):
        metrics = http.get("/metrics").text
        return dict(re.findall(r'first_token_seconds_count\{replica="(\w+)"\} (\d+)', metrics))
    return {}


def create_response(http, **fields):
    response = http.post("/v1/responses", json={"input": "Is it?", "text": TEXT_OPTIONS, **fields})
    assert response.status_code == 200, response.text
    assert json.loads(response.json()["output"][0]["content"][0]["text"]).keys() == {"ok"}
    return response.json()


def send_next_turns(http, first_response):
    """Exceeds Ray's default limit on a replica's concurrent requests."""
    with ThreadPoolExecutor(16) as executor:
        for next_response in executor.map(
            lambda _: create_response(http, previous_response_id=first_response["id"]), range(32)
        ):
            assert next_response["usage"]["input_tokens"] > first_response["usage"]["input_tokens"]


def test_two_replicas_share_responses_and_recover_from_a_killed_replica(cluster):
    process, http = cluster
    wait_until(lambda: len(count_responses_by_replica(http)) == 2, 600)
    assert http.get("/v1/models", auth=None).status_code == 401
    send_next_turns(http, first_response := create_response(http))
    path = f"/v1/responses/{first_response['id']}"
    assert [http.get(path, auth=("", key)).status_code for key in ("other", "secret")] == [404, 200]
    wait_until(lambda: "0" not in count_responses_by_replica(http).values())

    long_request = {"prompt": "a", "min_tokens": 8000, "n": 64, "stream": True}
    with http.stream("POST", "/v1/completions", json=long_request) as stream:
        assert next(stream.iter_lines()).startswith("data: ")
    wait_until(lambda: 'finish_reason="cancelled"' in http.get("/metrics").text)

    replica = list_engines(process)[0].parent()
    descendants = replica.children(recursive=True)
    replica.kill()
    send_next_turns(http, first_response)
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in descendants))

    # Ray replaces the killed replica, and also one whose engine is killed.
    wait_until(lambda: len(list_engines(process)) == 2, 600)
    known_replicas = set(count_responses_by_replica(http))
    wait_until(lambda: set(count_responses_by_replica(http)) - known_replicas, 600)
    known_replicas |= set(count_responses_by_replica(http))
    list_engines(process)[0].kill()
    wait_until(lambda: set(count_responses_by_replica(http)) - known_replicas, 600)
    send_next_turns(http, first_response)
