"""The markup of tool calls and reasoning. `server.chat.formats` infers it from the chat template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from schema_converter import ParameterSyntax, encode_key

CUSTOM_INPUT = "input"  # a custom tool is called as a function with this one string argument

# Placeholders in tool call markup, as noncharacters: a repetition of the tool's name, the id, the index.
NAME_FIELD, ID_FIELD, INDEX_FIELD = "\ufdd0", "\ufdd1", "\ufdd2"


def escape_tool_name(tool_name: str) -> str:
    """Also escapes the placeholders, so that a name is never markup."""
    has_field = not {NAME_FIELD, ID_FIELD, INDEX_FIELD}.isdisjoint(tool_name)
    return json.dumps(tool_name, ensure_ascii=has_field)[1:-1]


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The syntax of a model's tool calls.

    `start_tag name arguments_prefix arguments end_tag`, repeated with `call_separator` instead of
    `start_tag`, and then `terminator`. Of each tuple of alternatives, the history uses the first.
    """

    name: str
    start_tags: tuple[str, ...]
    arguments_prefixes: tuple[str, ...]
    end_tags: tuple[str, ...]
    call_separator: str | None  # None: a turn has one call
    terminator: str = ""
    trigger: str = ""  # the start of a start tag, which commits the output to a tool call
    padding: str = ""  # the whitespace that may precede the start tag
    parameter_syntax: ParameterSyntax | None = None  # None: the arguments are JSON
    sorts_keys: bool = False  # the template sorts keys, so the model never sees their declared order
    markers: tuple[str, ...] = ()  # the parts of the markup that may be added tokens
    unmarked_call_pattern: str | None = None  # matches calls without the trigger, to exclude them from text
    id_length: int | None = None  # the tool call id length that the template requires
    id_template: str = ""  # with `name` and `index`, if the template renders a call's id in place of its name

    @property
    def field_patterns(self) -> dict[str, str]:
        """The regular expressions for the placeholders that the model fills."""
        id_pattern = f"[A-Za-z0-9]{{{self.id_length}}}" if self.id_length else "[A-Za-z0-9_-]{1,64}"
        return {ID_FIELD: id_pattern, INDEX_FIELD: "[0-9]{1,6}"}

    @property
    def call_ends(self) -> list[str]:
        """Each text that follows the arguments starts with one of these."""
        following = [text for text in (self.call_separator, self.terminator) if text]
        return [*self.end_tags] if all(self.end_tags) else following

    def write_calls(self, tool_calls: Sequence[tuple[str, Any, str]]) -> str:
        """Each call is a name, its parsed arguments and its id."""
        parts: list[str] = []
        for index, (name, arguments, call_id) in enumerate(tool_calls):
            fields = {NAME_FIELD: escape_tool_name(name), ID_FIELD: call_id, INDEX_FIELD: str(index)}
            table = str.maketrans(fields)
            start = (self.call_separator or self.start_tags[0]) if index else self.start_tags[0]
            header = (start + NAME_FIELD + self.arguments_prefixes[0]).translate(table)
            parts += header, self._write_arguments(arguments), self.end_tags[0].translate(table)
        return "".join(parts) + self.terminator

    def _write_arguments(self, arguments: Any) -> str:
        syntax = self.parameter_syntax
        if syntax is None or not isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False)
        members = [
            encode_key(key, syntax.value_start[0])
            + (
                syntax.string_start + value + syntax.string_end
                if isinstance(value, str) and syntax.has_raw_strings
                else syntax.value_start + _write_literal(value, syntax) + syntax.value_end
            )
            for key, value in arguments.items()
        ]
        return syntax.key_start + syntax.separator.join(members) if members else ""


def _write_literal(value: Any, syntax: ParameterSyntax) -> str:
    if syntax.literals == "delimited":
        if isinstance(value, str):
            return syntax.string_end + value + syntax.string_end
        if isinstance(value, list):
            return f"[{','.join(_write_literal(item, syntax) for item in value)}]"
        if isinstance(value, dict):
            members = (
                f"{encode_key(key, ':')}:{_write_literal(item, syntax)}" for key, item in value.items()
            )
            return f"{{{','.join(members)}}}"
    elif syntax.has_python_constants and (value is None or isinstance(value, bool)):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """An output is `padding start_tag reasoning end_tag separator content_prefix content content_suffix`."""

    start_tag: str
    end_tag: str  # text, or one token
    separators: tuple[str, ...] = ("\n\n", "\n", "")  # the first match is used
    content_suffix: str = ""  # only after unconstrained content
    is_enabled_by_default: bool = True
    padding: str = ""  # optional whitespace
    content_prefix: str = ""  # the header of the content's channel, even without reasoning. Calls have none.
    markers: tuple[str, ...] = ()  # the parts of the markup that may be added tokens

    @property
    def start_tags(self) -> tuple[str, ...]:
        return (self.start_tag, self.padding + self.start_tag) if self.padding else (self.start_tag,)
