"""Few-shot examples of tool calls, for a model whose template does not support tools.

Given only a description of the format, small models rarely call a tool, and then never stop calling. So each
example ends as the real exchange must: with text, with JSON, or with another tool call.
"""

import json
from typing import Any, NamedTuple

from server.chat.generation_spec import Message, ToolCall, ToolUse
from server.chat.prompt.instructions import (
    append_schema_reminder,
    format_schema_instruction,
    format_tools_instruction,
)


class _Example(NamedTuple):
    question: str
    tool: str
    description: str
    arguments: dict[str, str]
    result: str
    text_response: str
    json_response: dict[str, str]


_TIME_EXAMPLE = _Example(
    "What time is it in UTC?",
    "get_time",
    "Get the time in a zone.",
    {"zone": "UTC"},
    "09:30",
    "It is 09:30 in UTC.",
    {"zone": "UTC", "time": "09:30"},
)
_BOOK_EXAMPLE = _Example(
    "Do you have Emma?",
    "find_book",
    "Find a book in the library.",
    {"title": "Emma"},
    '{"shelf": "B4"}',
    "Yes, Emma is on shelf B4.",
    {"shelf": "B4"},
)


def build_example_turns(tool_use: ToolUse, has_schema: bool) -> list[Message]:
    is_call_required = tool_use.mode == "required"
    if (
        is_call_required and len(tool_use.allowed_names or tool_use.tools) == 1
    ):  # the model has no choice to make
        return []
    turns: list[Message] = []
    functions: list[dict[str, Any]] = []
    for example in (_TIME_EXAMPLE, _BOOK_EXAMPLE):
        functions.append(_build_function(example.tool, example.description, example.arguments))
        instructions, result, final_message = (
            [format_tools_instruction(functions)],
            example.result,
            Message("assistant", example.text_response),
        )
        if is_call_required:
            instructions = [
                format_tools_instruction(
                    [
                        *functions,
                        _build_function("final_answer", "End with the answer.", example.json_response),
                    ]
                )
            ]
            final_message = _build_call_message("final_answer", example.json_response)
        elif has_schema:
            schema = json.dumps(_build_schema(example.json_response), separators=(",", ":"))
            instructions.append(format_schema_instruction(schema, None, has_tools=True))
            result = append_schema_reminder(result, schema)
            final_message = Message("assistant", json.dumps(example.json_response))
        turns += [
            Message("user", "\n\n".join([*instructions, example.question])),
            _build_call_message(example.tool, example.arguments),
            Message("tool", result, example.tool),
            final_message,
        ]
        if example is _TIME_EXAMPLE and not (is_call_required or has_schema):
            turns += [
                Message("user", f"{instructions[0]}\n\nHi, how are you?"),
                Message("assistant", "Hello! I am well, thank you."),
            ]
    return turns


def _build_schema(value: dict[str, str]) -> dict[str, Any]:
    return {"type": "object", "properties": {key: {"type": "string"} for key in value}, "required": [*value]}


def _build_function(name: str, description: str, arguments: dict[str, str]) -> dict[str, Any]:
    return {"name": name, "description": description, "parameters": _build_schema(arguments)}


def _build_call_message(name: str, arguments: dict[str, str]) -> Message:
    return Message("assistant", "", tool_calls=(ToolCall("", name, json.dumps(arguments)),))
