"""Input, output and diagnostics of the subcommands. Invalid input exits with code 1."""

import re
import sys
import unicodedata
from pathlib import Path
from typing import NoReturn

EXIT_CODE_NOT_A_SENTENCE = 3  # a text does not match the grammar, and there was no other error

_CONTROL_CHARACTERS = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EXCERPT_RADIUS = 50  # characters on each side of the caret


def exit_with_error(message: str) -> NoReturn:
    sys.exit(f"gramserve: {_escape_control_characters(message)}")


def print_warning(message: str) -> None:
    print(f"gramserve: {_escape_control_characters(message)}", file=sys.stderr)


def read_bytes(name: str) -> bytes:
    """Reads a file, or standard input for "-"."""
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        exit_with_error(f"{name}: {error.strerror}")


def read_text(name: str, keep_byte_order_mark: bool = False) -> str:
    """Preserves line endings."""
    try:
        return read_bytes(name).decode("utf-8" if keep_byte_order_mark else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        exit_with_error(f"{name}:{line}: {describe_decode_error(error)}")


def describe_decode_error(error: UnicodeDecodeError) -> str:
    return f"The byte 0x{error.object[error.start]:02X} is not UTF-8. Save the file as UTF-8"


def write_output(text: str) -> None:
    """Writes `text` as UTF-8. On a terminal, control characters are escaped."""
    output = _escape_control_characters(text) if sys.stdout.isatty() else text
    sys.stdout.buffer.write(output.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def format_diagnostic(name: str, text: str, line: int, column: int, message: str) -> str:
    """Returns `name:line:column: message`, the source line, and a caret under `column`."""
    content = text.split("\n")[line - 1].removesuffix("\r").replace("\t", " ")
    start = max(column - 1 - _EXCERPT_RADIUS, 0)
    before = _escape_control_characters("..." * (start > 0) + content[start : column - 1])
    after = _escape_control_characters(content[column - 1 : column + _EXCERPT_RADIUS])
    indent = " " * sum(map(_get_display_width, before))
    return f"{name}:{line}:{column}: {message}\n  {before}{after}\n  {indent}^"


def _get_display_width(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
