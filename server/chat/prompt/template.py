"""Renders a conversation with the model's chat template."""

import inspect
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from server.chat.formats.builtin import (
    GENERIC,
    REASONING_VARIABLES,
)
from server.chat.formats.inference import TemplateFormats, apply_template
from server.chat.formats.output_start import OutputStart
from server.chat.generation_spec import Conversation, Message
from server.chat.prompt.examples import build_example_turns
from server.chat.prompt.instructions import (
    NO_TOOL_CALLS_RESPONSE,
    append_schema_reminder,
    format_schema_instruction,
    format_tools_instruction,
)
from server.chat.prompt.probing import detect_capabilities
from server.chat.prompt.special_tokens import SpecialTokenEscaper
from server.chat.prompt.turns import (
    TemplateCapabilities,
    Turn,
    TurnWriter,
    describe_tool,
    simplify_parameters,
)
from server.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        source: str,
        formats: TemplateFormats,
        escaper: SpecialTokenEscaper,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._escaper = escaper
        self.formats = formats
        self.call_format, self._reasoning_format = formats.calls, formats.reasoning.format
        # These are arguments of the renderer, or the template's view of the conversation and the model.
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"},
            *tokenizer.special_tokens_map,
            *("messages", "conversations", "self"),
        }
        self._capabilities = detect_capabilities(self._probe, formats)

    def render(self, conversation: Conversation) -> tuple[str, OutputStart]:
        """Special token strings from the caller contain an escape marker in the result."""
        variables = self._build_variables(conversation)
        if conversation.continue_final_message:
            text, start = self._render_before_prefill(conversation, variables)
            text += self._escape_prefill(conversation, start)
        else:
            text = self._render(conversation, variables)
            start = self._detect_output_start(variables, text)
        return self._escaper.remove_unused_escapes(text), start

    def _render_before_prefill(
        self, conversation: Conversation, variables: dict[str, Any]
    ) -> tuple[str, OutputStart]:
        """The template never sees the prefill: many strip or rearrange it, and the grammar needs it exact."""
        *history, final = conversation.messages
        reasoning_format = self._reasoning_format
        opens_reasoning = reasoning_format and (
            final.reasoning or final.content.lstrip().startswith(reasoning_format.start_tag)
        )
        has_reasoning = opens_reasoning or (reasoning_format and reasoning_format.end_tag in final.content)
        if history and final.role == "assistant" and (has_reasoning or not final.content):
            variables = variables | {"add_generation_prompt": True, "continue_final_message": False}
            if opens_reasoning:
                variables |= dict.fromkeys(REASONING_VARIABLES, True)
            text = self._render(replace(conversation, messages=history), variables)
            start = self._detect_output_start(variables, text)
            return text, replace(start, prefill=_join_prefill(final, start))
        placeholder = replace(final, content=self._escaper.escape_marker, reasoning="")
        text = self._render(replace(conversation, messages=[*history, placeholder]), variables)
        text = text.removesuffix(placeholder.content)
        if reasoning_format and text.rstrip().endswith(
            reasoning_format.start_tag
        ):  # the template opens reasoning even here
            text += reasoning_format.end_tag + reasoning_format.separators[0]
        return text, OutputStart(self.call_format, prefill=final.content)

    def _escape_prefill(self, conversation: Conversation, start: OutputStart) -> str:
        """The markers that this output may use remain special tokens."""
        if conversation.messages[-1].role != "assistant":
            return self._escaper.escape_text(start.prefill)
        markers = [*self.call_format.markers] if conversation.tools else []
        if start.reasoning_format:
            markers += start.reasoning_format.markers
        pieces = re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", start.prefill)
        return "".join(
            piece if piece in markers else self._escaper.escape_text(piece, is_assistant=True)
            for piece in pieces
        )

    def _build_variables(self, conversation: Conversation) -> dict[str, Any]:
        if reserved := self._reserved & conversation.template_kwargs.keys():
            raise RequestError(
                f"`chat_template_kwargs` may not set `{min(reserved)}`.", "chat_template_kwargs"
            )
        if conversation.continue_final_message and conversation.messages[-1].tool_calls:
            raise RequestError("A message with tool calls cannot be continued.", "continue_final_message")
        # Sets every known variable name, whichever one the caller used.
        flags = [*map(conversation.template_kwargs.get, REASONING_VARIABLES), conversation.enable_reasoning]
        is_enabled = next((value for value in flags if isinstance(value, bool)), None)
        reasoning_variables = {} if is_enabled is None else dict.fromkeys(REASONING_VARIABLES, is_enabled)
        return reasoning_variables | {
            **self._escaper.escape_json(dict(conversation.template_kwargs)),
            "add_generation_prompt": conversation.add_generation_prompt
            and not conversation.continue_final_message,
            "continue_final_message": conversation.continue_final_message,
        }

    def _render(self, conversation: Conversation, variables: dict[str, Any]) -> str:
        messages, tools, schema = conversation.messages, conversation.tools, conversation.schema
        functions = [self._escaper.escape_json(describe_tool(tool)) for tool in tools]
        instruction = (
            ""
            if schema is None
            else self._escaper.escape_text(
                format_schema_instruction(schema, conversation.schema_description, bool(tools))
            )
        )
        has_calls = any(message.tool_calls or message.role == "tool" for message in messages)
        if self.call_format is not GENERIC and (tools or has_calls):
            writer = TurnWriter(self._escaper, self.formats, self._capabilities)
            turns = writer.write(messages, instruction)
            with suppress(RequestError):
                if text := self._render_with_native_tools(turns, functions, variables):
                    return text
                if self._capabilities.tool_calls:  # the template renders calls, but does not list tools
                    turns = self._build_turns_with_text_tools(writer, conversation, functions, instruction)
                    return self._apply_template(turns, None, variables)
        capabilities = replace(self._capabilities, tool_calls=False, results=False)
        writer = TurnWriter(self._escaper, self.formats, capabilities)
        turns = self._build_turns_with_text_tools(writer, conversation, functions, instruction)
        return self._apply_template(turns, None, variables)

    def _render_with_native_tools(
        self, turns: list[Turn], functions: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str | None:
        """Returns None if the template omits the tools. Raises RequestError if it rejects the input."""
        # The escape marker, which is removed later, distinguishes a tool's definition from a mention of it.
        listed = [
            function | {"name": function["name"] + self._escaper.escape_marker} for function in functions[:1]
        ]
        tools: list[Any] = [{"type": "function", "function": function} for function in listed + functions[1:]]
        try:
            text = self._apply_template(turns, tools or None, variables)
        except RequestError:
            if not tools:
                raise
            for tool in tools:
                function = tool["function"]
                with suppress(AttributeError, TypeError):  # the converter reports an invalid schema
                    tool["function"] = function | {"parameters": simplify_parameters(function["parameters"])}
            text = self._apply_template(turns, tools, variables)
        return text if not listed or listed[0]["name"] in text else None

    def _build_turns_with_text_tools(
        self,
        writer: TurnWriter,
        conversation: Conversation,
        functions: list[dict[str, Any]],
        instruction: str,
    ) -> list[Turn]:
        tool_use = conversation.tool_use
        if tool_use is None or not functions:
            return writer.write(conversation.messages, instruction)
        if tool_use.mode == "none":  # in one message, a small model would repeat the tool list
            preamble = [
                {"role": "user", "content": format_tools_instruction(functions)},
                {"role": "assistant", "content": NO_TOOL_CALLS_RESPONSE},
            ]
        else:
            preamble = writer.write(build_example_turns(tool_use, has_schema=conversation.schema is not None))
            instruction = (
                f"{format_tools_instruction(functions)}\n\n{instruction}"
                if instruction
                else format_tools_instruction(functions)
            )
        turns = writer.write(conversation.messages, instruction)
        if conversation.schema is not None and conversation.messages[-1].role == "tool":
            turns[-1]["content"] = append_schema_reminder(
                turns[-1]["content"], conversation.schema, self._escaper.escape_text
            )
        start = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        return [*turns[:start], *preamble, *turns[start:]]

    def _detect_output_start(self, variables: dict[str, Any], text: str) -> OutputStart:
        reasoning_format, is_enabled = self._reasoning_format, variables.get(REASONING_VARIABLES[0])
        if reasoning_format is None or not (is_enabled or reasoning_format.is_enabled_by_default):
            return OutputStart(self.call_format)
        is_open = text.rstrip().endswith(reasoning_format.start_tag)
        if text.rstrip().endswith(reasoning_format.end_tag):
            return OutputStart(self.call_format)
        return OutputStart(self.call_format, reasoning_format, is_open, is_disabled=is_enabled is False)

    def _apply_template(self, turns: list[Turn], tools: list[Any] | None, variables: dict[str, Any]) -> str:
        try:
            return apply_template(self._tokenizer, self._source, turns, tools, variables)
        except Exception as error:  # a template can raise any exception
            if tools is None and isinstance(error, TypeError):  # it may iterate over `tools` unconditionally
                return self._apply_template(turns, [], variables)
            reason = self._escaper.unescape_text(str(error))
            raise RequestError(
                f"The model's chat template rejected the messages: {reason}", "messages"
            ) from error

    def _probe(self, messages: list[Message], tools: list[Any] | None) -> str:
        capabilities = TemplateCapabilities(
            tool_calls=True,
            parallel_tool_calls=True,
            text_with_tool_calls=True,
            text_with_reasoning=True,
            results=True,
        )
        try:
            turns = TurnWriter(self._escaper, self.formats, capabilities).write(messages)
            return self._apply_template(turns, tools, {"add_generation_prompt": True})
        except RequestError:
            return ""


def _join_prefill(message: Message, start: OutputStart) -> str:
    """The reasoning and content of `message`, as the model would write them from `start`."""
    reasoning_format, content = start.reasoning_format, message.content
    if reasoning_format is None:
        return content
    if content.lstrip().startswith(reasoning_format.start_tag):
        content = content.lstrip()
        return (
            content.removeprefix(reasoning_format.start_tag).lstrip("\n")
            if start.is_in_reasoning
            else content
        )
    if not message.reasoning:
        return content and reasoning_format.content_prefix + content
    reasoning = (
        message.reasoning if start.is_in_reasoning else f"{reasoning_format.start_tag}\n{message.reasoning}"
    )
    return (
        f"{reasoning}\n{reasoning_format.end_tag}{reasoning_format.separators[0]}{reasoning_format.content_prefix}{content}"
        if content
        else reasoning
    )
