"""API key authentication, CORS and origin checks."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from server.api.middleware.origin_check import OriginCheckMiddleware
from tests.operations.conftest import API_KEY


def test_every_route_but_health_requires_the_api_key(server, http):
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    routes += [
        ("get", path) for path in ("/", "/openapi.json", "/unknown", "/health/", "/health/%2e%2e/metrics")
    ]
    with httpx.Client(base_url=server.url) as anonymous_client:
        assert {anonymous_client.request(method, path).status_code for method, path in routes} == {401}
        assert anonymous_client.get("/metrics").json()["error"]["code"] == "invalid_api_key"
        assert anonymous_client.get("/health").status_code == 200


@pytest.mark.parametrize(
    "authorization",
    [
        f"Bearer {API_KEY}x",
        f"Bearer {API_KEY[:-1]}",
        "Bearer",
        API_KEY,
        "Basic a",
        "Basic Og==",
        b"Bearer \xff",
    ],
)
def test_invalid_api_key_gets_401(http, authorization):
    assert http.get("/v1/models", headers={"Authorization": authorization}).status_code == 401


def test_basic_authentication_accepts_the_api_key_as_password(server):
    assert httpx.get(server.url).headers["www-authenticate"].startswith("Basic ")
    assert httpx.get(f"{server.url}/v1/models", auth=("anyone", API_KEY)).status_code == 200
    assert API_KEY not in server.log


def test_preflight_succeeds_without_a_key_only_for_allowed_origins(server):
    def send_preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx.options(f"{server.url}/v1/completions", headers=headers)

    assert (
        send_preflight("https://allowed.test").headers["access-control-allow-origin"]
        == "https://allowed.test"
    )
    assert send_preflight("https://other.test").status_code == 403


def get_status(
    method, host, origin=None, allowed_origins=(), has_key=False, server="127.0.0.1", path="/metrics"
):
    async def send_request():
        transport = httpx.ASGITransport(OriginCheckMiddleware(Response(), allowed_origins, has_key))
        headers = {"Host": host} | ({"Origin": origin} if origin else {})
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.request(method, f"http://{server}{path}", headers=headers)

    return asyncio.run(send_request()).status_code


@pytest.mark.parametrize(
    "host", ["localhost:8000", "127.0.0.1", "[::1]:80", "gpu7:8000", "host.docker.internal"]
)
def test_trusted_host_names_are_accepted(host):
    assert get_status("GET", host) == get_status("POST", host, f"http://{host}") == 200
    assert get_status("POST", host, "http://localhost:3000") == get_status("POST", host, "null") == 403


@pytest.mark.parametrize(
    "host", ["other.test:8000", "localhost.other.test", "127.0.0.1.other.test", "[other.test"]
)
def test_dns_rebinding_host_names_are_rejected(host):
    assert get_status("POST", host, f"http://{host}") == get_status("GET", host) == 403


def test_public_host_name_is_accepted_where_rebinding_is_impossible():
    host, origin = "llm.example.com", "https://llm.example.com"
    assert get_status("POST", host) == get_status("GET", host, path="/health") == 200
    assert get_status("GET", host, server="192.0.2.1") == 200
    for options in ({"has_key": True}, {"allowed_origins": [origin]}):
        assert get_status("GET", host, **options) == get_status("POST", host, origin, **options) == 200
        assert get_status("POST", host, "https://other.test", **options) == 403
