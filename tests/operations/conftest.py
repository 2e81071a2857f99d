import httpx
import pytest

from tests.support.server_process import ServerProcess, save_tiny_model

API_KEY, OTHER_API_KEY = "key:42", "other"
MAX_SEQUENCES, MAX_QUEUE = 4, 8
CHAT_TEMPLATE = """{% for message in messages %}
<|im_start|>{{ message.role | upper }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>ASSISTANT
{% endif %}
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One server with two keys and a short queue, configured by environment environment."""
    directory = tmp_path_factory.mktemp("server")
    (directory / "chat.jinja").write_text(CHAT_TEMPLATE, "utf-8-sig", newline="\r\n")
    environment = {
        "GRAMSERVE_CHAT_TEMPLATE": "chat.jinja",
        "GRAMSERVE_SERVED_MODEL_NAME": "production",
        "GRAMSERVE_API_KEY": API_KEY,
        "GRAMSERVE_API_KEYS": OTHER_API_KEY,
        "GRAMSERVE_MAX_SEQUENCES": str(MAX_SEQUENCES),
        "GRAMSERVE_MAX_QUEUE": str(MAX_QUEUE),
        "GRAMSERVE_ALLOW_ORIGIN": "https://allowed.test",
    }
    with ServerProcess(directory, *save_tiny_model(directory), environment=environment) as process:
        process.wait_until_serving()
        yield process


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(
        base_url=server.url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=120
    ) as client:
        yield client
