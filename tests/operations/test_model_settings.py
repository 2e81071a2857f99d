"""`--served-model-name` and `--chat-template` on a running server."""

from tests.support.server_process import ServerProcess, save_tiny_model, wait_until

MESSAGES = [{"role": "user", "content": "Hi"}]


def test_served_model_name_replaces_the_model_path(http):
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["production"]
    response = http.post("/v1/chat/completions", json={"messages": MESSAGES, "max_tokens": 1})
    assert response.json()["model"] == "production"


def test_chat_template_file_renders_the_prompt(http):
    tokens = http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    prompt = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt == "<|im_start|>USER\nHi<|im_end|>\n<|im_start|>ASSISTANT\n"


def test_invalid_chat_template_fails_start_up(tmp_path):
    with ServerProcess(tmp_path, *save_tiny_model(tmp_path), "--chat-template", "{% if %}") as server:
        assert server.process.wait(300) == 1
        wait_until(lambda: not server.list_live_processes())
    assert "gramserve: --chat-template (GRAMSERVE_CHAT_TEMPLATE): syntax error in line 1" in server.log
    assert "Traceback" not in server.log
