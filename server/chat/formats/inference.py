"""Derives a chat template's tool call and reasoning formats, and verifies them against the template."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from server.chat.formats.builtin import DESCRIBED_FORMATS, GENERIC, add_unrendered_variants
from server.chat.formats.call_inference import CallRenderer, InferenceError, infer_call_format
from server.chat.formats.probes import CALL_IDS, NAMES, TemplateProber
from server.chat.formats.reasoning_inference import InferredReasoning, infer_reasoning
from server.chat.output.parser import OutputParser, ParserTables
from server.constraints.markup import ToolCallFormat
from server.constraints.output_format import OutputFormat, ToolCallSpec
from server.constraints.specs import Tool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_logger = logging.getLogger(__name__)

_ARGUMENTS = {"count": -1.5, "flag": True, "items": ["a b", {"key": 1}], "number": "12", "text": "x < y"}
_SCHEMA = {"properties": {key: {"type": "string"} for key in ("number", "text")}}


@dataclass(frozen=True, slots=True)
class TemplateFormats:
    calls: ToolCallFormat
    reasoning: InferredReasoning
    arguments_as_text: bool = False  # the template expects a call's arguments as a JSON string

    @property
    def markers(self) -> set[str]:
        return {*self.calls.markers, *(self.reasoning.format.markers if self.reasoning.format else ())}

    def describe(self) -> str:
        """One line for the operator."""
        example = self.calls.write_calls([("f", {"key": "value"}, "a1b2c3d4e")])
        found = self.reasoning.format
        reasoning = f"{found.start_tag.strip()}...{found.end_tag}" if found else "none"
        return f"Tool calls: {self.calls.name}, as {example!r}. Reasoning: {reasoning}"


def apply_template(
    tokenizer: "PreTrainedTokenizerBase",
    source: str,
    turns: list[dict[str, Any]],
    tools: list[Any] | None,
    variables: dict[str, Any],
) -> str:
    if tools:
        variables = variables | {"xml_tools": tools}  # SmolLM3's own name for them
    return str(
        tokenizer.apply_chat_template(turns, tools=tools, chat_template=source, tokenize=False, **variables)
    )


def create_prober(
    tokenizer: "PreTrainedTokenizerBase", source: str, eos_tokens: Collection[int] = ()
) -> TemplateProber:
    added = tokenizer.added_tokens_decoder
    return TemplateProber(
        lambda turns, tools, variables: apply_template(tokenizer, source, turns, tools, variables),
        [token.content for token in added.values()],
        [added[token].content for token in eos_tokens if token in added],
    )


def infer_formats(prober: TemplateProber) -> TemplateFormats:
    reasoning = infer_reasoning(prober)
    renderer = CallRenderer(prober, reasoning.format)
    try:
        if call_format := infer_call_format(renderer):
            _verify_round_trip(renderer, call_format)
            call_format = _add_markers(prober, add_unrendered_variants(call_format))
            return TemplateFormats(call_format, reasoning, renderer.arguments_as_text)
    except InferenceError as error:
        _logger.warning("Using the generic tool call format instead of the chat template's: %s.", error)
        return TemplateFormats(GENERIC, reasoning)
    prompt = prober.render_conversation()
    for signature, call_format in DESCRIBED_FORMATS.items():
        if signature in prompt or (signature in prober.added_tokens and NAMES[0] in prompt):
            return TemplateFormats(_add_markers(prober, call_format), reasoning)
    return TemplateFormats(GENERIC, reasoning)


def _add_markers(prober: TemplateProber, call_format: ToolCallFormat) -> ToolCallFormat:
    syntax = call_format.parameter_syntax
    markers = prober.find_markers(
        *(*call_format.start_tags, *call_format.arguments_prefixes, *call_format.end_tags),
        *(call_format.call_separator or "", call_format.terminator),
        *(syntax.markup if syntax else ()),
    )
    return replace(call_format, markers=markers)


def _verify_round_trip(renderer: CallRenderer, call_format: ToolCallFormat) -> None:
    """Raises InferenceError unless the format writes what the template writes, and parses it."""
    count = 1 if call_format.call_separator is None else 2
    numbers = [{"a": 1, "b": 2}] * count
    written = call_format.write_calls(list(zip(NAMES, numbers, CALL_IDS, strict=False)))
    if _normalize_markup(written) != _normalize_markup(renderer.render_calls(*numbers)):
        raise InferenceError("the inferred format does not reproduce the template's calls")

    tools = tuple(Tool(name, "tools", parameters=json.dumps(_SCHEMA)) for name in NAMES)
    parser = OutputParser(ParserTables(OutputFormat(None, ToolCallSpec(call_format, tools, True, True))))
    arguments = [_ARGUMENTS, {}][:count]
    try:
        parser.feed(renderer.render_calls(*arguments))
        parsed = [(call.name, json.loads(call.arguments)) for call in parser.pop_output()[1]]
    except ValueError:
        parsed = []
    if parsed != list(zip(NAMES, arguments, strict=False)):
        raise InferenceError("parsing the template's calls does not return their arguments")


def _normalize_markup(text: str) -> str:
    """JSON's whitespace and the first call index may differ."""
    return "".join(character for character in text if not character.isspace() and not character.isdigit())
