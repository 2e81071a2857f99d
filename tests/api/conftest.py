import httpx
import pytest
from openai import OpenAI
from transformers import AutoTokenizer

from tests.support.fake_engine import FakeEngineClient, serve_app
from tests.support.server_process import MODEL, ServerProcess


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One real server for all of these tests."""
    flags = ["--max-context", "2048", "--dtype", "float32", "--allow-origin", "http://friend.test"]
    directory = tmp_path_factory.mktemp("server")
    (directory / "server.py").write_text("raise SystemExit('A file in the working directory was imported.')")
    with ServerProcess(directory, MODEL, *flags) as process:
        process.wait_until_serving()
        yield process


@pytest.fixture(scope="package")
def client(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120) as sdk:
        yield sdk


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as connection:
        yield connection


@pytest.fixture(scope="package")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="package")
def fake_engine_server():
    fake_engine = FakeEngineClient()
    with serve_app(fake_engine) as url, httpx.Client(base_url=url, timeout=120) as connection:
        fake_engine.url, fake_engine.http = url, connection
        yield fake_engine


@pytest.fixture
def fake_engine(fake_engine_server):
    fake_engine_server.texts, fake_engine_server.tokens_per_step, fake_engine_server.fails = [], 1, False
    return fake_engine_server
