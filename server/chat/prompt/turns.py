"""Converts messages and tools to chat template input, with the caller's text escaped.

Data that the template would drop or reject is written into the text of a turn that it renders.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from server.chat.formats.inference import TemplateFormats
from server.chat.formats.reasoning_inference import add_reasoning
from server.chat.generation_spec import Message, ToolCall
from server.chat.prompt.instructions import format_tool_result
from server.chat.prompt.special_tokens import SpecialTokenEscaper
from server.constraints.markup import CUSTOM_INPUT
from server.constraints.specs import Tool

Turn = dict[str, Any]


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """The parts of a conversation that a template renders."""

    tool_calls: bool = False
    parallel_tool_calls: bool = False
    text_with_tool_calls: bool = False
    text_with_reasoning: bool = False  # both in one message with tool calls
    results: bool = False
    first_system: bool = True
    later_system: bool = True
    system_unless_user_is_last: bool = True


def describe_tool(tool: Tool) -> dict[str, Any]:
    """Some templates fail on a function without a description or properties."""
    parameters: Any = {"type": "object", "properties": {}}
    if tool.is_custom:
        text = {"type": "string"} | ({} if tool.pattern is None else {"pattern": tool.pattern})
        parameters |= {"properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    elif tool.parameters is not None:
        parameters = json.loads(tool.parameters, object_hook=_normalize_empty_keywords)
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _normalize_empty_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Some clients serialize an empty `required` or `properties` as null or `[]`, which breaks templates."""
    if schema.get("type") == "object":
        if "required" in schema and not schema["required"]:
            schema["required"] = []
        if "properties" in schema and not schema["properties"]:
            schema["properties"] = {}
    return schema


def simplify_parameters(schema: Any) -> Any:
    """Gives each subschema one scalar `type` and a `description`, for templates that fail without them."""
    schema = schema if isinstance(schema, dict) else {}
    names = schema.get("type")
    if not isinstance(names, list):
        branches = [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ()), schema]
        names = [branch.get("type") for branch in reversed(branches) if isinstance(branch, dict)]
    default = "object" if "properties" in schema or "$ref" in schema else "string"
    json_type = next((name for name in names if isinstance(name, str) and name != "null"), default)
    simplified = {"description": ""} | schema | {"type": json_type}
    if json_type == "object":
        properties = schema.get("properties") or {}
        simplified["properties"] = {key: simplify_parameters(value) for key, value in properties.items()}
        if not isinstance(simplified.pop("additionalProperties", True), bool):
            simplified["additionalProperties"] = simplify_parameters(schema["additionalProperties"])
    elif json_type == "array":
        simplified["items"] = simplify_parameters(schema.get("items"))
    return simplified


class TurnWriter:
    def __init__(
        self, escaper: SpecialTokenEscaper, formats: TemplateFormats, capabilities: TemplateCapabilities
    ) -> None:
        self._escaper = escaper
        self._formats = formats
        self._capabilities = capabilities

    def write(self, messages: list[Message], instruction: str = "") -> list[Turn]:
        """Prepends the escaped `instruction` to the first user message.

        A system message would replace the template's default one. Before the user's text, the instruction is
        a prefix that requests share in the KV cache.
        """
        turns: list[Turn] = []
        follows_result = False
        messages = _sort_tool_results(messages)
        if id_template := self._formats.calls.id_template:
            messages = _replace_call_ids(messages, id_template)
        if self._formats.calls.call_separator is None:
            messages = _serialize_tool_calls(messages)
        for message in messages:
            turn = self._build_turn(message)
            if follows_result and turn["role"] == "user":  # some templates require that roles alternate
                turns[-1]["content"] += f"\n\n{turn['content']}"
            else:
                turns.append(turn)
            follows_result = message.role == "tool" and turn["role"] == "user"
        if instruction:
            first = next((turn for turn in turns if turn["role"] == "user"), None)
            if first:
                first["content"] = f"{instruction}\n\n{first['content']}"
            else:
                index = next((n for n, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
                turns.insert(index, {"role": "user", "content": instruction})
        return self._relocate_system_messages(turns)

    def _build_turn(self, message: Message) -> Turn:
        content = self._escaper.escape_text(message.content, is_assistant=message.role == "assistant")
        name = message.name and self._escaper.escape_text(message.name)
        if message.role == "tool" and not self._capabilities.results:
            return {"role": "user", "content": format_tool_result(name, content)}
        turn: Turn = {"role": message.role, "content": content} | ({"name": name} if name else {})
        if message.role == "tool":
            turn["tool_call_id"] = self._format_call_id(message.call_id or "")
        reasoning, capabilities = self._escaper.escape_text(message.reasoning or ""), self._capabilities
        if message.tool_calls:
            renders_either = capabilities.text_with_tool_calls and not capabilities.text_with_reasoning
            if reasoning and content and renders_either:
                reasoning, turn["content"] = f"{reasoning}\n\n{content}", ""
            self._add_tool_calls(turn, message.tool_calls)
        return add_reasoning(turn, self._formats.reasoning.field, reasoning) if reasoning else turn

    def _add_tool_calls(self, turn: Turn, tool_calls: tuple[ToolCall, ...]) -> None:
        capabilities = self._capabilities
        names = [self._escaper.escape_text(call.name) for call in tool_calls]
        values = [self._escaper.escape_json(_parse_arguments(call)) for call in tool_calls]
        if (
            capabilities.tool_calls
            and (capabilities.parallel_tool_calls or len(tool_calls) == 1)
            and (capabilities.text_with_tool_calls or not turn["content"].strip())
        ):
            if self._formats.arguments_as_text:
                values = [json.dumps(value, ensure_ascii=False) for value in values]
            turn["tool_calls"] = [
                {
                    "id": self._format_call_id(call.id),
                    "type": "function",
                    "function": {"name": name, "arguments": value},
                }
                for call, name, value in zip(tool_calls, names, values, strict=True)
            ]
        else:
            call_ids = [self._format_call_id(call.id) for call in tool_calls]
            rendered = self._formats.calls.write_calls(list(zip(names, values, call_ids, strict=True)))
            turn["content"] = f"{turn['content']}\n{rendered}" if turn["content"] else rendered

    def _format_call_id(self, call_id: str) -> str:
        length = self._formats.calls.id_length
        if length and not (len(call_id) == length and call_id.isascii() and call_id.isalnum()):
            return hashlib.sha256(call_id.encode()).hexdigest()[:length]
        return self._escaper.escape_text(call_id)

    def _relocate_system_messages(self, turns: list[Turn]) -> list[Turn]:
        capabilities = self._capabilities
        instructions = [turn["content"] for turn in turns if turn["role"] == "system"]
        if not instructions:
            return turns
        supports_system = capabilities.first_system and (
            capabilities.system_unless_user_is_last or turns[-1]["role"] == "user"
        )
        if supports_system and capabilities.later_system:
            return turns
        text = "\n\n".join(instructions)
        turns = [turn for turn in turns if turn["role"] != "system"]
        if supports_system:
            return [{"role": "system", "content": text}, *turns]
        if turns and turns[0]["role"] == "user":
            return [turns[0] | {"content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]
        return [{"role": "user", "content": text}, *turns]


def _parse_arguments(call: ToolCall) -> Any:
    """Templates expect an object. Truncated arguments are passed as a string."""
    if call.is_custom:
        return {CUSTOM_INPUT: call.arguments}
    try:
        return from_json(call.arguments.strip() or "{}")
    except ValueError:
        return call.arguments


def _replace_call_ids(messages: list[Message], id_template: str) -> list[Message]:
    replaced: list[Message] = []
    call_ids: dict[str | None, str] = {}
    call_count = 0
    for message in messages:
        tool_calls = []
        for call in message.tool_calls:
            call_ids[call.id] = id_template.format(name=call.name, index=call_count)
            tool_calls.append(replace(call, id=call_ids[call.id]))
            call_count += 1
        call_id = call_ids.get(message.call_id, message.call_id)
        replaced.append(replace(message, tool_calls=tuple(tool_calls), call_id=call_id))
    return replaced


def _serialize_tool_calls(messages: list[Message]) -> list[Message]:
    """For a format with one call in a turn: each call gets its own message, followed by its result."""
    serialized: list[Message] = []
    pending: list[ToolCall] = []
    for message in messages:
        if message.role != "tool" or (serialized[-1:] and serialized[-1].role == "tool"):
            count = 1 if message.role == "tool" else len(pending)
            serialized += [Message("assistant", "", tool_calls=(call,)) for call in pending[:count]]
            del pending[:count]
        serialized.append(replace(message, tool_calls=message.tool_calls[:1]))
        pending += message.tool_calls[1:]
    return serialized + [Message("assistant", "", tool_calls=(call,)) for call in pending]


def _sort_tool_results(messages: list[Message]) -> list[Message]:
    """Most templates omit call ids, so only its position and tool name associate a result with its call."""
    ordered: list[Message] = []
    tool_calls: dict[str | None, tuple[int, str | None]] = {}
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            indexed = [(tool_calls.get(result.call_id, (len(ordered), None)), result) for result in group]
            indexed.sort(key=lambda pair: pair[0][0])
            ordered += [replace(result, name=result.name or name) for (_, name), result in indexed]
            continue
        for message in group:
            tool_calls.update((call.id, (index, call.name)) for index, call in enumerate(message.tool_calls))
            ordered.append(message)
    return ordered
