"""The structure of one output, for its grammar and its parser: reasoning, then content or tool calls."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from server.constraints.markup import (
    CUSTOM_INPUT,
    ID_FIELD,
    INDEX_FIELD,
    NAME_FIELD,
    ReasoningFormat,
    ToolCallFormat,
    escape_tool_name,
)
from server.constraints.specs import AnyConstraint, Tool

CUSTOM_START, CUSTOM_END = f'{{"{CUSTOM_INPUT}": "', '"}'
_MODEL_FILLED_FIELD = re.compile(f"[{ID_FIELD}{INDEX_FIELD}]")


class MarkerToken(NamedTuple):
    """A marker that matches only as this token, and not as the text of its name."""

    name: str
    token: int
    has_text: bool = False


@dataclass(frozen=True, slots=True)
class ToolCallSpec:
    format: ToolCallFormat
    tools: tuple[Tool, ...]  # those that may be called, perhaps none
    required: bool
    parallel: bool

    def get_triggers(self) -> list[str]:
        """Returns the strings that commit to a call. Without the format's trigger, they include the name."""
        trigger, padding = self.format.trigger, self.format.padding
        bare = [tag for tag in self.format.start_tags if not (trigger and tag.startswith(trigger))]
        headers = [
            (tag + NAME_FIELD + prefix).replace(NAME_FIELD, escape_tool_name(tool.name))
            for tag in bare
            for tool in self.tools
            for prefix in self.format.arguments_prefixes
        ]
        triggers = [*filter(None, [trigger]), *(_MODEL_FILLED_FIELD.split(header)[0] for header in headers)]
        # A separator after reasoning may consume any part of the padding.
        return [padding[offset:] + trigger for offset in range(len(padding) + 1) for trigger in triggers]


# Indexed by the matched length of the end tag: pairs of a nonzero new matched length and the tokens that lead
# to it. Tokens that complete the end tag lead to its full length.
EndTagTransitions = tuple[tuple[tuple[int, tuple[int, ...]], ...], ...]


@dataclass(frozen=True, slots=True)
class ReasoningSpec:
    format: ReasoningFormat
    is_open: bool  # the prompt has opened it; otherwise the model may
    max_tokens: int | None = None
    end_tag_transitions: EndTagTransitions = ()  # only for a token budget with a multi-token end tag


@dataclass(frozen=True, slots=True)
class OutputFormat:
    constraint: AnyConstraint | None  # None: free text
    tool_calls: ToolCallSpec | None = None
    reasoning: ReasoningSpec | None = None
    marker_tokens: tuple[MarkerToken, ...] = ()

    @property
    def param(self) -> str:
        return self.constraint.param if self.constraint and not self.tool_calls else "tools"

    @property
    def has_markup(self) -> bool:
        return bool(self.tool_calls or self.reasoning)

    @property
    def is_content_unconstrained(self) -> bool:
        return self.constraint is None and not (self.tool_calls and self.tool_calls.required)

    @property
    def content_prefix(self) -> str:
        return self.reasoning.format.content_prefix if self.reasoning else ""

    @property
    def needs_grammar(self) -> bool:
        return bool(
            self.constraint
            or self.tool_calls
            or self.content_prefix
            or (self.reasoning and self.reasoning.max_tokens is not None)
        )

    def split(self, markup: str) -> list[str | MarkerToken]:
        """Splits `markup` into text and marker tokens."""
        by_name = {marker.name: marker for marker in self.marker_tokens}
        pieces = re.split(f"({'|'.join(map(re.escape, by_name))})", markup) if by_name else [markup]
        return [by_name.get(piece, piece) for piece in pieces if piece]
