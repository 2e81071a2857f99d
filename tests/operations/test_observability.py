"""The request log and the metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server_process import wait_until


def read_log_entry(server, response):
    request_id = response.headers["x-request-id"]
    (line,) = wait_until(lambda: [line for line in server.log.splitlines() if request_id in line])
    return json.loads(line)


def read_metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        (sample.name.removeprefix("gramserve_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_request_logs_one_line_without_its_content(server, http):
    body = {"prompt": "secret", "grammar": 'root ::= "secret" [a-z]{500}', "max_tokens": 3, "n": 2}
    response = http.post("/v1/completions?secret", json=body)
    line = read_log_entry(server, response)
    assert (line["path"], line["status"], line["finish_reasons"]) == ("/v1/completions", 200, {"length": 2})
    assert line["completion_tokens"] == response.json()["usage"]["completion_tokens"]
    assert 0 < line["first_token_seconds"] <= line["seconds"]

    line = read_log_entry(server, http.post("/v1/completions", json=body | {"grammar": "root ::= secret"}))
    assert (line["status"], line["error"]) == (400, "invalid_grammar")
    assert "secret" not in server.log


def test_client_disconnect_is_logged_as_499(server, http):
    body = {"prompt": "a", "min_tokens": 8000, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        pass
    line = read_log_entry(server, response)
    assert (line["status"], line["finish_reasons"]) == (499, {"cancelled": 1})


def test_path_is_escaped_in_the_log_and_creates_no_metric_label(server, http):
    assert (
        read_log_entry(server, http.get("/unknown%0A%22%1B[2J%E2%80%A8"))["path"]
        == '/unknown\n"\x1b[2J\u2028'
    )
    assert "\x1b" not in server.log
    http.get("/v1/models/unknown")
    assert "unknown" not in http.get("/metrics").text


def test_metrics_count_requests_tokens_and_compiles(server, http):
    before = read_metrics(http)
    body = {"prompt": "count " * 40, "grammar": 'root ::= "metrics" [0-9]{9}'}
    responses = [http.post("/v1/completions", json=body) for _ in range(2)]
    read_log_entry(server, responses[-1])
    after = read_metrics(http)
    increments = {key: value - before.get(key, 0) for key, value in after.items()}

    assert increments["requests_total", "/v1/completions", "200"] == increments["choices_total", "stop"] == 2
    assert increments["grammar_cache_hits_total",] == increments["grammar_cache_misses_total",] == 1
    assert (increments["compile_seconds_count",], increments["first_token_seconds_count",]) == (1, 2)
    tokens = sum(response.json()["usage"]["completion_tokens"] for response in responses)
    assert increments["completion_tokens_total",] == tokens
    for name in ("passes", "masks", "mask_seconds", "prompt_tokens", "cached_prompt_tokens"):
        assert increments[f"{name}_total",] > 0, name
    assert after["kv_free_pages",] == after["kv_pages",] > 0
