"""The protocol-independent request that every route converts its wire model to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from server.constraints.specs import DEFAULT_STYLE, AnyConstraint, JsonStyle, Tool
from server.engine.protocol import Sampling

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call in an earlier turn."""

    id: str
    name: str
    arguments: str  # JSON as the client sent it, or a custom tool's input
    is_custom: bool = False


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()  # an assistant's
    call_id: str | None = None  # the tool call that a tool message is the result of
    reasoning: str = ""  # an assistant's


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The model is shown all of `tools`. A named choice is `required`, one name, and not `parallel`."""

    tools: tuple[Tool, ...]
    mode: Literal["none", "auto", "required"] = "auto"
    allowed_names: tuple[str, ...] | None = None  # the names that may be called; None: all
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    schema: str | None = None  # to show to the model, as JSON
    schema_description: str | None = None
    tool_use: ToolUse | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_reasoning: bool | None = None  # sets the template variable, unless `template_kwargs` does
    max_reasoning_tokens: int | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # overrides `add_generation_prompt`

    @property
    def tools(self) -> tuple[Tool, ...]:
        return self.tool_use.tools if self.tool_use else ()


Prompt = Conversation | str | list[int]


@dataclass(frozen=True, slots=True)
class GenerationSpec:
    prompts: list[Prompt]  # a conversation is always the only prompt
    sampling: Sampling  # as requested; clamped to the model and to each prompt later
    constraint: AnyConstraint | None = None
    choices_per_prompt: int = 1
    json_style: JsonStyle = DEFAULT_STYLE  # for the schemas of the constraint and of the tools
    stop_strings: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()  # each acts as a stop string does
    include_stop: bool = False  # leave the stop string, or the stop token's text, in the text
    ignore_eos: bool = False  # EOS is masked while another token is allowed; stops still apply
    echo: bool = False  # each choice starts with its prompt, with logprobs if they are enabled
    omitted_sampling_fields: frozenset[str] = frozenset()  # `ModelInfo.sampling_defaults` overrides these
    cache_namespace: bytes = b""  # only requests with equal namespaces share the prefix cache
