"""Parses JSON of any legal size without holding the GIL for long."""

import json
import json.scanner
import re
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from pydantic_core import from_json

from server import limits
from server.errors import RequestError

_MAX_NESTING = 200  # the limit of `from_json`
_BATCH_SIZE = 2**16  # values that are parsed in one call, which holds the GIL
_SCAN_BYTES = 2**18
_ESCAPE_BYTES = len(r"\u0000")
_HIGH_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89abAB]")
_SURROGATE_ESCAPES = re.compile(rb"\\u[dD](?:[89abAB]..\\u[dD][c-fC-F]|(?P<unpaired>[89a-fA-F]))")


def read_json(text: bytes, param: str | None = None) -> Any:
    """`param` is the field whose string holds this JSON, if it is not the body."""
    subject = f"`{param}`" if param else "The body"
    try:
        if len(text) <= 2 * _BATCH_SIZE:
            return from_json(text, allow_inf_nan=False)
        structure = _scan_structure(text)
        if structure.node_count > limits.MAX_JSON_NODES:
            raise RequestError(
                f"{subject} has more than {limits.MAX_JSON_NODES} objects, arrays and strings.", param
            )
        if max(structure.comma_count, structure.node_count) <= _BATCH_SIZE:
            return from_json(text, allow_inf_nan=False)
        return _parse_preemptibly(text, structure)
    except ValueError as error:
        raise RequestError(f"{subject} is not valid JSON: {error}.", param, "invalid_json") from None


@dataclass(slots=True)
class _Structure:
    node_count: int = 0  # objects, arrays and strings
    comma_count: int = 0  # outside strings
    max_depth: int = 0
    has_unpaired_surrogate: bool = False


def _scan_structure(text: bytes) -> _Structure:
    """Builds no values, and works in blocks so that its memory and GIL time are bounded."""
    structure = _Structure()
    start = quote_count = depth = 0
    while start < len(text):
        # `start` is never inside an escape, so escaped backslashes pair up as in the full text.
        block = text[start : start + _SCAN_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if start + len(block) < len(text):
            block = block[: _find_block_end(block)]
        codes = np.frombuffer(block, np.uint8)
        quotes = codes == ord('"')
        syntax = codes[np.logical_xor.accumulate(quotes) == quote_count % 2]
        openings = (syntax == ord("[")) | (syntax == ord("{"))
        closings = (syntax == ord("]")) | (syntax == ord("}"))
        depths = depth + np.cumsum(np.where(openings[openings | closings], 1, -1))
        structure.node_count += int(np.count_nonzero(openings))
        structure.comma_count += int(np.count_nonzero(syntax == ord(",")))
        structure.max_depth = int(depths.max(initial=structure.max_depth))
        structure.has_unpaired_surrogate |= any(_SURROGATE_ESCAPES.findall(block))
        depth = int(depths[-1]) if len(depths) else depth
        start, quote_count = start + len(block), quote_count + int(np.count_nonzero(quotes))
    structure.node_count += quote_count // 2
    return structure


def _find_block_end(block: bytes) -> int:
    """An offset near the end of `block` that divides no escape and no surrogate pair."""
    end = block.rfind(b"\\", -_ESCAPE_BYTES)
    if end < 0:
        return len(block)
    follows_high_surrogate = _HIGH_SURROGATE_ESCAPE.match(block, end - _ESCAPE_BYTES)
    return end - _ESCAPE_BYTES if follows_high_surrogate else end


def _parse_preemptibly(text: bytes, structure: _Structure) -> Any:
    """Equivalent to `from_json`, but runs Python code for each value, so other threads can take the GIL."""
    if structure.max_depth > _MAX_NESTING:
        raise ValueError(f"it nests deeper than {_MAX_NESTING} levels")
    if structure.has_unpaired_surrogate:
        raise ValueError("a string has an unpaired surrogate escape")

    def reject_constant(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a JSON value")

    decoder: Any = json.JSONDecoder(
        parse_int=lambda digits: int(digits),
        parse_float=lambda digits: float(digits),
        parse_constant=reject_constant,
    )
    if structure.node_count > _BATCH_SIZE:  # the C scanner has no hook for strings or arrays
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text.decode())
