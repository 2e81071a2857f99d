"""The tool types that only the Responses API has: namespaces and hosted tools.

The model sees a namespace's tools as ordinary ones with qualified names. It does not see hosted tools.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from server.api.fields.tools import Mode, ToolChoice, ToolDefinition, WireTool, coerce_mode_to_object
from server.api.parsing import Json, WireModel, make_field_error, require_field
from server.chat.generation_spec import ToolUse
from server.constraints.specs import Tool

# OpenAI defines these tools, so a request has no schema for them. Any other unknown type may be a typo.
_HOSTED_TOOL_TYPE = re.compile(
    r"(apply_patch|clock|code_interpreter|computer|file_search|image_generation|local_shell|mcp"
    r"|programmatic_tool_calling|shell|tool_search|video_read|web_search)(_\w+)?"
)


def qualify_tool_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _is_hosted(fields: Any) -> bool:
    tool_type = fields.get("type") if isinstance(fields, dict) else None
    return isinstance(tool_type, str) and bool(_HOSTED_TOOL_TYPE.fullmatch(tool_type))


def _replace_hosted_tool(fields: Any) -> Any:
    """None keeps the indices of the other tools, for their errors."""
    return None if _is_hosted(fields) else fields


class NamespaceOrTool(WireTool):
    type: Literal["function", "custom", "namespace"] = "function"  # type: ignore[assignment]
    tools: list[WireTool] = Field([], fail_fast=True, description="The tools of a namespace.")
    namespace: str | None = Field(None, description="In `tool_choice`, the namespace of the tool.")

    @property
    def definition(self) -> ToolDefinition:
        return self if self.is_namespace else super().definition

    @property
    def is_namespace(self) -> bool:
        return self.type == "namespace"

    def iter_tools(self, param: str) -> Iterator[Tool]:
        if not self.is_namespace:
            yield self.to_tool(param)
            return
        namespace = require_field(self.name, f"{param}.name")
        for index, member in enumerate(self.tools):
            tool = member.to_tool(f"{param}.tools[{index}]")
            description = tool.description
            if index == 0 and self.description:  # once, since it can be long
                summary = f"The {qualify_tool_name(namespace, '*')} tools: {self.description}"
                description = f"{description}\n\n{summary}" if description else summary
            yield replace(tool, name=qualify_tool_name(namespace, tool.name), description=description)

    def to_flat_json(self) -> Json:
        if not self.is_namespace:
            return super().to_flat_json()
        tools = [tool.to_flat_json() for tool in self.tools]
        return {"type": self.type, "name": self.name, "description": self.description or "", "tools": tools}


DeclaredTool = Annotated[NamespaceOrTool | None, BeforeValidator(_replace_hosted_tool)]


def _read_tool_choice(value: Any) -> Any:
    if _is_hosted(value):
        reason = f"`{value['type']}` is a hosted tool, which this server cannot run"
        raise make_field_error("tool_choice.type", reason, "unsupported_parameter")
    return coerce_mode_to_object(value)


class ResponsesToolChoice(ToolChoice):
    namespace: str | None = None
    tools: list[DeclaredTool] = Field(default=[], fail_fast=True)  # type: ignore[assignment]


class ResponsesToolFields(WireModel):
    tools: list[DeclaredTool] = Field([], fail_fast=True)
    tool_choice: Annotated[
        ResponsesToolChoice,
        BeforeValidator(_read_tool_choice, json_schema_input_type=Mode | ResponsesToolChoice),
    ] = Field(default_factory=lambda: ResponsesToolChoice(type="auto"))
    parallel_tool_calls: bool = True

    @cached_property
    def namespaced_tools(self) -> dict[str, tuple[str, str]]:
        """Maps each qualified name to its namespace and its own name."""
        return {
            qualify_tool_name(tool.name, name): (tool.name, name)
            for tool in self.tools
            if tool and tool.is_namespace and tool.name
            for member in tool.tools
            if (name := member.definition.name)
        }

    def to_tool_use(self) -> ToolUse | None:
        tools = tuple(
            tool
            for index, declared in enumerate(self.tools)
            if declared
            for tool in declared.iter_tools(f"tools[{index}]")
        )
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if choice.type == "allowed_tools" and not choice.allowed_tools:
            return ToolUse(tools, choice.mode, tuple(self._iter_allowed_names()), parallel)
        tool_use = choice.to_tool_use(list(tools), parallel, "tool_choice")
        if tool_use and tool_use.allowed_names and choice.type != "allowed_tools":
            name = self._resolve_name(choice.namespace, tool_use.allowed_names[0])
            return replace(tool_use, allowed_names=(name,))
        return tool_use

    def _iter_allowed_names(self) -> Iterator[str]:
        listed_namespaces = set()
        for index, tool in enumerate(self.tool_choice.tools):
            param = f"tool_choice.tools[{index}]"
            if tool is None:
                continue
            if not tool.is_namespace:
                yield self._resolve_name(tool.namespace, tool.to_name(param))
                continue
            namespace = require_field(tool.name, f"{param}.name")
            if not tool.tools:
                listed_namespaces.add(namespace)
            for member_index, member in enumerate(tool.tools):
                yield qualify_tool_name(namespace, member.to_name(f"{param}.tools[{member_index}]"))
        for name, (namespace, _) in self.namespaced_tools.items():
            if namespace in listed_namespaces:
                yield name
        # `server.chat` rejects these as unknown tools.
        yield from listed_namespaces - {namespace for namespace, _ in self.namespaced_tools.values()}

    def _resolve_name(self, namespace: str | None, name: str) -> str:
        """Without `namespace`, `name` selects a top-level tool, or else the only tool with that name."""
        if namespace or name not in self._qualified_names:
            return qualify_tool_name(namespace, name)
        qualified_name, *others = self._qualified_names[name]
        if others:
            raise make_field_error("tool_choice", f"several namespaces have a tool `{name}`; set `namespace`")
        return qualified_name

    @cached_property
    def _qualified_names(self) -> dict[str, list[str]]:
        """Maps each name that only namespaces define to its qualified names."""
        top_level_names = {tool.definition.name for tool in self.tools if tool and not tool.is_namespace}
        names: dict[str, list[str]] = {}
        for qualified_name, (_, name) in self.namespaced_tools.items():
            if name not in top_level_names:
                names.setdefault(name, []).append(qualified_name)
        return names
