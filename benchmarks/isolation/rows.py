"""The requests: the largest that each limit allows, alone and multiplied by `n` and prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from server import limits

CONTEXT = 8192
VOCABULARY_SIZE = 49_152
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

_MIB = 2**20
_MAX_PAYLOAD_BYTES = limits.MAX_BODY_BYTES - 2**14
_MAX_PROMPTS_AT_MAX_N = limits.MAX_SEQUENCES // limits.MAX_CHOICES
_LOGPROBS_PER_TOKEN = limits.MAX_TOP_LOGPROBS + 1
_SENTENCE = "The bowline is a knot that forms a fixed loop, and it held 1234 sails. "

Json = dict[str, Any]


@dataclass(frozen=True)
class Row:
    path: str
    build_body: Callable[[], Json]
    expected_status: int = 200
    request_count: int = 1  # sent at the same time
    vary_body: Callable[[int], Json] = lambda index: {}  # fields that differ among those requests
    read_delay_seconds: float = 0  # between the reply's headers and the first read of its body
    headers: dict[str, str] = field(default_factory=dict)


def _make_text(byte_count: int, unit: str = _SENTENCE) -> str:
    return unit * (byte_count // len(unit))


def _make_chat(content: str, message_count: int = 1) -> Json:
    return {"messages": [{"role": "user", "content": content}] * message_count, "max_tokens": 1}


def _make_completion_row(build_fields: Callable[[], Json], **options: Any) -> Row:
    return Row(COMPLETIONS, lambda: {"prompt": "a", "max_tokens": 8} | build_fields(), **options)


def _make_object_schema(key_count: int, is_required: bool, prefix: str = "key") -> Json:
    properties = {f"{prefix}{index}": {"type": "string"} for index in range(key_count)}
    return {"type": "object", "properties": properties, "required": list(properties) * is_required}


def _make_long_stops() -> Json:
    """The output is a run of one letter, which every stop string matches up to its last two characters."""
    run = "a" * (limits.MAX_STOP_CHARACTERS - 2)
    stops = [f"{run}{index:02}" for index in range(limits.MAX_STOP_STRINGS)]
    return {"stop": stops, "regex": "a{1500}b", "max_tokens": 400}


def _make_logprobs(choice_count: int, top_count: int = limits.MAX_TOP_LOGPROBS) -> Json:
    token_count = min(limits.MAX_BUFFERED_LOGPROBS // (top_count + 1) // choice_count, CONTEXT - 100)
    fields = {"n": choice_count, "logprobs": True, "top_logprobs": top_count, "ignore_eos": True}
    return _make_chat("a") | fields | {"max_tokens": token_count}


def _multiply(row: Row, prompt_count: int, choice_count: int) -> Row:
    def build_body() -> Json:
        body = row.build_body()
        return body | {"prompt": [body["prompt"]] * prompt_count, "n": choice_count}

    return replace(row, build_body=build_body)


# Each of these is also sent with the largest `n`, and with the most sequences.
_MULTIPLIED_ROWS = {
    "plain": _make_completion_row(dict),
    "prompt-ids": _make_completion_row(lambda: {"prompt": [1000] * (CONTEXT - 8)}),
    "prompt-text": _make_completion_row(lambda: {"prompt": " international" * (CONTEXT - 8)}),
    "logit-bias": _make_completion_row(lambda: {"logit_bias": dict.fromkeys(range(VOCABULARY_SIZE), 1)}),
    "stop-strings": _make_completion_row(_make_long_stops),
    "top-logprobs": _make_completion_row(lambda: {"logprobs": limits.MAX_TOP_LOGPROBS}),
    "penalties": _make_completion_row(lambda: {"repetition_penalty": 1.1, "frequency_penalty": 0.5}),
    "grammar-literal": _make_completion_row(lambda: {"grammar": f'root ::= "{"a" * 999_000}"'}),
    "optional-properties": _make_completion_row(lambda: {"json_schema": _make_object_schema(3000, False)}),
}

_GRAMMAR_FIELDS: dict[str, Callable[[], Json]] = {
    "grammar-text": lambda: {"grammar": 'root ::= "a" #'.ljust(4_000_000)},
    "grammar-nesting": lambda: {"grammar": f'root ::= {"(" * 200}"a"{")" * 200}'},
    "grammar-symbols": lambda: {"grammar": "root ::= " + "." * 199_000},
    "grammar-count": lambda: {"grammar": 'root ::= "a"{2000000000}'},
    "grammar-token-terminals": lambda: {
        "grammar": "root ::= " + "|".join(f"<[{token}]>" for token in range(100, 356))
    },
    "grammar-left-recursion": lambda: {
        "grammar": "root ::= r0\n"
        + "\n".join(f'r{i} ::= "x" | ' + " | ".join(f'r{j} "{i}"' for j in range(50)) for i in range(50))
    },
    "regex-states": lambda: {"regex": "(?!b)a{19900}"},
    "regex-steps": lambda: {"regex": "(?!b)(a?){400}"},
    "schema-pattern-length": lambda: {
        "json_schema": {"type": "string", "pattern": "^(a{100})*$", "minLength": 19_000}
    },
    "schema-contains": lambda: {
        "json_schema": {"type": "array", "contains": {"const": 1}, "minContains": 4990}
    },
    "schema-alternatives": lambda: {
        "json_schema": {
            "type": "object",
            "allOf": [{"anyOf": [{"required": [f"{i}-{j}"]} for j in range(140)]} for i in range(2)],
        }
    },
    "schema-numbers": lambda: {
        "json_schema": {"type": "integer", "examples": [7] * (_MAX_PAYLOAD_BYTES // 2)}
    },
}

ROWS: dict[str, Row] = {
    **{
        name + suffix: _multiply(row, prompt_count, choice_count)
        for name, row in _MULTIPLIED_ROWS.items()
        for suffix, prompt_count, choice_count in [
            ("", 1, 1),
            ("-n", 1, limits.MAX_CHOICES),
            ("-n-prompts", _MAX_PROMPTS_AT_MAX_N, limits.MAX_CHOICES),
        ]
    },
    **{name: _make_completion_row(build_fields) for name, build_fields in _GRAMMAR_FIELDS.items()},
    "headers": _make_completion_row(dict, headers={"Cookie": "x" * (limits.MAX_HEAD_BYTES - 1000)}),
    "body-string": _make_completion_row(lambda: {"user": _make_text(_MAX_PAYLOAD_BYTES)}),
    "body-escapes": _make_completion_row(lambda: {"user": "\\" * (_MAX_PAYLOAD_BYTES // 2)}),
    "body-integers": _make_completion_row(lambda: {"metadata": [1] * (_MAX_PAYLOAD_BYTES // 2)}),
    "body-floats": _make_completion_row(lambda: {"metadata": [0.5] * (_MAX_PAYLOAD_BYTES // 4)}),
    "body-nodes": _make_completion_row(lambda: {"metadata": [[]] * (limits.MAX_JSON_NODES - 10)}),
    "body-fields": _make_completion_row(
        lambda: {f"max_repetition_tokens_penalty_{index}": 0 for index in range(limits.MAX_FIELDS - 2)}
    ),
    "cache-salt": _make_completion_row(lambda: {"cache_salt": _make_text(_MAX_PAYLOAD_BYTES)}),
    "messages": Row(CHAT, lambda: _make_chat("a", limits.MAX_MESSAGES), 400),
    "prompts-ids": _make_completion_row(lambda: {"prompt": [[5] * (CONTEXT - 32)] * limits.MAX_SEQUENCES}),
    "prompts-text": _make_completion_row(lambda: {"prompt": [" a" * (CONTEXT - 32)] * limits.MAX_SEQUENCES}),
    "too-long-chat-600k": Row(CHAT, lambda: _make_chat(_make_text(600_000)), 400),
    "too-long-chat-4m": Row(CHAT, lambda: _make_chat(_make_text(4 * _MIB)), 400),
    "too-long-unbroken": Row(CHAT, lambda: _make_chat("7" * 600_000), 400),
    "too-long-ids": _make_completion_row(
        lambda: {"prompt": [5] * (_MAX_PAYLOAD_BYTES // 2)}, expected_status=400
    ),
    "tokenize-six": Row("/tokenize", lambda: {"content": _make_text(_MIB)}, request_count=6),
    "tokenize": Row("/tokenize", lambda: {"content": _make_text(_MAX_PAYLOAD_BYTES), "with_pieces": True}),
    "tokenize-unbroken": Row("/tokenize", lambda: {"content": "7" * limits.MAX_UNBROKEN_CHARACTERS}),
    "detokenize": Row("/detokenize", lambda: {"tokens": [1000] * (_MAX_PAYLOAD_BYTES // 5)}),
    "apply-template": Row("/apply-template", lambda: _make_chat(_make_text(60), limits.MAX_MESSAGES)),
    "logprobs-reply": Row(CHAT, lambda: _make_logprobs(limits.MAX_CHOICES)),
    "logprobs-paused-reader": Row(CHAT, lambda: _make_logprobs(16) | {"stream": True}, read_delay_seconds=45),
    "logprobs-responses": Row(
        RESPONSES,
        lambda: {"input": "a", "top_logprobs": limits.MAX_TOP_LOGPROBS, "ignore_eos": True, "stream": True},
    ),
    "logprobs-echo": _make_completion_row(
        lambda: {"prompt": [1000] * (CONTEXT - 8), "echo": True, "logprobs": limits.MAX_TOP_LOGPROBS}
    ),
    "logprobs-echo-n": _make_completion_row(
        lambda: {
            "prompt": [1000]
            * (limits.MAX_BUFFERED_LOGPROBS // _LOGPROBS_PER_TOKEN // limits.MAX_CHOICES - 8),
            "echo": True,
            "logprobs": limits.MAX_TOP_LOGPROBS,
            "n": limits.MAX_CHOICES,
        }
    ),
    "responses-metadata": Row(
        RESPONSES,
        lambda: {"input": "a", "max_tokens": 1, "metadata": dict.fromkeys(range(240_000), "x" * 50)},
    ),
    "optional-properties-pair": _make_completion_row(
        lambda: {"max_tokens": 200, "stream": True},
        request_count=2,
        vary_body=lambda index: {"json_schema": _make_object_schema(3000, False, f"key{index}_")},
    ),
    "finish-in-time": _make_completion_row(
        lambda: {
            "json_schema": _make_object_schema(600, True),
            "finish_in_time": True,
            "n": 32,
            "max_tokens": 4500,
        }
    ),
    "grammar-samples": Row(
        "/v1/grammars/sample",
        lambda: {"grammar": f'root ::= "{"a" * 1000}"{{4}}', "count": limits.MAX_SAMPLES},
    ),
}
