"""The settings of `gramserve serve`, `gramserve generate` and Ray Serve replicas.

A field `max_context` is set by the flag `--max-context`, or else by the variable `GRAMSERVE_MAX_CONTEXT`.
Its description is the flag's help.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveInt, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from server.constraints.specs import JsonStyle, KeyOrder, Whitespace
from server.engine.protocol import EngineConfig
from server.errors import SettingsError

_ENGINE_DEFAULTS = EngineConfig("HuggingFaceTB/SmolLM2-360M-Instruct")


def get_flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def get_variable_name(field_name: str) -> str:
    return "GRAMSERVE_" + field_name.upper()


def _validate_api_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value()
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("a key must be non-empty printable ASCII, without leading or trailing spaces")
    return key


def _has_jinja_syntax(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_chat_template(value: str) -> str:
    """Returns the Jinja source, given that source or the path of a file that contains it."""
    if _has_jinja_syntax(value):
        return value
    path = Path(value.strip())
    try:
        source: Any = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":  # tokenizer_config.json or chat_template.json
            document = json.loads(source)
            source = document.get("chat_template") if isinstance(document, dict) else None
    except OSError as error:
        raise ValueError(f"{value!r} is neither Jinja source nor a readable file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(source, str):
        raise ValueError(f"{path} has no `chat_template` string")
    if not _has_jinja_syntax(source):
        raise ValueError(f"{path} contains no Jinja expression or statement")
    return source


ApiKey = Annotated[SecretStr, AfterValidator(_validate_api_key)]
ChatTemplateSource = Annotated[str, AfterValidator(_read_chat_template)]


class _EnvironmentSource(EnvSettingsSource):
    def prepare_field_value(
        self, field_name: str, field: FieldInfo, value: str | None, value_is_complex: bool
    ) -> str | list[str] | None:
        """Returns None for a variable that counts as unset."""
        if value is None:
            return None
        text = value.strip()  # an env file may have CRLF line endings
        # An empty key is passed on and rejected, because ignoring it would disable authentication.
        if field_name == "api_key":
            return [text]
        if field_name == "api_keys":  # `--api-key` overrides both variables
            return None if "api_key" in self.current_state else [key.strip() for key in text.split(",")]
        if not text or text.startswith("tcp://"):  # Kubernetes sets GRAMSERVE_PORT for a Service "gramserve"
            return None
        if field_name == "allow_origin":
            return text.replace(",", " ").split()
        return value if field_name == "chat_template" else text  # a template's whitespace is significant


class ModelSettings(BaseSettings):
    """The settings of every command that loads a model."""

    model_config = SettingsConfigDict(env_prefix=get_variable_name(""), hide_input_in_errors=True)

    model: str = Field(_ENGINE_DEFAULTS.model, description="a Hugging Face model id or a directory")
    revision: str | None = Field(
        None, min_length=1, description="branch, tag or commit of a Hugging Face model (default: main)"
    )
    chat_template: ChatTemplateSource | None = Field(
        None, description="a Jinja file or Jinja source (default: the model's template)"
    )
    device: str = Field(_ENGINE_DEFAULTS.device, description="cpu, cuda or cuda:N; auto prefers a GPU")
    dtype: str = Field(
        _ENGINE_DEFAULTS.dtype, description="float32, bfloat16 or float16; auto depends on the device"
    )
    random_weights: bool = Field(False, description="load only the config and tokenizer, for benchmarks")
    no_drafts: bool = Field(False, description="disable speculative decoding; the output is the same")
    no_prefix_cache: bool = Field(False, description="never reuse the KV cache of an earlier prompt")
    max_context: PositiveInt | None = Field(
        None, description="maximum tokens in a prompt and its output (default: the model's limit)"
    )
    max_sequences: PositiveInt = Field(
        _ENGINE_DEFAULTS.max_sequences, description="maximum running sequences; others are queued"
    )
    max_step_tokens: PositiveInt | None = Field(
        None, description="maximum tokens in one forward pass (default: depends on the device)"
    )
    kv_cache_tokens: PositiveInt | None = Field(
        None, description="capacity of the KV cache (default: from free memory)"
    )

    @classmethod
    def load(cls, **flag_values: Any) -> Self:
        """Reads the environment for the fields that `flag_values` omits. Raises `SettingsError`."""
        try:
            return cls(**flag_values)
        except ValidationError as error:
            details = error.errors()[0]
        name = str(details["loc"][0])
        origin = f"argument {get_flag_name(name)}" if name in flag_values else get_variable_name(name)
        if details["type"] == "value_error":  # from a validator above; none of them quotes an API key
            raise SettingsError(f"{origin}: {details['ctx']['error']}")
        received = "" if name.startswith("api_key") else f", got {details['input']!r}"
        raise SettingsError(f"{origin}: {details['msg']}{received}")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _EnvironmentSource(settings_cls)

    def to_engine_config(self) -> EngineConfig:
        return EngineConfig(
            model=self.model,
            revision=self.revision,
            device=self.device,
            dtype=self.dtype,
            random_weights=self.random_weights,
            max_context=self.max_context,
            max_sequences=self.max_sequences,
            max_step_tokens=self.max_step_tokens,
            kv_cache_tokens=self.kv_cache_tokens,
            drafts=not self.no_drafts,
            prefix_cache=not self.no_prefix_cache,
        )


class ServerSettings(ModelSettings):
    """Adds the settings of the HTTP API."""

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="0 selects a free port")
    served_model_name: str | None = Field(
        None, min_length=1, description="the model's name in responses and /v1/models (default: MODEL)"
    )
    api_key: list[ApiKey] = Field(
        [],
        description="require a key on every route but /health; repeat it, or set GRAMSERVE_API_KEYS=KEY,KEY, "
        "for clients that must not share cached prompts or stored responses",
    )
    api_keys: list[ApiKey] = []  # has no flag; comma-separated, whereas `api_key` may contain commas
    allow_origin: list[str] = Field(
        [], description="allow CORS requests from ORIGIN, such as http://localhost:3000; may be repeated"
    )
    no_schema_in_prompt: bool = Field(
        False, description="enforce a chat request's schema without adding it to the prompt"
    )
    # These two flags are in `cli/grammar_options.py`, for the commands that must not import pydantic.
    whitespace: Whitespace = "single_line"
    key_order: KeyOrder = "required"
    max_queue: PositiveInt = Field(
        _ENGINE_DEFAULTS.max_queue, description="maximum queued sequences; further requests get a 429"
    )
    drain_seconds: PositiveInt = Field(
        10, description="timeout for open requests to finish after SIGTERM or Ctrl-C"
    )
    no_request_log: bool = Field(False, description="disable the log line for each request")

    def to_engine_config(self) -> EngineConfig:
        return replace(super().to_engine_config(), max_queue=self.max_queue)

    def to_json_style(self) -> JsonStyle:
        return JsonStyle(self.whitespace, self.key_order)

    def get_api_keys(self) -> list[str]:
        return [key.get_secret_value() for key in (*self.api_key, *self.api_keys)]
