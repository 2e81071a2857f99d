"""Incrementally splits the output into reasoning, content and tool calls.

The grammar has validated the text, so the parser only finds the boundaries of each part.
"""

import json
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress

from server.chat.output.deltas import ToolCallDelta
from server.chat.output.parameters import ParameterReader
from server.constraints.markup import NAME_FIELD, ToolCallFormat, escape_tool_name
from server.constraints.output_format import CUSTOM_END, CUSTOM_START, OutputFormat
from server.constraints.parameter_types import find_parameter_types
from server.constraints.specs import Tool

# A marker token is represented by a sentinel: a lone surrogate, which decoded text cannot contain.
_FIRST_SENTINEL = 0xD800

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_COMPLETE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*', re.DOTALL | re.ASCII
)


class _PrefixFreeSet:
    """A set of strings. One that has another as a prefix is redundant, and is dropped."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings: list[str] = []
        for string in sorted(strings):
            if not (self._strings and string.startswith(self._strings[-1])):
                self._strings.append(string)
        self._max_length = max(map(len, self._strings), default=0)
        self._first_character = re.compile(
            "|".join({re.escape(string[0]) for string in self._strings}) or "(?!)"
        )

    def match_prefix(self, text: str) -> str | None:
        index = bisect_right(self._strings, text)
        return self._strings[index - 1] if index and text.startswith(self._strings[index - 1]) else None

    def is_partial_match(self, text: str) -> bool:
        index = bisect_left(self._strings, text)
        return index < len(self._strings) and self._strings[index].startswith(text)

    def find(self, text: str) -> tuple[int, str | None]:
        """Returns the offset of the first match and the match, or the offset of a partial match and None."""
        for first in self._first_character.finditer(text):
            rest = text[first.start() : first.start() + self._max_length]
            if (string := self.match_prefix(rest)) or self.is_partial_match(rest):
                return first.start(), string
        return len(text), None


class ParserTables:
    """The lookup tables for an `OutputFormat`, shared by the parsers of all choices."""

    def __init__(self, output_format: OutputFormat, prefill: str = "") -> None:
        self.output_format = output_format
        self.sentinels = {
            marker.token: chr(_FIRST_SENTINEL + n) for n, marker in enumerate(output_format.marker_tokens)
        }
        self.sentinel_texts = {
            ord(self.sentinels[marker.token]): marker.name if marker.has_text else ""
            for marker in output_format.marker_tokens
        }
        self.prefill = self.encode_markers(prefill)
        reasoning_format = output_format.reasoning.format if output_format.reasoning else None
        self.start_tags = [*map(self.encode_markers, reasoning_format.start_tags if reasoning_format else ())]
        self.content_prefix = self.encode_markers(output_format.content_prefix)
        self.end_tag_set = _PrefixFreeSet(
            [self.encode_markers(reasoning_format.end_tag)] if reasoning_format else []
        )
        self.separators = [*map(self.encode_markers, reasoning_format.separators if reasoning_format else ())]
        self.content_suffix = (
            reasoning_format.content_suffix
            if reasoning_format and output_format.is_content_unconstrained
            else ""
        )
        tool_calls = output_format.tool_calls
        self.tools = {escape_tool_name(tool.name): tool for tool in (tool_calls.tools if tool_calls else ())}
        self.triggers = _PrefixFreeSet(
            map(self.encode_markers, tool_calls.get_triggers() if tool_calls else ())
        )
        self.call_header = re.compile(self._build_header_pattern(tool_calls.format) if tool_calls else "")

    def create_parameter_reader(self, tool: Tool) -> ParameterReader | None:
        """Returns None if the arguments are JSON."""
        assert self.output_format.tool_calls
        call_format = self.output_format.tool_calls.format
        if (syntax := call_format.parameter_syntax) is None:
            return None
        encoded = syntax.map_markup(self.encode_markers)
        call_ends = [*map(self.encode_markers, call_format.call_ends)]
        return ParameterReader(encoded, call_ends, find_parameter_types(tool), tool.is_custom)

    def _build_header_pattern(self, call_format: ToolCallFormat) -> str:
        """Matches the text between the previous call's arguments, if any, and the next call's."""
        fields = str.maketrans({NAME_FIELD: "(?P=name)", **call_format.field_patterns})

        def build_alternation(texts: Iterable[str]) -> str:
            return "|".join(re.escape(self.encode_markers(text)).translate(fields) for text in texts)

        separator, syntax = call_format.call_separator, call_format.parameter_syntax
        starts = [*call_format.start_tags, *(tag + separator for tag in call_format.end_tags if separator)]
        names = "|".join(map(re.escape, sorted(self.tools, key=len, reverse=True))) or "(?!)"
        prefix = build_alternation(call_format.arguments_prefixes)
        if not prefix:  # only the following text shows that the name is complete
            prefix = f"(?={build_alternation([syntax.key_start, *call_format.call_ends] if syntax else '{')})"
        return rf"\s*(?:{build_alternation(starts)})(?P<name>{names})(?:{prefix})"

    def encode_markers(self, markup: str) -> str:
        pieces = self.output_format.split(markup)
        return "".join(piece if isinstance(piece, str) else self.sentinels[piece.token] for piece in pieces)


class OutputParser:
    """A state machine. Each state consumes from the buffer, and returns whether to run the next state."""

    def __init__(self, parser_tables: ParserTables) -> None:
        self._tables = parser_tables
        self._buffer = ""
        self._is_final = False
        self._content = ""
        self._reasoning: list[str] = []
        self._has_reasoning = False
        self._tool_call_deltas: list[ToolCallDelta] = []
        self._current_call: ToolCallDelta | None = None
        self._parameter_reader: ParameterReader | None = None
        self._depth, self._in_string = 0, False
        self.is_in_tool_calls = False
        # Offsets in the parser's input. Those in the prefill are negative.
        self.length = -len(parser_tables.prefill)
        self.content_start = self.content_end = 0

        reasoning = parser_tables.output_format.reasoning
        self.is_in_reasoning = bool(reasoning and reasoning.is_open)
        self._state: Callable[[], bool] = self._start_content
        if reasoning:
            self._state = self._read_reasoning if reasoning.is_open else self._detect_reasoning
        if parser_tables.prefill:
            # Prefilled tool calls are emitted in full, so that their arguments are valid JSON.
            with suppress(json.JSONDecodeError):  # the grammar rejects such a prefill before any output
                self.feed(parser_tables.prefill)

    @property
    def has_pending_output(self) -> bool:
        return bool(self._reasoning or self._tool_call_deltas)

    @property
    def consumed_length(self) -> int:
        return self.length - len(self._buffer)

    def feed(self, text: str) -> str:
        """Returns the new content."""
        self._buffer += text
        self.length += len(text)
        while self._state():
            pass
        content, self._content = self._content, ""
        return content

    def finish(self) -> str:
        """Flushes buffered partial markup as ordinary text."""
        self._is_final = True
        content = self.feed("")
        self._buffer = ""
        return content

    def pop_output(self) -> tuple[str, list[ToolCallDelta]]:
        output = "".join(self._reasoning), self._tool_call_deltas
        self._reasoning, self._tool_call_deltas = [], []
        return output

    def _consume(self, length: int) -> str:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        return text

    def _consume_output(self, length: int) -> str:
        """Like `_consume`, but omits the part that belongs to the prefill, which the caller already has."""
        prefilled_length = max(-self.consumed_length, 0)
        return self._consume(length)[prefilled_length:]

    def _set_state(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _is_partial_markup(self, markup: str) -> bool:
        return not self._is_final and len(self._buffer) < len(markup) and markup.startswith(self._buffer)

    def _skip_markup(self, alternatives: Iterable[str]) -> bool:
        """Consumes the first of `alternatives` that the buffer starts with."""
        return bool(self._consume(len(next(filter(self._buffer.startswith, alternatives), ""))))

    def _find_markup(self, strings: _PrefixFreeSet) -> tuple[int, int, str | None]:
        """Like `find`, preceded by the length of the text before the match without trailing whitespace."""
        offset, string = strings.find(self._buffer)
        if self._is_final and not string:
            return len(self._buffer), len(self._buffer), None
        return len(self._buffer[:offset].rstrip()), offset, string

    def _detect_reasoning(self) -> bool:
        if any(map(self._is_partial_markup, self._tables.start_tags)):
            return False
        if not self._skip_markup(self._tables.start_tags):
            return self._set_state(self._start_content)
        self.is_in_reasoning = True
        return self._set_state(self._read_reasoning)

    def _read_reasoning(self) -> bool:
        if not self._has_reasoning:
            self._buffer = self._buffer.lstrip("\n")
        length, offset, end_tag = self._find_markup(self._tables.end_tag_set)
        if length:
            self._has_reasoning = True
            if text := self._consume_output(length):
                self._reasoning.append(text.translate(self._tables.sentinel_texts))
        if end_tag is None:
            return False
        self._consume(offset - length + len(end_tag))
        self.is_in_reasoning = False
        return self._set_state(self._skip_separator)

    def _skip_separator(self) -> bool:
        if any(map(self._is_partial_markup, self._tables.separators)):
            return False
        self._skip_markup(self._tables.separators)
        return self._set_state(self._start_content)

    def _select_channel(self) -> bool:
        prefix = self._tables.content_prefix
        if len(self._buffer) < len(prefix) and prefix.startswith(self._buffer):
            return False
        if not self._skip_markup([prefix]):
            return bool(self._tables.tools) and not self._is_final and self._start_tool_calls()
        self.content_start = self.content_end = max(self.consumed_length, 0)
        return self._set_state(self._read_content)

    def _start_content(self) -> bool:
        self.content_start = self.content_end = max(self.consumed_length, 0)
        if self._tables.content_prefix:
            return self._set_state(self._select_channel)
        output_format, triggers = self._tables.output_format, self._tables.triggers
        if output_format.is_content_unconstrained:
            return self._set_state(
                self._read_unconstrained_content
                if output_format.tool_calls or self._tables.content_suffix
                else self._read_content
            )
        if output_format.tool_calls and (
            output_format.tool_calls.required or triggers.match_prefix(self._buffer)
        ):
            return self._start_tool_calls()
        if triggers.is_partial_match(self._buffer) and not self._is_final:
            return False
        return self._set_state(self._read_content)

    def _emit_content(self, length: int) -> None:
        text = self._consume_output(length)
        self._content += text.translate(self._tables.sentinel_texts) if self._tables.sentinel_texts else text
        self.content_end += len(text)

    def _read_content(self) -> bool:
        self._emit_content(len(self._buffer))
        return False

    def _read_unconstrained_content(self) -> bool:
        length, offset, trigger = self._find_markup(self._tables.triggers)
        if content_suffix := self._tables.content_suffix:
            text = self._buffer[:length].rstrip()
            start = text.rfind(content_suffix[0])
            is_final = trigger or self._is_final
            if start >= 0 and (
                text[start:] == content_suffix if is_final else content_suffix.startswith(text[start:])
            ):
                length = start
        self._emit_content(length)
        if trigger is None:
            return False
        self._consume(offset - length)
        return self._start_tool_calls()

    def _start_tool_calls(self) -> bool:
        self.is_in_tool_calls = True
        return self._set_state(self._read_call_header)

    def _read_call_header(self) -> bool:
        header = self._tables.call_header.match(self._buffer)
        if header is None:
            return False
        tool = self._tables.tools[header["name"]]
        reader = self._parameter_reader = self._tables.create_parameter_reader(tool)
        input_start = CUSTOM_START if tool.is_custom and not reader else ""
        if not self._buffer.startswith(input_start, header.end()):
            return False
        self._consume(header.end() + len(input_start))
        index = self._current_call.index + 1 if self._current_call else 0
        self._current_call = ToolCallDelta(
            index, f"call_{secrets.token_hex(12)}", tool.name, tool.is_custom, True, ""
        )
        self._tool_call_deltas.append(self._current_call)
        if reader:
            return self._set_state(self._read_parameters)
        return self._set_state(self._read_input if tool.is_custom else self._read_arguments)

    def _emit_arguments(self, text: str) -> None:
        call = self._current_call
        assert call
        if self._tool_call_deltas:
            call.arguments += text
        elif text:
            self._current_call = ToolCallDelta(call.index, call.id, call.name, call.is_custom, False, text)
            self._tool_call_deltas.append(self._current_call)

    def _read_arguments(self) -> bool:
        length = len(self._buffer)
        for match in _JSON_STRUCTURE.finditer(self._buffer):
            if match[0] == "\\":  # the escaped character has not arrived yet
                length -= 1
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    self._emit_arguments(self._consume(match.end()))
                    return self._set_state(self._read_call_header)
        self._emit_arguments(self._consume(length))
        return False

    def _read_parameters(self) -> bool:
        reader = self._parameter_reader
        assert reader
        self._emit_arguments(reader.feed(self._buffer))
        self._buffer = reader.buffer
        return reader.is_done and self._set_state(self._read_call_header)

    def _read_input(self) -> bool:
        complete = _COMPLETE_CHARACTERS.match(self._buffer)
        assert complete
        self._emit_arguments(json.loads(f'"{self._consume(complete.end())}"'))
        if not self._buffer.startswith(CUSTOM_END):
            return False
        self._consume(len(CUSTOM_END))
        return self._set_state(self._read_call_header)
