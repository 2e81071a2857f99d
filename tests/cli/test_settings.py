"""Settings from flags and environment variables."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest

from server.cli import build_parser
from server.cli.settings_options import read_settings
from server.config import ModelSettings, ServerSettings, get_variable_name
from server.constraints.specs import JsonStyle
from server.engine.protocol import EngineConfig
from server.errors import SettingsError

SECRET = "sk-7Qx"
TEMPLATE = "{% for message in messages %}\n{{ message.content }} é\n{% endfor %}"


@pytest.fixture
def parse_settings(monkeypatch):
    def parse_with_variables(*flags, command=("serve",), **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"GRAMSERVE_{name}", value)
        arguments = build_parser().parse_args([*command, *flags])
        return read_settings(arguments, ServerSettings if "serve" in command else ModelSettings)

    return parse_with_variables


@pytest.fixture
def get_usage_error(parse_settings, capsys):
    def parse_invalid_settings(*flags, **variables):
        with pytest.raises(SystemExit, match="2"):
            parse_settings(*flags, **variables)
        return capsys.readouterr().err

    return parse_invalid_settings


def test_defaults_match_the_documentation(parse_settings):
    settings = parse_settings()
    assert settings.to_engine_config() == EngineConfig("HuggingFaceTB/SmolLM2-360M-Instruct")
    assert (settings.host, settings.port, settings.drain_seconds) == ("127.0.0.1", 8000, 10)
    assert settings.to_json_style() == JsonStyle("single_line", "required")
    assert settings.get_api_keys() == settings.allow_origin == []


def test_flags_set_every_field_of_the_engine_config(parse_settings):
    flags = "a/b --device cpu --dtype float16 --random-weights --no-drafts --no-prefix-cache --max-context 1"
    flags += " --max-sequences 2 --max-queue 3 --max-step-tokens 4 --kv-cache-tokens 5 --revision v1"
    config = parse_settings(*flags.split()).to_engine_config()
    assert [name for name, value in asdict(EngineConfig("")).items() if getattr(config, name) == value] == []
    assert (config.max_context, config.max_sequences, config.max_queue) == (1, 2, 3)
    assert (config.max_step_tokens, config.kv_cache_tokens) == (4, 5)


def test_variables_of_every_type_are_parsed(parse_settings):
    settings = parse_settings(
        MODEL="a/b",
        PORT="9000\r",
        NO_DRAFTS="True",
        RANDOM_WEIGHTS="0",
        WHITESPACE="",
        KEY_ORDER="any",
        ALLOW_ORIGIN="http://a, http://b",
        API_KEY="x,y\n",
        SERVED_MODEL_NAME="123",
        CHAT_TEMPLATE="{{ messages }} Assistant: ",
    )
    expected = {"model": "a/b", "port": 9000, "no_drafts": True, "random_weights": False, "key_order": "any"}
    expected |= {"whitespace": "single_line", "allow_origin": ["http://a", "http://b"]}
    expected |= {"served_model_name": "123", "chat_template": "{{ messages }} Assistant: "}
    assert settings.model_dump(include=set(expected)) == expected
    assert settings.get_api_keys() == ["x,y"]


def test_flag_overrides_variable_even_with_the_default_value(parse_settings):
    flags = ["c/d", "--port=8000", "--allow-origin", "http://c"]
    settings = parse_settings(*flags, MODEL="a", PORT="x", ALLOW_ORIGIN="*")
    assert (settings.model, settings.port, settings.allow_origin) == ("c/d", 8000, ["http://c"])


def test_api_key_variables_combine_and_flags_override_both(parse_settings):
    assert parse_settings(API_KEY="a,b", API_KEYS="c, d e").get_api_keys() == ["a,b", "c", "d e"]
    assert parse_settings("--api-key", "x", "--api-key", "y").get_api_keys() == ["x", "y"]


def test_kubernetes_service_port_variable_is_ignored(parse_settings):
    assert parse_settings(PORT="tcp://10.0.0.7:8000").port == 8000


def test_generate_reads_model_variables_and_ignores_server_variables(parse_settings):
    settings = parse_settings("-m", "a/b", command=("generate", "Hi"), MODEL="c", DEVICE="cpu", API_KEY="")
    assert settings.to_engine_config() == EngineConfig("a/b", "cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PORT", "x"),
        ("PORT", "65536"),
        ("MAX_QUEUE", "0"),
        ("MAX_CONTEXT", "1.5"),
        ("WHITESPACE", "wide"),
        ("NO_DRAFTS", "2"),
        ("API_KEY", ""),
        ("API_KEYS", "a,"),
        ("CHAT_TEMPLATE", "missing.jinja"),
    ],
)
def test_invalid_value_error_names_the_variable_or_flag(get_usage_error, name, value):
    assert f"error: GRAMSERVE_{name}: " in get_usage_error(**{name: value})
    if name not in ("NO_DRAFTS", "API_KEYS"):
        flag = "--" + name.lower().replace("_", "-")
        assert f"error: argument {flag}: " in get_usage_error(flag, value)


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve", "--api-key", SECRET + "é"],
        ["serve", "a/b", "--api-keys", SECRET],
        ["serve", f"--api_key={SECRET}"],
        ["serve", "a/b", "--api-key", "first", SECRET],
        ["--api-key", SECRET, "serve"],
    ],
)
def test_usage_errors_omit_api_keys(get_usage_error, arguments):
    assert SECRET not in get_usage_error(command=arguments)


def test_repr_and_settings_error_omit_api_keys(monkeypatch):
    monkeypatch.setenv("GRAMSERVE_API_KEYS", SECRET)
    assert SECRET not in repr(ServerSettings.load())
    monkeypatch.setenv("GRAMSERVE_API_KEYS", f"{SECRET},{SECRET}é")
    with pytest.raises(SettingsError, match="GRAMSERVE_API_KEYS") as raised:
        ServerSettings.load()
    assert SECRET not in str(raised.value) and raised.value.__context__ is None


def test_help_lists_every_variable(capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args(["serve", "--help"])
    help_text = capsys.readouterr().out
    assert [name for name in ServerSettings.model_fields if get_variable_name(name) not in help_text] == []


def test_docker_files_name_only_existing_variables():
    root = Path(__file__).parents[2]
    paths = [root / "Dockerfile", *root.glob("docker/*.yaml")]
    names = {name for path in paths for name in re.findall(r"GRAMSERVE_[A-Z_]+", path.read_text("utf-8"))}
    assert names and names <= set(map(get_variable_name, ServerSettings.model_fields))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("é.jinja", TEMPLATE.encode()),
        ("windows.jinja", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}).encode("utf-8-sig")),
    ],
)
def test_chat_template_is_read_from_a_file(parse_settings, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert parse_settings(CHAT_TEMPLATE=f"{tmp_path / name}\r").chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jinja", TEMPLATE.encode("utf-16"), "is not UTF-8"),
        ("a.jinja", b"", "contains no Jinja"),
        ("a.json", b"{", "is not valid JSON"),
        ("a.json", b"[]", "has no `chat_template` string"),
    ],
)
def test_invalid_chat_template_file_is_rejected(get_usage_error, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert f"{name} {expected}" in get_usage_error("--chat-template", str(tmp_path / name))
