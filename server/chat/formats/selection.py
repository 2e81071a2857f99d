"""Resolves a request's tools, reasoning and triggers to one model's formats and tokens."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

from grammar_engine.tokenizers import TokenTable
from server.chat.formats.output_start import OutputStart
from server.chat.generation_spec import Conversation, ToolUse
from server.constraints.markup import ToolCallFormat
from server.constraints.output_format import (
    EndTagTransitions,
    MarkerToken,
    OutputFormat,
    ReasoningSpec,
    ToolCallSpec,
)
from server.constraints.prefill import Prefill
from server.constraints.specs import AnyConstraint, Constraint, LazyGrammar, Trigger
from server.errors import RequestError


class OutputFormatSelector:
    """Thread-safe."""

    def __init__(self, table: TokenTable, eos_tokens: tuple[int, ...]) -> None:
        self._token_bytes = table.token_bytes
        self._added_tokens = table.added_tokens
        self._eos_tokens = eos_tokens
        self._end_tag_transitions: dict[str, EndTagTransitions] = {}

    def select_text_format(self, constraint: AnyConstraint | None) -> OutputFormat:
        if isinstance(constraint, LazyGrammar):
            triggers = tuple(
                self._resolve_trigger(trigger, constraint.param) for trigger in constraint.triggers
            )
            constraint = replace(constraint, triggers=triggers)
        return OutputFormat(constraint)

    def select_chat_format(
        self, constraint: AnyConstraint | None, conversation: Conversation, start: OutputStart
    ) -> OutputFormat:
        tool_calls = _select_tool_calls(conversation.tool_use, start.call_format, constraint)
        tokens = self._get_special_markers(*start.call_format.markers) if tool_calls else []
        reasoning = _select_reasoning(start, conversation.max_reasoning_tokens, constraint)
        if reasoning:
            end_tag = reasoning.format.end_tag
            tokens += self._get_special_markers(*reasoning.format.markers)
            if reasoning.max_tokens is not None and end_tag not in self._added_tokens:
                reasoning = replace(reasoning, end_tag_transitions=self._get_end_tag_transitions(end_tag))
            elif reasoning.max_tokens is not None and self._token_bytes[self._added_tokens[end_tag]]:
                tokens.append(MarkerToken(end_tag, self._added_tokens[end_tag], has_text=True))
        return OutputFormat(
            self.select_text_format(constraint).constraint,
            tool_calls,
            reasoning,
            tuple(dict.fromkeys(tokens)),
        )

    def build_prefill(
        self, output_format: OutputFormat, conversation: Conversation, start: OutputStart
    ) -> Prefill:
        text = start.prefill
        if not text:
            return Prefill()
        if output_format.reasoning and output_format.reasoning.max_tokens is not None:
            text = _drop_reasoning(text, output_format.reasoning)
        if (
            start.reasoning_format and not output_format.reasoning
        ):  # the caller's grammar may name these as token terminals
            names = start.reasoning_format.markers
            markers = [
                MarkerToken(name, self._added_tokens[name]) for name in names if name in self._added_tokens
            ]
            output_format = replace(output_format, marker_tokens=(*output_format.marker_tokens, *markers))
        pieces = tuple(
            piece.encode() if isinstance(piece, str) else piece.token for piece in output_format.split(text)
        )
        return Prefill(
            text, pieces if output_format.needs_grammar else (), len(conversation.messages[-1].content)
        )

    def _get_special_markers(self, *names: str) -> list[MarkerToken]:
        known = [MarkerToken(name, self._added_tokens[name]) for name in names if name in self._added_tokens]
        return [marker for marker in known if not self._token_bytes[marker.token]]

    @cached_property
    def _token_names(self) -> dict[int, str]:
        return {token: name for name, token in self._added_tokens.items()}

    def _resolve_trigger(self, trigger: Trigger, param: str) -> Trigger:
        """A grammar may match a trigger by token or by text, so the result has both."""
        token = self._added_tokens.get(str(trigger.value)) if trigger.kind == "word" else None
        if trigger.kind == "token":
            token = int(trigger.value)
        if token is None:
            return trigger
        if 0 <= token < len(self._token_bytes) and token not in self._eos_tokens:
            if text := self._token_bytes[token].decode(errors="ignore"):
                return Trigger("word", text, token)
            if token in self._token_names:
                return Trigger("token", self._token_names[token], token)
        raise RequestError(
            f"The token {token} cannot be a trigger: it is an EOS token, or has no text.", param
        )

    def _get_end_tag_transitions(self, end_tag: str) -> EndTagTransitions:
        if end_tag not in self._end_tag_transitions:
            self._end_tag_transitions[end_tag] = _build_end_tag_transitions(
                end_tag.encode(), self._token_bytes
            )
        return self._end_tag_transitions[end_tag]


def _select_reasoning(
    start: OutputStart, max_tokens: int | None, constraint: AnyConstraint | None
) -> ReasoningSpec | None:
    reasoning_format = start.reasoning_format
    if reasoning_format is None:
        return None
    if start.is_disabled and constraint and not (start.is_in_reasoning or reasoning_format.content_prefix):
        return None
    if (
        isinstance(constraint, Constraint)
        and constraint.kind == "gbnf"
        and reasoning_format.end_tag in constraint.source
    ):
        return None  # the caller's grammar defines the reasoning block
    return ReasoningSpec(reasoning_format, start.is_in_reasoning, 0 if start.is_disabled else max_tokens)


def _drop_reasoning(prefill: str, reasoning: ReasoningSpec) -> str:
    """Keeps the tags and what follows them. `reasoning.max_tokens` counts only generated tokens."""
    start_tag = "" if reasoning.is_open else reasoning.format.start_tag
    if not prefill.startswith(start_tag):
        return prefill
    _, end_tag, rest = prefill.partition(reasoning.format.end_tag)
    return start_tag + end_tag + rest


def _select_tool_calls(
    tool_use: ToolUse | None, call_format: ToolCallFormat, constraint: AnyConstraint | None
) -> ToolCallSpec | None:
    if tool_use is None:
        return None
    counts = Counter(tool.name for tool in tool_use.tools)
    for name, count in counts.items():
        if not name:
            raise RequestError("A tool's name is empty.", "tools")
        if count > 1:
            raise RequestError(f"{count} tools have the name {name!r}.", "tools")
    allowed = set(counts if tool_use.allowed_names is None else tool_use.allowed_names)
    if unknown := allowed - counts.keys():
        raise RequestError(f"`tool_choice` names {min(unknown)!r}, which is not in `tools`.", "tool_choice")
    tools = tuple(tool for tool in tool_use.tools if tool.name in allowed and tool_use.mode != "none")
    if tool_use.mode == "required" and not tools:
        raise RequestError("`tool_choice` requires a call, but there is no tool to call.", "tool_choice")
    if not tool_use.tools or (constraint and not tools):
        return None
    return ToolCallSpec(call_format, tools, tool_use.mode == "required", tool_use.parallel)


def _build_end_tag_transitions(end_tag: bytes, token_bytes: list[bytes]) -> EndTagTransitions:
    def get_matched_length(text: bytes) -> int:
        if end_tag in text:
            return len(end_tag)
        return next(length for length in range(len(end_tag) - 1, -1, -1) if text.endswith(end_tag[:length]))

    # No other token can start or continue the end tag.
    candidates = [
        (token, text)
        for token, text in enumerate(token_bytes)
        if text and (end_tag[:1] in text or text in end_tag or end_tag[-1:] in text)
    ]
    transitions = []
    for matched in range(len(end_tag)):
        by_target = defaultdict(list)
        for token, text in candidates:
            if target := get_matched_length(end_tag[:matched] + text):
                by_target[target].append(token)
        transitions.append(tuple((target, tuple(tokens)) for target, tokens in by_target.items()))
    return tuple(transitions)
