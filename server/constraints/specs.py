"""The constraints that a request may specify. All are hashable, so that their grammars can be cached.

Each `param` is the request field that an error is attributed to. A schema is compact JSON with its keys in
the caller's order.
"""

from dataclasses import dataclass
from typing import Any, Literal

Whitespace = Literal["compact", "single_line", "flexible"]
KeyOrder = Literal["required", "any", "declared"]


@dataclass(frozen=True, slots=True)
class JsonStyle:
    """How the JSON of a schema is written: see `schema_to_grammar`. None selects the default."""

    whitespace: Whitespace | None = None
    key_order: KeyOrder | None = None

    def with_defaults(self, defaults: "JsonStyle") -> "JsonStyle":
        return JsonStyle(self.whitespace or defaults.whitespace, self.key_order or defaults.key_order)

    def to_keywords(self) -> dict[str, Any]:
        """The keyword arguments for the schema converter."""
        return {"whitespace": self.whitespace or "flexible", "key_order": self.key_order or "required"}


DEFAULT_STYLE = JsonStyle()


@dataclass(frozen=True, slots=True)
class Constraint:
    """The source of a grammar. A "gbnf" source is read as Lark if `is_lark_grammar` holds for it."""

    kind: Literal["gbnf", "lark", "schema", "regex"]
    source: str
    param: str


@dataclass(frozen=True, slots=True)
class OneOf:
    """Exactly one of the given strings."""

    texts: tuple[str, ...]
    param: str


@dataclass(frozen=True, slots=True)
class Trigger:
    """A token id, a text, or a regular expression for a part of the output or for all of it so far."""

    kind: Literal["token", "word", "pattern", "anchored_pattern"]
    value: int | str
    token: int | None = None  # set by `OutputFormatSelector`, which puts the token's text in `value`


@dataclass(frozen=True, slots=True)
class LazyGrammar:
    """Free text up to the first trigger. From the trigger's start, the text follows the grammar."""

    gbnf: str
    triggers: tuple[Trigger, ...]
    param: str


@dataclass(frozen=True, slots=True)
class AnyText:
    """Free text without `excludes`, and without an end string of the innermost tag around it."""

    excludes: tuple[str, ...] = ()
    max_length: int | None = None  # in characters


@dataclass(frozen=True, slots=True)
class StyledSchema:
    """A schema whose format overrides the request's `JsonStyle`."""

    schema: Constraint
    key_order: KeyOrder | None
    max_whitespace_length: int | None  # of consecutive whitespace characters

    def restrict_style(self, style: JsonStyle) -> JsonStyle:
        whitespace = style.whitespace
        if self.max_whitespace_length is not None and whitespace != "compact":
            whitespace = "single_line" if self.max_whitespace_length else "compact"
        return JsonStyle(whitespace, self.key_order or style.key_order)


@dataclass(frozen=True, slots=True)
class FormatSequence:
    elements: tuple["Format", ...]


@dataclass(frozen=True, slots=True)
class FormatChoice:
    elements: tuple["Format", ...]


@dataclass(frozen=True, slots=True)
class FormatRepetition:
    content: "Format"
    minimum: int
    maximum: int | None  # not 0 if there is a separator
    separator: str = ""


@dataclass(frozen=True, slots=True)
class Tag:
    begin: str
    content: "Format"
    ends: tuple[str, ...]  # alternatives; empty for a rule of `dispatch`, which ends with its content


@dataclass(frozen=True, slots=True)
class StructuralTags:
    """Free text in which every trigger is the start of a complete tag."""

    tags: tuple[Tag, ...]
    triggers: tuple[str, ...]
    param: str
    at_least_one: bool = False  # the text starts with a tag
    stop_after_first: bool = False
    excludes: tuple[str, ...] = ()  # from the free text
    excludes_enclosing_ends: bool = True  # as `AnyText` does


Format = (
    AnyText
    | Constraint
    | FormatChoice
    | FormatRepetition
    | FormatSequence
    | OneOf
    | StructuralTags
    | StyledSchema
    | Tag
)


@dataclass(frozen=True, slots=True)
class ComposedFormat:
    """The `format` of a structural tag."""

    root: Format
    param: str


AnyConstraint = Constraint | OneOf | LazyGrammar | StructuralTags | ComposedFormat


class LarkPattern(str):
    """A custom tool's `pattern` in Lark. It never equals a regular expression, since tools are cache keys."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LarkPattern) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclass(frozen=True, slots=True)
class Tool:
    """A function, whose arguments are a JSON object, or a custom tool, whose input is a text."""

    name: str
    param: str  # of its schema or pattern, such as `tools[2].function.parameters`
    description: str | None = None
    parameters: str | None = None  # a function's schema; None: it takes no arguments
    is_custom: bool = False
    pattern: str | None = None  # a regular expression or `LarkPattern` for a custom tool's input
