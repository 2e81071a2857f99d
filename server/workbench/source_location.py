"""Maps a grammar or schema error to its source location."""

import json
import re
from dataclasses import dataclass

from grammar_engine import GbnfError, GrammarError, LarkError, get_line_and_column

_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Diagnostic:
    message: str
    line: int | None = None  # from 1, like the column, which counts characters
    column: int | None = None
    pointer: str | None = None  # into a schema


def locate_error(error: GrammarError, source: str) -> Diagnostic:
    if isinstance(error, GbnfError | LarkError):
        return Diagnostic(error.reason, error.line, error.column)
    pointer = getattr(error, "pointer", None)  # a SchemaError, whose package a GBNF check need not import
    if pointer is None:
        return Diagnostic(str(error))
    source = source.removeprefix("\ufeff")
    try:
        json.loads(source)
        offset = _find_pointer_offset(pointer, source)
    except json.JSONDecodeError as syntax_error:
        return Diagnostic(
            f"the schema is not valid JSON: {syntax_error.msg}", syntax_error.lineno, syntax_error.colno
        )
    except (ValueError, RecursionError):
        return Diagnostic(str(error), pointer=pointer)
    return Diagnostic(str(error), *get_line_and_column(source, offset), pointer)


def _find_pointer_offset(pointer: str, source: str) -> int:
    """Returns the offset of the value at `pointer`, or of its nearest existing ancestor."""
    start = _skip_separators(source, 0)
    for step in pointer.split("/")[1:]:
        member = _find_member_offsets(source, start).get(step.replace("~1", "/").replace("~0", "~"))
        if member is None:
            break
        start = member
    return start


def _find_member_offsets(source: str, start: int) -> dict[str, int]:
    starts: dict[str, int] = {}
    offset = _skip_separators(source, start + 1)
    while source[start] in "[{" and source[offset] not in "]}":
        name = str(len(starts))
        if source[start] == "{":
            name, offset = _DECODER.raw_decode(source, offset)
        starts[name] = offset = _skip_separators(source, offset)
        offset = _skip_separators(source, _DECODER.raw_decode(source, offset)[1])
    return starts


def _skip_separators(source: str, offset: int) -> int:
    match = _SEPARATORS.match(source, offset)
    return match.end() if match else offset
