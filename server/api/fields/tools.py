"""Tools, and the choice among them.

Chat nests a tool's fields under its type, as in `{"type": "function", "function": {"name": ...}}`, and
responses has them beside `type`. Both are read everywhere.
"""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from server.api.fields.schemas import serialize_schema
from server.api.parsing import ClosedModel, Json, WireModel, make_field_error, require_field
from server.chat.generation_spec import ToolUse
from server.constraints.specs import LarkPattern, Tool
from server.constraints.wrapped_schemas import is_schema_like

Mode = Literal["none", "auto", "required"]
ToolType = Literal["function", "custom"]


class InputGrammar(ClosedModel):
    syntax: Literal["regex", "lark"] | None = None
    definition: str | None = None


class InputFormat(InputGrammar):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    def get_pattern(self, param: str) -> tuple[str | None, str]:
        """Returns the regular expression or Lark grammar, if there is one, and its `param`."""
        if self.model_fields_set == {"type"} and self.type == "text":
            return None, param
        grammar, param = (self.grammar, f"{param}.grammar") if self.grammar else (self, param)
        syntax = require_field(grammar.syntax, f"{param}.syntax")
        definition = require_field(grammar.definition, f"{param}.definition")
        return LarkPattern(definition) if syntax == "lark" else definition, f"{param}.definition"


class ToolDefinition(WireModel):
    model_config = ConfigDict(extra="allow")

    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Without effect: every schema is enforced.")
    format: InputFormat | None = None

    def to_function(self, param: str) -> Tool:
        name = require_field(self.name, f"{param}.name")
        if self.parameters is None:  # a schema under another key, such as `input_schema`, would be ignored
            for key, value in (self.model_extra or {}).items():
                if is_schema_like(value) and key not in ("output_schema", "outputSchema"):
                    raise make_field_error(f"{param}.{key}", "a function's schema belongs in `parameters`")
        if self.format and self.format.type != "text":
            raise make_field_error(f"{param}.format", "only a tool of the type `custom` has a `format`")
        param += ".parameters"
        parameters = None if self.parameters is None else serialize_schema(self.parameters, param)
        return Tool(name, param, self.description, parameters)

    def to_custom(self, param: str) -> Tool:
        name = require_field(self.name, f"{param}.name")
        if self.parameters:
            raise make_field_error(
                f"{param}.parameters", "only a tool of the type `function` has `parameters`"
            )
        pattern, param = self.format.get_pattern(f"{param}.format") if self.format else (None, param)
        return Tool(name, param, self.description, is_custom=True, pattern=pattern)


class WireTool(ToolDefinition):
    type: ToolType = "function"
    function: ToolDefinition | None = None
    custom: ToolDefinition | None = None

    @property
    def definition(self) -> ToolDefinition:
        return getattr(self, self.type) or self

    def to_tool(self, param: str) -> Tool:
        if self.definition is not self:
            for name in ("parameters", "format"):
                if getattr(self, name) and getattr(self, name) != getattr(self.definition, name):
                    raise make_field_error(f"{param}.{name}", f"it belongs inside `{self.type}`")
            param += f".{self.type}"
        return (self.definition.to_custom if self.type == "custom" else self.definition.to_function)(param)

    def to_name(self, param: str) -> str:
        return require_field(self.definition.name, f"{param}.name")

    def to_flat_json(self) -> Json:
        """Returns the form that the Responses API echoes."""
        tool = self.definition
        fields = {"type": self.type, "name": tool.name, "description": tool.description}
        if self.type == "function":
            return fields | {"parameters": tool.parameters, "strict": tool.strict}
        pattern = tool.format and tool.format.get_pattern("")[0]
        syntax = "lark" if isinstance(pattern, LarkPattern) else "regex"
        grammar = {"type": "grammar", "syntax": syntax, "definition": pattern}
        return fields | {"format": {"type": "text"} if pattern is None else grammar}


class AllowedTools(WireModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[WireTool] = Field(default=[], fail_fast=True)


class ToolChoice(AllowedTools):
    """A string such as `auto` is parsed as the `type`."""

    type: Literal[Mode, ToolType, "allowed_tools"] = "function"
    name: str | None = None
    function: ToolDefinition | None = None
    custom: ToolDefinition | None = None
    allowed_tools: AllowedTools | None = None

    def to_tool_use(self, tools: list[Tool], parallel: bool, param: str) -> ToolUse | None:
        if self.type == "function" or self.type == "custom":
            return ToolUse(
                tuple(tools), "required", (require_field(self._name, f"{param}.name"),), parallel=False
            )
        if self.type == "allowed_tools":
            allowed, param = (
                (self.allowed_tools, f"{param}.allowed_tools") if self.allowed_tools else (self, param)
            )
            names = [tool.to_name(f"{param}.tools[{index}]") for index, tool in enumerate(allowed.tools)]
            return ToolUse(tuple(tools), allowed.mode, tuple(names), parallel)
        return ToolUse(tuple(tools), self.type, None, parallel) if tools or self.type == "required" else None

    def to_flat_json(self) -> Json | str:
        """Returns the form that the Responses API echoes."""
        if self.type in ("function", "custom"):
            return {"type": self.type, "name": self._name}
        if self.type == "allowed_tools":
            allowed = self.allowed_tools or self
            tools = [{"type": tool.type, "name": tool.definition.name} for tool in allowed.tools if tool]
            return {"type": self.type, "mode": allowed.mode, "tools": tools}
        return self.type

    @property
    def _name(self) -> str | None:
        return (self.function or self.custom or self).name


@cache
def get_auto_tool_choice() -> ToolChoice:
    """A shared instance: pydantic would deep-copy a plain default for each request."""
    return ToolChoice(type="auto")


def coerce_mode_to_object(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value not in ("none", "auto", "required"):
        raise ValueError("Input should be 'none', 'auto', 'required' or an object")
    return {"type": value}


ToolChoiceOrMode = Annotated[
    ToolChoice, BeforeValidator(coerce_mode_to_object, json_schema_input_type=Mode | ToolChoice)
]


class ToolFields(WireModel):
    tools: list[WireTool] = Field(default=[], fail_fast=True)
    tool_choice: ToolChoiceOrMode = Field(default_factory=get_auto_tool_choice)
    parallel_tool_calls: bool = True

    def to_tool_use(self) -> ToolUse | None:
        tools = [tool.to_tool(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        return self.tool_choice.to_tool_use(tools, self.parallel_tool_calls, "tool_choice")
