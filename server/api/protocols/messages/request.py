"""The body of POST /v1/messages."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from server import limits
from server.api.fields.constraints import ResponseFormat
from server.api.fields.content import Content, join_text_parts
from server.api.fields.reasoning import Effort
from server.api.fields.sampling import StopStrings
from server.api.fields.schemas import serialize_schema
from server.api.parsing import ClosedModel, WireModel, make_field_error, require_field
from server.api.protocols.messages.blocks import BlockMessage, convert_messages
from server.api.requests import ConversationRequest
from server.chat.generation_spec import Conversation, GenerationSpec, Message, ToolUse
from server.constraints.specs import AnyConstraint, Tool

_HOSTED_TOOL_TYPE = re.compile(r"\w+_\d{8}|(tool_search_tool|mcp_toolset)\w*")
# Claude Code starts `system` with this. It differs between requests, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *+\w++=[^;\n]*+;)*+\s*")


class MessagesTool(WireModel):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether Anthropic defines the tool, so that the request has no schema for it."""
        return bool(_HOSTED_TOOL_TYPE.fullmatch(self.type))

    def to_tool(self, param: str) -> Tool:
        if self.type != "custom":
            raise make_field_error(f"{param}.type", "a tool with an `input_schema` has the type `custom`")
        name = require_field(self.name, f"{param}.name")
        param += ".input_schema"
        schema = serialize_schema(require_field(self.input_schema, param), param)
        return Tool(name, param, self.description, schema)


class MessagesToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(WireModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = Field("summarized", description="`omitted` leaves the text of thinking blocks empty.")


class OutputConfig(ClosedModel):
    format: ResponseFormat | None = None
    effort: Effort | None = None
    task_budget: Any = Field(default=None, description="Without effect.")


class MessagesRequest(ConversationRequest):
    min_token_limit = 0
    unsupported_here = ("compaction", "container", "mcp_servers", "thread")

    messages: list[BlockMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Content | None = None
    tools: list[MessagesTool] = Field([], fail_fast=True)
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = Field(None, description="The older `output_config.format`.")
    stop_sequences: StopStrings = Field([])
    speed: str | None = Field(None, description="Without effect.")
    # A message has one choice and no logprobs.
    n: Literal[1] = 1
    n_cmpl: Literal[1] = 1
    n_probs: Literal[0] = 0
    top_logprobs: Literal[0] = 0
    explain: Literal[False] = False

    def to_spec(self, tenant: str = "") -> GenerationSpec:
        stop_strings = self.stop_sequences or self.stop
        if self.stop and self.stop != stop_strings:
            raise make_field_error("stop", "it is an alias of `stop_sequences`, and their values differ")
        return replace(super().to_spec(tenant), stop_strings=tuple(filter(None, stop_strings)))

    def to_conversation(self, constraint: AnyConstraint | None) -> Conversation:
        conversation = super().to_conversation(constraint)
        has_prefill = self.messages[-1].role == "assistant"
        return replace(conversation, continue_final_message=True) if has_prefill else conversation

    def to_tool_use(self) -> ToolUse | None:
        tools = tuple(
            tool.to_tool(f"tools[{index}]") for index, tool in enumerate(self.tools) if not tool.is_hosted
        )
        choice = self.tool_choice or MessagesToolChoice(type="auto")
        if choice.type == "tool":
            name = require_field(choice.name, "tool_choice.name")
            if any(tool.name == name and tool.is_hosted for tool in self.tools):
                reason = f"`{name}` is a hosted tool, which this server cannot run"
                raise make_field_error("tool_choice.name", reason, "unsupported_parameter")
            return ToolUse(tools, "required", (name,), parallel=False)
        parallel = not choice.disable_parallel_tool_use
        if choice.type == "any":
            return ToolUse(tools, "required", None, parallel)
        return ToolUse(tools, choice.type, None, parallel) if tools else None

    def is_reasoning_enabled(self) -> bool:
        """Reasoning is opt-in: clients that omit `thinking` read the text from the first block."""
        if self.thinking:
            return self.thinking.type != "disabled"
        return bool(super().is_reasoning_enabled())

    def get_reasoning_budget(self) -> int | None:
        budget = self.thinking.budget_tokens if self.thinking else None
        return super().get_reasoning_budget() if budget is None else budget

    def get_template_kwargs(self) -> dict[str, Any]:
        effort = self.output_config.effort
        return ({"reasoning_effort": effort} if effort else {}) | super().get_template_kwargs()

    def _iter_formats(self) -> Iterator[tuple[str, ResponseFormat]]:
        if self.output_config.format:
            yield "output_config.format", self.output_config.format
        if self.output_format:
            yield "output_format", self.output_format
        yield from super()._iter_formats()

    def _build_messages(self) -> list[Message]:
        system = _BILLING_HEADER.sub("", join_text_parts(self.system), count=1)
        messages = list(convert_messages(self.messages))
        return [Message("system", system), *messages] if system else messages
