"""The state in which a rendered prompt leaves the output."""

from dataclasses import dataclass

from server.constraints.markup import ReasoningFormat, ToolCallFormat


@dataclass(frozen=True, slots=True)
class OutputStart:
    call_format: ToolCallFormat
    reasoning_format: ReasoningFormat | None = None  # None: the output has no reasoning
    is_in_reasoning: bool = False  # the prompt has opened the reasoning block
    is_disabled: bool = False  # the caller disabled reasoning, but the template did not close the block
    prefill: str = ""  # the end of the prompt that belongs to the output; the fields above apply before it
