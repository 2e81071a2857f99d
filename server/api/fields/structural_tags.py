"""Structural tags: the older form with `structures`, and xgrammar's formats under `format`."""

import re
from typing import Any, Literal

from pydantic import Field

from server.api.fields.schemas import serialize_schema
from server.api.parsing import ClosedModel, Json, make_field_error, read_json, require_field
from server.constraints.specs import (
    AnyText,
    ComposedFormat,
    Constraint,
    Format,
    FormatChoice,
    FormatRepetition,
    FormatSequence,
    OneOf,
    StructuralTags,
    StyledSchema,
    Tag,
)
from server.errors import RequestError

MAX_FORMAT_NESTING = 50

_TOKEN_NAME = re.compile(r"<(?!\[)[^>\n]+>")
_BOUNDS_BY_TYPE = {"optional": (0, 1), "plus": (1, None), "star": (0, None)}
_UNSUPPORTED_TYPES = (
    "any_tokens",
    "exclude_token",
    "qwen_xml_parameter",
    "token_dispatch",
    "token_triggered_tags",
)


def _make_unsupported_error(param: str, reason: str) -> RequestError:
    return make_field_error(param, reason, "unsupported_parameter")


def _require_nonempty_strings(strings: list[str], param: str) -> tuple[str, ...]:
    if "" in strings:
        raise make_field_error(f"{param}[{strings.index('')}]", "it must not be empty")
    return tuple(strings)


class _FormatFields(ClosedModel):
    """Nested formats stay JSON until `to_format`, so that an error's `param` has no union tags."""

    type: str

    def to_format(self, param: str, depth: int) -> Format:
        """`depth` is that of the nested formats."""
        raise NotImplementedError


class _ConstString(_FormatFields):
    value: str

    def to_format(self, param: str, depth: int) -> Format:
        return OneOf((self.value,), f"{param}.value")


class _JsonSchema(_FormatFields):
    json_schema: Any
    style: str = "json"
    any_order: bool | None = None
    max_whitespace_cnt: int | None = Field(None, ge=0)
    excludes: list[str] = Field([], fail_fast=True)

    def to_format(self, param: str, depth: int) -> Format:
        if self.style != "json":
            raise _make_unsupported_error(f"{param}.style", "only the style `json` is supported")
        if self.excludes:
            raise _make_unsupported_error(f"{param}.excludes", "a schema cannot exclude substrings")
        param += ".json_schema"
        schema = Constraint("schema", serialize_schema(self.json_schema, param), param)
        if self.any_order is None:
            has_style = self.max_whitespace_cnt is not None
            return StyledSchema(schema, None, self.max_whitespace_cnt) if has_style else schema
        return StyledSchema(schema, "any" if self.any_order else "declared", self.max_whitespace_cnt)


class _AnyText(_FormatFields):
    excludes: list[str] = Field([], fail_fast=True)
    max_tokens: int | None = None
    max_chars: int | None = Field(None, ge=0)

    def to_format(self, param: str, depth: int) -> Format:
        if self.max_tokens is not None:
            raise _make_unsupported_error(f"{param}.max_tokens", "it is not supported; use `max_chars`")
        return AnyText(_require_nonempty_strings(self.excludes, f"{param}.excludes"), self.max_chars)


class _Token(_FormatFields):
    token: Any

    def to_format(self, param: str, depth: int) -> Format:
        param += ".token"
        if type(self.token) is int and 0 <= self.token < 10**9:
            return Constraint("gbnf", f"root ::= <[{self.token}]>", param)
        if isinstance(self.token, str) and _TOKEN_NAME.fullmatch(self.token):
            return Constraint("gbnf", f"root ::= {self.token}", param)
        raise make_field_error(param, "it must be a token id, or a token's name in angle brackets")


class _Grammar(_FormatFields):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"

    def to_format(self, param: str, depth: int) -> Format:
        return Constraint("lark" if self.syntax == "lark" else "gbnf", self.grammar, f"{param}.grammar")


class _Regex(_FormatFields):
    pattern: str

    def to_format(self, param: str, depth: int) -> Format:
        return Constraint("regex", self.pattern, f"{param}.pattern")


class _Combination(_FormatFields):
    elements: list[Any] = Field(min_length=1)

    def to_format(self, param: str, depth: int) -> Format:
        elements = tuple(
            _read_format(element, f"{param}.elements[{index}]", depth)
            for index, element in enumerate(self.elements)
        )
        return FormatChoice(elements) if self.type == "or" else FormatSequence(elements)


class _Quantifier(_FormatFields):
    content: Any

    def get_bounds(self, param: str) -> tuple[int, int | None]:
        return _BOUNDS_BY_TYPE[self.type]

    def to_format(self, param: str, depth: int) -> Format:
        content = _read_format(self.content, f"{param}.content", depth)
        return FormatRepetition(content, *self.get_bounds(param))


class _Repeat(_Quantifier):
    min: int = Field(ge=0)
    max: int = Field(ge=-1)

    def get_bounds(self, param: str) -> tuple[int, int | None]:
        if 0 <= self.max < self.min:
            raise make_field_error(f"{param}.max", f"{self.max} is less than `min` ({self.min})")
        return self.min, None if self.max == -1 else self.max


class _Tag(_FormatFields):
    type: Literal["tag"] = "tag"
    begin: Any
    content: Any
    end: Any

    def to_format(self, param: str, depth: int) -> Format:
        if not isinstance(self.begin, dict):
            return self.to_tag(param, depth)
        begin = _read_token(self.begin, f"{param}.begin")
        return FormatSequence((begin, self.model_copy(update={"begin": ""}).to_tag(param, depth)))

    def to_tag(self, param: str, depth: int) -> Tag:
        if not isinstance(self.begin, str):
            raise make_field_error(f"{param}.begin", "it must be a string")
        content = _read_format(self.content, f"{param}.content", depth)
        if isinstance(self.end, dict):
            return Tag(self.begin, FormatSequence((content, _read_token(self.end, f"{param}.end"))), ("",))
        ends = self.end if isinstance(self.end, list) else [self.end]
        if not ends or not all(isinstance(end, str) for end in ends):
            raise make_field_error(
                f"{param}.end", "it must be a string, a non-empty list of strings or a token"
            )
        return Tag(self.begin, content, tuple(ends))


class _TagList(_FormatFields):
    tags: list[_Tag] = Field(min_length=1, fail_fast=True)
    at_least_one: bool = False
    stop_after_first: bool = False


class _TriggeredTags(_TagList):
    triggers: list[str] = Field(fail_fast=True)
    excludes: list[str] = Field([], fail_fast=True)

    def to_format(self, param: str, depth: int) -> Format:
        return StructuralTags(
            tuple(tag.to_tag(f"{param}.tags[{index}]", depth) for index, tag in enumerate(self.tags)),
            _require_nonempty_strings(self.triggers, f"{param}.triggers"),
            param,
            self.at_least_one,
            self.stop_after_first,
            _require_nonempty_strings(self.excludes, f"{param}.excludes"),
        )


class _TagsWithSeparator(_TagList):
    separator: str

    def to_format(self, param: str, depth: int) -> Format:
        tags = tuple(tag.to_format(f"{param}.tags[{index}]", depth) for index, tag in enumerate(self.tags))
        maximum = 1 if self.stop_after_first else None
        return FormatRepetition(FormatChoice(tags), int(self.at_least_one), maximum, self.separator)


class _Dispatch(_FormatFields):
    rules: list[Any] = Field(min_length=1)
    loop: bool = True
    excludes: list[str] = Field([], fail_fast=True)

    def to_format(self, param: str, depth: int) -> Format:
        tags = []
        for index, rule in enumerate(self.rules):
            match rule:
                case [str(pattern), content] if pattern:
                    tags.append(Tag(pattern, _read_format(content, f"{param}.rules[{index}][1]", depth), ()))
                case _:
                    raise make_field_error(
                        f"{param}.rules[{index}]", "expected a non-empty string and a format"
                    )
        return StructuralTags(
            tuple(tags),
            tuple(tag.begin for tag in tags),
            param,
            stop_after_first=not self.loop,
            excludes=_require_nonempty_strings(self.excludes, f"{param}.excludes"),
            excludes_enclosing_ends=False,
        )


_FIELDS_BY_TYPE: dict[str, type[_FormatFields]] = {
    "any_text": _AnyText,
    "const_string": _ConstString,
    "dispatch": _Dispatch,
    "grammar": _Grammar,
    "json_schema": _JsonSchema,
    "optional": _Quantifier,
    "or": _Combination,
    "plus": _Quantifier,
    "regex": _Regex,
    "repeat": _Repeat,
    "sequence": _Combination,
    "star": _Quantifier,
    "tag": _Tag,
    "tags_with_separator": _TagsWithSeparator,
    "token": _Token,
    "triggered_tags": _TriggeredTags,
}


def _read_format(fields: Any, param: str, depth: int) -> Format:
    if depth >= MAX_FORMAT_NESTING:
        raise make_field_error(param, f"formats are nested more than {MAX_FORMAT_NESTING} deep")
    if not isinstance(fields, dict):
        raise make_field_error(param, "a format is an object")
    format_type = require_field(fields.get("type"), f"{param}.type")
    if format_type in _UNSUPPORTED_TYPES:
        raise _make_unsupported_error(f"{param}.type", f"the format `{format_type}` is not supported")
    if not isinstance(format_type, str) or format_type not in _FIELDS_BY_TYPE:
        raise make_field_error(f"{param}.type", f"it must be one of {', '.join(_FIELDS_BY_TYPE)}")
    return _FIELDS_BY_TYPE[format_type].read(fields, param).to_format(param, depth + 1)


def _read_token(fields: Json, param: str) -> Format:
    if fields.get("type", "token") != "token":
        raise make_field_error(f"{param}.type", "it must be `token`")
    return _Token.read(fields | {"type": "token"}, param).to_format(param, 0)


class TagStructure(ClosedModel):
    begin: str
    json_value: Any = Field(alias="schema")
    end: str

    def to_tag(self, param: str) -> Tag:
        param += ".schema"
        schema = Constraint("schema", serialize_schema(self.json_value, param), param)
        return Tag(self.begin, schema, (self.end,))


class TagFields(ClosedModel):
    structures: list[TagStructure] | None = Field(None, fail_fast=True)
    triggers: list[str] | None = Field(None, fail_fast=True)
    format: Json | None = Field(None, description="One of xgrammar's structural tag formats.")

    def to_tags(self, param: str) -> StructuralTags | ComposedFormat:
        if self.format is None:
            structures = require_field(self.structures, f"{param}.structures")
            tags = [tag.to_tag(f"{param}.structures[{index}]") for index, tag in enumerate(structures)]
            return StructuralTags(
                tuple(tags), tuple(require_field(self.triggers, f"{param}.triggers")), param
            )
        if self.structures or self.triggers:
            raise make_field_error(param, "set `format`, or `structures` and `triggers`, not both")
        return ComposedFormat(_read_format(self.format, f"{param}.format", 0), param)


class _StructuralTag(TagFields):
    type: Literal["structural_tag"] = "structural_tag"


def read_structural_tag(value: Any, param: str) -> StructuralTags | ComposedFormat:
    """vLLM takes it as a string of JSON."""
    fields = read_json(value.encode(), param) if isinstance(value, str) else value
    return _StructuralTag.read(fields, param).to_tags(param)
