"""Decides whether an answer is valid under its schema, and whether it is correct."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator

from benchmarks.accuracy.tasks import Case, Json

_IGNORED_IN_STRINGS = re.compile(r"[\s,./\-_*^]")
_CALL_START = re.compile(r'\{\s*"name"\s*:')


class Score(NamedTuple):
    is_valid: bool
    is_correct: bool


def score_message(case: Case, message: Json) -> Score:
    """Scores the `message` of a chat completion."""
    if case.tools is None:
        return score_text(case, message.get("content") or "")
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return _score_calls(case, [(call["name"], _parse_json(call["arguments"])) for call in functions])


def score_text(case: Case, text: str) -> Score:
    """Scores raw model output. An output object must be the whole text; calls may be anywhere in it."""
    if case.output_schema is None:
        return _score_calls(case, _find_calls(text))
    return _score_calls(case, [(case.output_schema["name"], _parse_json(text))])


def _parse_json(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return None


def _find_calls(text: str) -> list[tuple[Any, Any]]:
    """Returns the name and arguments of each call. A malformed call has None for both."""
    calls: list[tuple[Any, Any]] = []
    offset = 0
    while match := _CALL_START.search(text, offset):
        try:
            call, offset = json.JSONDecoder().raw_decode(text, match.start())
        except ValueError:
            return [*calls, (None, None)]
        calls.append((call["name"], call.get("arguments", call.get("parameters"))))
    return calls


def _score_calls(case: Case, calls: list[tuple[Any, Any]]) -> Score:
    if case.output_schema:
        schemas = {case.output_schema["name"]: case.output_schema["schema"]}
    else:
        schemas = {tool["name"]: tool["parameters"] for tool in case.tools or ()}
    is_valid = all(
        isinstance(name, str) and name in schemas and Draft202012Validator(schemas[name]).is_valid(arguments)
        for name, arguments in calls
    )
    return Score(is_valid, is_valid and _match_calls(calls, case.expected))


def _match_calls(calls: list[tuple[Any, Any]], expected: list[Json]) -> bool:
    """Whether `calls` equals `expected` in some order."""
    if not calls or len(calls) != len(expected):
        return len(calls) == len(expected)
    name, arguments = calls[0]
    return any(
        name == candidate["name"]
        and _match_value(arguments, candidate["arguments"])
        and _match_calls(calls[1:], expected[:index] + expected[index + 1 :])
        for index, candidate in enumerate(expected)
    )


def _match_value(actual: Any, expected: Any) -> bool:
    """Each member of an `expected` object lists its correct values."""
    if isinstance(expected, dict):
        options = {key: value if isinstance(value, list) else [value] for key, value in expected.items()}
        return (
            isinstance(actual, dict)
            and all(key in actual or "" in values for key, values in options.items())
            and all(
                any(_match_value(value, option) for option in options.get(key, ()))
                for key, value in actual.items()
            )
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(map(_match_value, actual, expected))
        )
    if isinstance(expected, str):
        return isinstance(actual, str) and _normalize_string(actual) == _normalize_string(expected)
    return isinstance(actual, bool) == isinstance(expected, bool) and actual == expected


def _normalize_string(text: str) -> str:
    return _IGNORED_IN_STRINGS.sub("", text).lower().replace("'", '"')
