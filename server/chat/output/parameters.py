"""Incrementally converts named parameters, which the grammar has validated, to a JSON object."""

import json
import re
from collections.abc import Callable, Collection, Generator, Mapping

import regex

from schema_converter import PYTHON_CONSTANTS, ParameterSyntax

# Each step yields when it needs more input.
type _Step[Result] = Generator[None, None, Result]

_JSON_CONSTANTS = {python: constant for constant, python in PYTHON_CONSTANTS.items()}
_SCALAR = re.compile(r"[-+.0-9A-Za-z]*")
_QUOTED_CHARACTERS = {
    quote: re.compile(
        rf"(?:[^{quote}\\]+|\\[^ux]|\\x\w{{2}}|\\u(?![dD][89abAB])\w{{4}}|\\u\w{{4}}\\u\w{{4}})*", re.ASCII
    )
    for quote in "\"'"
}
_NON_JSON_CHARACTER = re.compile(r'\\.|"')
_JSON_EQUIVALENTS = {'"': '\\"', "\\'": "'", "\\x": "\\u00"}


class ParameterReader:
    """Reads the parameters of one call. The markup in `syntax` has sentinels in place of special tokens."""

    def __init__(
        self,
        syntax: ParameterSyntax,
        call_ends: Collection[str],
        types: Mapping[str | None, Collection[str]],
        is_custom: bool,
    ) -> None:
        """`call_ends` may follow the parameters. For a custom tool, the output is its one string."""
        self._syntax = syntax
        self._call_ends = call_ends
        self._types = types
        self._is_custom = is_custom
        self._output: list[str] = []
        self._steps = self._read_parameters()
        self.buffer = ""  # the unconsumed input
        self.is_done = False

    def feed(self, buffer: str) -> str:
        """`buffer` is the unconsumed input with the new text. Returns the new output."""
        self.buffer = buffer
        self.is_done = next(self._steps, True) is True
        output, self._output = "".join(self._output), []
        return output

    def _emit_json(self, text: str) -> None:
        if not self._is_custom:
            self._output.append(text)

    def _emit_characters(self, text: str) -> None:
        self._output.append(text if self._is_custom else json.dumps(text, ensure_ascii=False)[1:-1])

    def _consume(self, length: int) -> str:
        text, self.buffer = self.buffer[:length], self.buffer[length:]
        return text

    def _peek(self, expected: str) -> _Step[bool]:
        while len(self.buffer) < len(expected) and expected.startswith(self.buffer):
            yield
        return self.buffer.startswith(expected)

    def _skip(self, markup: str) -> _Step[bool]:
        if is_present := (yield from self._peek(markup)):
            self._consume(len(markup))
        return is_present

    def _read_parameters(self) -> _Step[None]:
        syntax = self._syntax
        self._emit_json("{")
        has_member = yield from self._skip(syntax.key_start)
        if not syntax.key_start:
            for call_end in self._call_ends:
                has_member &= not (yield from self._peek(call_end[:1]))
        while has_member:
            key = yield from self._read_key(syntax.value_start[0])
            if (yield from self._is_raw_string(key)):
                yield from self._skip(syntax.string_start)
                yield from self._read_raw_string()
            else:
                yield from self._skip(syntax.value_start)
                yield from self._read_literal()
                yield from self._skip(syntax.value_end)
            if has_member := (yield from self._skip(syntax.separator)):
                self._emit_json(", ")
        self._emit_json("}")

    def _read_key(self, terminator: str) -> _Step[str]:
        """Leaves `terminator` in the buffer."""
        parts: list[str] = []
        if (yield from self._peek('"')):
            yield from self._read_quoted(parts.append)
        else:
            yield from self._read_until(terminator, parts.append)
        key = "".join(parts)
        self._emit_json(f"{json.dumps(key, ensure_ascii=False)}: ")
        return key

    def _is_raw_string(self, key: str) -> _Step[bool]:
        syntax = self._syntax
        if not syntax.has_raw_strings:
            return False
        if not syntax.is_ambiguous:
            if syntax.value_start.startswith(syntax.string_start):
                return not (yield from self._peek(syntax.value_start))
            return (yield from self._peek(syntax.string_start))
        types = self._types.get(key, self._types[None])
        scalars, containers = syntax.get_literal_patterns(types)
        if "string" not in types or not (scalars or containers):
            return "string" in types
        options = [scalars and f"(?:{scalars}){regex.escape(syntax.string_delimiter)}", containers]
        literal = regex.compile(f"{regex.escape(syntax.value_start)}(?:{'|'.join(filter(None, options))})")
        while (match := literal.match(self.buffer, partial=True)) and match.partial:
            yield
        return match is None

    def _read_until(self, delimiter: str, emit: Callable[[str], None]) -> _Step[None]:
        """Leaves `delimiter` in the buffer."""
        while (offset := self.buffer.find(delimiter)) < 0:
            lengths = range(len(delimiter) - 1, -1, -1)
            partial_length = next(length for length in lengths if self.buffer.endswith(delimiter[:length]))
            emit(self._consume(len(self.buffer) - partial_length))
            yield
        emit(self._consume(offset))

    def _read_raw_string(self) -> _Step[None]:
        self._emit_json('"')
        yield from self._read_until(self._syntax.string_delimiter, self._emit_characters)
        yield from self._skip(self._syntax.string_end)
        self._emit_json('"')

    def _read_quoted(self, emit: Callable[[str], None]) -> _Step[None]:
        quote = self._consume(1)
        while True:
            complete = _QUOTED_CHARACTERS[quote].match(self.buffer)
            assert complete
            text = self._consume(complete.end())
            text = _NON_JSON_CHARACTER.sub(lambda match: _JSON_EQUIVALENTS.get(match[0], match[0]), text)
            emit(json.loads(f'"{text}"', strict=False))
            if self.buffer.startswith(quote):
                self._consume(1)
                return
            yield

    def _read_literal(self) -> _Step[None]:
        is_delimited = self._syntax.literals == "delimited"
        brackets: list[str] = []
        previous = ""
        while True:
            while not self.buffer:
                yield
            character = self.buffer[0]
            if is_delimited and brackets[-1:] == ["{"] and previous in ("{", ",") and character != "}":
                yield from self._read_key(":")
                yield from self._skip(":")
                character = ":"
            elif is_delimited and (yield from self._skip(self._syntax.string_end)):
                yield from self._read_raw_string()
                character = '"'
            elif character in "\"'":
                self._emit_json('"')
                yield from self._read_quoted(self._emit_characters)
                self._emit_json('"')
            elif _SCALAR.fullmatch(character):
                while (scalar := _SCALAR.match(self.buffer)) and scalar.end() == len(self.buffer):
                    yield
                assert scalar
                self._emit_json(_JSON_CONSTANTS.get(self._consume(scalar.end()), scalar[0]))
            else:
                if character in "{[":
                    brackets.append(character)
                elif character in "}]":
                    del brackets[-1:]
                self._emit_json(self._consume(1))
            if not brackets:
                return
            previous = character
