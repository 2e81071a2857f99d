"""Detects a chat template's capabilities by rendering small conversations."""

from collections.abc import Callable
from typing import Any

from server.chat.formats.builtin import GENERIC
from server.chat.formats.inference import TemplateFormats
from server.chat.generation_spec import Message, Role, ToolCall
from server.chat.prompt.turns import TemplateCapabilities, describe_tool
from server.constraints.specs import Tool

# Renders unmodified messages and tools. Returns "" if the template rejects them.
Probe = Callable[[list[Message], list[Any] | None], str]

_TOOLS = [{"type": "function", "function": describe_tool(Tool("probe", "", "A probe."))}]


def detect_capabilities(probe: Probe, formats: TemplateFormats) -> TemplateCapabilities:
    def renders_roles(*roles: Role) -> bool:
        messages = [Message(role, f"probe-{index}") for index, role in enumerate(roles)]
        text = probe(messages, None) or probe(messages, _TOOLS)
        return all(message.content in text for message in messages)

    def renders_text(part: str, messages: list[Message]) -> bool:
        return formats.calls is not GENERIC and part in probe(messages, _TOOLS)

    return TemplateCapabilities(
        tool_calls=renders_text("argument-0", _build_probe_messages(1)),
        parallel_tool_calls=renders_text("argument-1", _build_probe_messages(2)),
        text_with_tool_calls=renders_text("probe-text", _build_probe_messages(1, "probe-text")),
        text_with_reasoning=renders_text("probe-text", _build_probe_messages(1, "probe-text", "reasoning")),
        results=renders_text("result-0", _build_probe_messages(1)),
        first_system=renders_roles("system", "user"),
        later_system=renders_roles("system", "system", "user", "assistant", "system", "user"),
        system_unless_user_is_last=renders_roles("system", "user", "assistant"),
    )


def _build_probe_messages(count: int, text: str = "", reasoning: str = "") -> list[Message]:
    tool_calls = tuple(ToolCall(f"{n:09}", "probe", f'{{"x": "argument-{n}"}}') for n in range(count))
    results = [Message("tool", f"result-{n}", call_id=call.id) for n, call in enumerate(tool_calls)]
    call_message = Message("assistant", text, tool_calls=tool_calls, reasoning=reasoning)
    return [Message("user", "Call it."), call_message, *results]
