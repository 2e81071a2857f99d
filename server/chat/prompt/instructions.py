"""The instructions that the server adds to a prompt."""

import json
from collections.abc import Callable
from typing import Any

from server.chat.prompt.schema_outline import is_copyable, render_outline

NO_TOOL_CALLS_RESPONSE = "For now, I will answer without calling any."


def format_schema_instruction(schema: str, description: str | None, has_tools: bool) -> str:
    prefix = "Unless you call a function, reply" if has_tools else "Reply"
    value = json.loads(schema)
    if is_copyable(value):
        instruction = f"{prefix} with a JSON {render_outline(value)}"
    else:  # with spaces, which the model then writes too: compact JSON has rarer tokens
        instruction = (
            f"{prefix} with JSON that follows this JSON Schema:\n{json.dumps(value, ensure_ascii=False)}"
        )
    return f"{description}\n{instruction}" if description else instruction


def format_tools_instruction(functions: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    return f"You can call these functions:\n{listed}"


def format_tool_result(tool_name: str | None, result: str) -> str:
    return f"{tool_name or 'The function'} returned:\n{result}"


def append_schema_reminder(result: str, schema: str, escape: Callable[[str], str] = str) -> str:
    """Without this, a small model that is constrained to JSON repeats the same tool call."""
    return f"{result}\n\n{escape(format_schema_instruction(schema, None, has_tools=False))}"
