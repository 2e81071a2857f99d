"""POST /v1/chat/completions"""

import json
from typing import Any, Literal

from pydantic import Field, field_validator

from server import limits
from server.api.fields.content import Content, join_text_parts
from server.api.fields.tools import (
    ToolChoiceOrMode,
    ToolDefinition,
    ToolFields,
    ToolType,
    get_auto_tool_choice,
)
from server.api.parsing import Json, WireModel, require_field
from server.api.requests import ConversationRequest
from server.api.response_writer import ChoicesWriter
from server.chat.generation_spec import Message, Role, ToolCall, ToolUse
from server.chat.output.deltas import Delta, ToolCallDelta, Usage
from server.errors import RequestError

_ROLES: dict[str, Role] = {
    "system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool",
    "function": "tool",
}  # fmt: skip


class FunctionCall(WireModel):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _serialize_arguments(cls, arguments: Any) -> Any:
        """Histories written for transformers' templates contain a mapping here."""
        return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


class CustomCall(WireModel):
    name: str
    input: str


class EarlierCall(WireModel):
    id: str = ""
    type: ToolType = "function"
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def to_tool_call(self, param: str) -> ToolCall:
        if self.type == "custom":
            custom = require_field(self.custom, f"{param}.custom")
            return ToolCall(self.id, custom.name, custom.input, is_custom=True)
        function = require_field(self.function, f"{param}.function")
        return ToolCall(self.id, function.name, function.arguments)


class ChatMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    tool_calls: list[EarlierCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    reasoning_content: str = ""
    reasoning: str = ""

    def to_message(self, param: str) -> Message:
        role = _ROLES[self.role]
        if role in ("system", "user"):
            require_field(self.content, f"{param}.content")
        tool_calls = [
            call.to_tool_call(f"{param}.tool_calls[{index}]") for index, call in enumerate(self.tool_calls)
        ]
        # A legacy `function_call` has no id. Its result is matched by function name.
        if legacy := self.function_call:
            tool_calls.append(ToolCall(legacy.name, legacy.name, legacy.arguments))
        if tool_calls and role != "assistant":
            raise RequestError(f"`{param}` has tool calls, but its role is not `assistant`.", param)
        call_id = self.name if self.role == "function" else self.tool_call_id
        reasoning = self.reasoning_content or self.reasoning
        return Message(role, join_text_parts(self.content), self.name, tuple(tool_calls), call_id, reasoning)


class ChatRequest(ToolFields, ConversationRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    functions: list[ToolDefinition] = Field([], fail_fast=True, description="The older form of `tools`.")
    function_call: ToolChoiceOrMode = Field(default_factory=get_auto_tool_choice)

    def to_tool_use(self) -> ToolUse | None:
        if not self.functions:
            if self.function_call.type not in ("none", "auto"):
                raise RequestError("`function_call` needs `functions`.", "function_call")
            return super().to_tool_use()
        if self.tools:
            raise RequestError("Set `tools` or `functions`, not both.", "functions")
        tools = [function.to_function(f"functions[{index}]") for index, function in enumerate(self.functions)]
        return self.function_call.to_tool_use(tools, parallel=False, param="function_call")

    def get_renamed_fields(self) -> dict[str, str]:
        legacy = {"tools": "functions", "tool_choice": "function_call"} if self.functions else {}
        return super().get_renamed_fields() | legacy

    def _build_messages(self) -> list[Message]:
        return [message.to_message(f"messages[{index}]") for index, message in enumerate(self.messages)]

    def _get_top_logprob_count(self) -> int | None:
        if self.logprobs or self.explain:
            return self.top_logprobs
        if self.top_logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return None


class ChatWriter(ChoicesWriter[ChatRequest]):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def encode_stream_start(self, choice_count: int, usage: Usage) -> str:
        role_delta = {"role": "assistant", "content": "", "refusal": None}
        return "".join(self._encode_delta_chunk(index, role_delta) for index in range(choice_count))

    def encode_stream_delta(self, delta: Delta) -> list[str]:
        wire_deltas: list[Json] = [_build_reasoning_fields(delta)] if delta.reasoning else []
        if delta.text:
            wire_deltas.append({"content": delta.text})
        wire_deltas += map(self._build_tool_call_delta, delta.tool_calls)
        if delta.logprob_entries and not wire_deltas:
            wire_deltas.append({"content": ""})
        chunks = "".join(
            self._encode_delta_chunk(delta.index, wire_delta, None if index else self._build_logprobs(delta))
            for index, wire_delta in enumerate(wire_deltas)
        )
        if delta.finish_reason:
            chunks += self._encode_chunk(
                {"index": delta.index, "delta": {}, "logprobs": None, **self._build_finish_fields(delta)}
            )
        return [chunks]

    def _encode_delta_chunk(self, index: int, wire_delta: Json, logprobs: Json | None = None) -> str:
        return self._encode_chunk(
            {"index": index, "delta": wire_delta, "logprobs": logprobs, "finish_reason": None}
        )

    def _build_tool_call_delta(self, call: ToolCallDelta) -> Json:
        # The id and name are sent once: some clients concatenate repeated values.
        fields = _build_tool_call(call) if call.is_new else _build_arguments(call, {})
        if self.request.functions:
            return {"function_call": fields["function"]}
        return {"tool_calls": [{"index": call.index, **fields}]}

    def _build_choice(self, delta: Delta) -> Json:
        content = delta.text or (None if delta.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if delta.reasoning:
            message |= _build_reasoning_fields(delta)
        if delta.tool_calls and self.request.functions:
            message["function_call"] = _build_tool_call(delta.tool_calls[0])["function"]
        elif delta.tool_calls:
            message["tool_calls"] = [_build_tool_call(call) for call in delta.tool_calls]
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._build_logprobs(delta),
            **self._build_finish_fields(delta),
        }

    def _build_finish_fields(self, delta: Delta) -> Json:
        is_legacy_call = delta.finish_reason == "tool_calls" and self.request.functions
        return {
            "finish_reason": "function_call" if is_legacy_call else delta.finish_reason,
            **self._build_steered_field(delta),
        }

    def _build_logprobs(self, delta: Delta) -> Json | None:
        if not self._with_logprobs:
            return None
        return {"content": self._build_logprob_entries(delta.logprob_entries), "refusal": None}


def _build_reasoning_fields(delta: Delta) -> Json:
    """vLLM's clients read `reasoning`, and other clients read `reasoning_content`."""
    return {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}


def _build_tool_call(call: ToolCallDelta) -> Json:
    return {
        "id": call.id,
        "type": "custom" if call.is_custom else "function",
        **_build_arguments(call, {"name": call.name}),
    }


def _build_arguments(call: ToolCallDelta, fields: Json) -> Json:
    if call.is_custom:
        return {"custom": fields | {"input": call.arguments}}
    return {"function": fields | {"arguments": call.arguments}}
