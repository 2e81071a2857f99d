"""The input items of the Responses API, and their conversion to messages."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from server.api.fields.content import Content, join_text_parts
from server.api.parsing import WireModel, require_field
from server.api.protocols.responses.tools import qualify_tool_name
from server.chat.generation_spec import Message, ToolCall


class InputItem(WireModel):
    """One class for all item types: a union's errors would name paths that are not in the body."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def to_record(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    def to_message(self, param: str) -> Message:
        if self.type == "message":
            role = require_field(self.role, f"{param}.role")
            text = join_text_parts(require_field(self.content, f"{param}.content"))
            return Message("system" if role == "developer" else role, text)
        if self.type == "reasoning":
            return Message("assistant", "", reasoning=join_text_parts(self.content or self.summary))
        call_id = require_field(self.call_id, f"{param}.call_id")
        if self.type.endswith("_output"):
            return Message(
                "tool", join_text_parts(require_field(self.output, f"{param}.output")), call_id=call_id
            )
        is_custom = self.type == "custom_tool_call"
        field = "input" if is_custom else "arguments"
        arguments = require_field(getattr(self, field), f"{param}.{field}")
        name = qualify_tool_name(self.namespace, require_field(self.name, f"{param}.name"))
        call = ToolCall(call_id, name, arguments, is_custom)
        return Message("assistant", "", tool_calls=(call,))


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """Merges an assistant's reasoning, text and tool call items into one message, as templates expect."""
    turns: list[list[Message]] = []
    has_text = False  # the last turn
    for message in messages:
        if turns and turns[-1][0].role == message.role == "assistant" and not (has_text and message.content):
            turns[-1].append(message)
            has_text |= bool(message.content)
        else:
            turns.append([message])
            has_text = bool(message.content)
    return [
        replace(
            turn[0],
            content="".join(message.content for message in turn),
            tool_calls=tuple(call for message in turn for call in message.tool_calls),
            reasoning="".join(message.reasoning for message in turn),
        )
        for turn in turns
    ]
