"""Encodes responses as JSON. One call of the C encoder holds the GIL, so large values go in batches."""

import io
import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

# ASCII only: some clients split a stream's lines at U+2028 and U+0085 too.
_OPTIONS: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False, "check_circular": False}
_ENCODER = json.JSONEncoder(**_OPTIONS)
_PLACEHOLDER = secrets.token_hex(16)  # never sent, so no request can contain it

BATCH_SIZE = 32  # tokens with logprobs in one call of the encoder
BLOCK_CHARACTERS = 2**16  # a long output yields to the event loop after about this many

to_json = _ENCODER.encode


@dataclass(slots=True)
class EncodedArray:
    """A JSON array whose items are encoded already. As objects they would slow every garbage collection."""

    fragments: list[str] = field(default_factory=list)

    def extend(self, items: list[Any]) -> None:
        if items:
            self.fragments.append("," * bool(self.fragments) + to_json(items)[1:-1])


def map_to_array[T](convert: Callable[[T], Any], items: Sequence[T]) -> list[Any] | EncodedArray:
    """Returns a plain list for up to `BATCH_SIZE` items."""
    if len(items) <= BATCH_SIZE:
        return list(map(convert, items))
    array = EncodedArray()
    for start in range(0, len(items), BATCH_SIZE):
        array.extend(list(map(convert, items[start : start + BATCH_SIZE])))
    return array


def to_json_fragments(value: Any) -> list[str]:
    """Strings that concatenate to the JSON of `value`, which may contain `EncodedArray`s."""
    arrays: list[EncodedArray] = []

    def replace_array(array: EncodedArray) -> str:
        arrays.append(array)
        return _PLACEHOLDER

    first, *rest = json.dumps(value, default=replace_array, **_OPTIONS).split(f'"{_PLACEHOLDER}"')
    fragments = [first]
    for array, suffix in zip(arrays, rest, strict=True):
        fragments += ["[", *array.fragments, "]", suffix]
    return fragments


def join_into_blocks(fragments: Iterable[str]) -> Iterator[str]:
    """Yields at least one block. All but the last have `BLOCK_CHARACTERS` or more."""
    block = ""
    for fragment in fragments:
        if len(block) >= BLOCK_CHARACTERS:
            yield block
            block = ""
        block += fragment
    yield block


def to_json_preemptibly(value: Any, encoder: json.JSONEncoder = _ENCODER) -> str:
    """Uses the Python encoder, which is slower but lets other threads take the GIL."""
    buffer = io.StringIO()
    for fragment in encoder.iterencode(value):
        buffer.write(fragment)
    return buffer.getvalue()
