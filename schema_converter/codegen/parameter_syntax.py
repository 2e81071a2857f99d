"""Describes an object that is written as a list of named parameters instead of as JSON."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_MARKUP_FIELDS = ("key_start", "separator", "string_start", "string_end", "value_start", "value_end")
_SPACE = r"[ \t\n]*"


@dataclass(frozen=True, slots=True)
class ParameterSyntax:
    """The parameters are `key_start key value (separator key value)*`, or the empty text.

    A value is `string_start text string_end` or `value_start literal value_end`. Both start with the same
    character, which terminates the key.
    """

    key_start: str
    separator: str
    string_start: str
    string_end: str
    value_start: str
    value_end: str
    # "python" adds single quotes to JSON. "delimited" has bare keys, and raw strings between `string_end`s.
    literals: Literal["json", "python", "delimited"] = "json"
    has_python_constants: bool = False  # True, False and None, beside JSON's constants

    @property
    def has_raw_strings(self) -> bool:
        """If not, a string parameter is a literal like any other."""
        return self.string_end != ""

    @property
    def is_ambiguous(self) -> bool:
        """Whether only the schema distinguishes the string `1` from the number."""
        return self.has_raw_strings and self.string_start == self.value_start

    @property
    def string_delimiter(self) -> str:
        """The part of `string_end` that a raw string cannot contain."""
        return self.string_end.rstrip() or self.string_end

    @property
    def markup(self) -> list[str]:
        return [getattr(self, field) for field in _MARKUP_FIELDS]

    def map_markup(self, function: Callable[[str], str]) -> "ParameterSyntax":
        fields: dict[str, Any] = dict(zip(_MARKUP_FIELDS, map(function, self.markup), strict=True))
        return replace(self, **fields)

    def get_literal_patterns(self, types: Collection[str]) -> tuple[str, str]:
        """Regular expressions for the scalars of JSON `types`, and for the prefixes of their containers.

        In an ambiguous syntax, these texts are literals and all others are strings. "" matches nothing.
        """
        constants = [*["true", "false"] * ("boolean" in types), *["null"] * ("null" in types)]
        if self.has_python_constants:
            constants += [PYTHON_CONSTANTS[constant] for constant in constants]
        numbers = [r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"] * ("number" in types)
        containers = [rf"\{{{_SPACE}[\"'}}]"] * ("object" in types)
        if "array" in types:
            containers.append(rf"\[{_SPACE}(?:[\"'{{\[\]0-9-]|[Tt]rue|[Ff]alse|null|None)")
        return "|".join(constants + numbers), "|".join(containers)


def encode_key(key: str, terminator: str) -> str:
    """Returns `key` itself, or its JSON string if a parser could not find the bounds of the bare key."""
    is_bare = key and key.isprintable() and terminator not in key and key[0] not in ' "}])<'
    return key if is_bare else json.dumps(key, ensure_ascii=not key.isprintable())
