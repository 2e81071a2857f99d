"""The content blocks of the Messages API, and their conversion to messages."""

import base64
import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from server.api.fields.content import coerce_to_parts
from server.api.parsing import WireModel, make_field_error, require_field
from server.chat.generation_spec import Message, Role, ToolCall

_SIGNATURE_PREFIX = "gramserve:"
_BLOCK_ROLES = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


def encode_signature(omitted_reasoning: str) -> str:
    """Clients return a thinking block's signature, so it carries the reasoning that the block omits."""
    return _SIGNATURE_PREFIX + base64.b64encode(omitted_reasoning.encode()).decode()


def _decode_signature(signature: str, param: str) -> str:
    if not signature.startswith(_SIGNATURE_PREFIX):  # from another server
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
    except ValueError:
        raise make_field_error(param, "it differs from the signature that the server sent") from None


class ToolResultPart(WireModel):
    type: Literal["text", "tool_reference"]
    text: str | None = None
    tool_name: str | None = None

    def get_text(self, param: str) -> str:
        field = "text" if self.type == "text" else "tool_name"
        return require_field(getattr(self, field), f"{param}.{field}")


class ContentBlock(WireModel):
    """One class for all block types: a union's errors would name paths that are not in the body."""

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Annotated[
        list[ToolResultPart],
        Field(fail_fast=True),
        BeforeValidator(coerce_to_parts, json_schema_input_type=str | list[ToolResultPart]),
    ] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def to_tool_call(self, param: str) -> ToolCall:
        return ToolCall(
            require_field(self.id, f"{param}.id"),
            require_field(self.name, f"{param}.name"),
            json.dumps(require_field(self.input, f"{param}.input"), ensure_ascii=False),
        )

    def to_tool_result(self, param: str) -> Message:
        text = "\n".join(
            part.get_text(f"{param}.content[{index}]") for index, part in enumerate(self.content)
        )
        if self.is_error or self.status == "failed":  # chat templates have no error flag
            text = f"Error: {text}"
        return Message("tool", text, call_id=require_field(self.tool_use_id, f"{param}.tool_use_id"))


class BlockMessage(WireModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[ContentBlock],
        Field(fail_fast=True),
        BeforeValidator(coerce_to_parts, json_schema_input_type=str | list[ContentBlock]),
    ]


def convert_messages(messages: list[BlockMessage]) -> Iterator[Message]:
    """Consecutive messages with the same role are one turn."""
    for role, group in groupby(enumerate(messages), key=lambda pair: pair[1].role):
        blocks = [
            (f"messages[{message_index}].content[{block_index}]", block)
            for message_index, message in group
            for block_index, block in enumerate(message.content)
        ]
        yield from _convert_turn(role, blocks)


def _convert_turn(role: Role, blocks: list[tuple[str, ContentBlock]]) -> list[Message]:
    """`blocks` has each block with its `param`. Tool results precede the turn's text."""
    texts, reasoning, tool_calls, tool_results = [], [], [], []
    for param, block in blocks:
        if (expected_role := _BLOCK_ROLES.get(block.type, role)) != role:
            reason = f"a `{block.type}` block requires the role `{expected_role}`, not `{role}`"
            raise make_field_error(f"{param}.type", reason)
        if block.type == "text":
            texts.append(require_field(block.text, f"{param}.text"))
        elif block.type == "thinking":
            reasoning.append(block.thinking or _decode_signature(block.signature, f"{param}.signature"))
        elif block.type == "tool_use":
            tool_calls.append(block.to_tool_call(param))
        elif block.type == "tool_result":
            tool_results.append(block.to_tool_result(param))
    if tool_results and not any(texts):
        return tool_results
    message = Message(role, "\n".join(texts), tool_calls=tuple(tool_calls), reasoning="\n".join(reasoning))
    return [*tool_results, message]
