"""API keys and cache salts share no cached token and no stored response."""

import httpx
import pytest

from tests.operations.conftest import OTHER_API_KEY
from tests.support.server_process import wait_until


@pytest.fixture(scope="module")
def other_http(server):
    headers = {"Authorization": f"Bearer {OTHER_API_KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as client:
        yield client


def count_cached_tokens(client, path, text, **fields):
    prompt = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
        "/v1/responses": {"input": text},
    }.get(path, {"prompt": text})
    body = client.post(path, json=prompt | {"max_tokens": 1} | fields).raise_for_status().json()
    if path == "/completion":
        return body["tokens_cached"]
    usage = body["usage"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/completions", "/completion"])
def test_namespaces_share_no_cached_token(http, other_http, path):
    text = f"{path} The PIN is 12345678." * 10
    partitions = [
        {"cache_salt": "ab"},
        {"cache_salt": "a"},
        {"prompt_cache_key": "ab"},
        {"extra_key": "ab"},
        {"prompt_cache_key": "a", "cache_salt": "b"},
    ]
    for fields in partitions:
        # Distinct for each route, because chat and responses share the template's first tokens.
        fields = {name: value + path for name, value in fields.items()}
        for client in (http, other_http):
            assert count_cached_tokens(client, path, text, **fields) == 0
            assert count_cached_tokens(client, path, text, **fields) > 100
    assert [count_cached_tokens(http, path, text, cache_prompt=False) for _ in range(2)] == [0, 0]


def test_keys_without_salts_share_no_cached_token(http, other_http):
    clients, text = [http, other_http, http], "The PIN is 87654321." * 10
    counts = [count_cached_tokens(client, "/v1/completions", text) for client in clients]
    assert counts[:2] == [0, 0] and counts[2] > 100


def test_stored_response_is_visible_only_to_its_api_key(server, http, other_http):
    body = {"input": "Hi", "max_output_tokens": 4, "regex": "a"}
    response = http.post("/v1/responses", json=body).json()
    path = f"/v1/responses/{response['id']}"
    references = [
        body | {"previous_response_id": response["id"]},
        body | {"input": [{"type": "item_reference", "id": response["output"][0]["id"]}]},
    ]
    assert other_http.get(path).status_code == other_http.delete(path).status_code == 404
    codes = [other_http.post("/v1/responses", json=fields).json()["error"]["code"] for fields in references]
    assert codes == ["previous_response_not_found", "item_not_found"]

    assert [http.post("/v1/responses", json=fields).status_code for fields in references] == [200, 200]
    assert http.get(path).json() == response
    assert httpx.get(server.url + path).status_code == 401
    last_request_id = http.get(f"{path}/input_items").headers["x-request-id"]
    wait_until(lambda: last_request_id in server.log)
    assert response["id"].removeprefix("resp_") not in server.log
