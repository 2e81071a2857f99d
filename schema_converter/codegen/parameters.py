"""Generates an object as named parameters, and their values as the literals of a `ParameterSyntax`."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from grammar_engine.errors import GrammarError
from grammar_engine.expressions import (
    EMPTY,
    NOTHING,
    Automaton,
    Chars,
    Choice,
    Concat,
    Expr,
    Lexeme,
    Literal,
    NonEmpty,
    Repeat,
    Rule,
    Unordered,
    make_choice,
)
from grammar_engine.regex import ANY_TEXT, regex_to_expression
from grammar_engine.restriction import RestrictionError, exclude_prefix
from schema_converter.caches import shared_cache
from schema_converter.codegen.escapes import QUOTE, encode_expression, encode_string_variants
from schema_converter.codegen.generator import CodeGenerator
from schema_converter.codegen.parameter_syntax import PYTHON_CONSTANTS, ParameterSyntax, encode_key
from schema_converter.codegen.punctuation import STYLES, Elements, Punctuation
from schema_converter.codegen.strings import exclude_texts
from schema_converter.languages import Language, has_lone_surrogate
from schema_converter.normalizer.scalars import build_string_automaton
from schema_converter.type_constraints import (
    ANY_STRING,
    Constants,
    ObjectConstraint,
    Schema,
    StringConstraint,
    TypeConstraint,
)

# Splits markup into text and the expressions of its special tokens.
MarkupSplitter = Callable[[str], list[str | Expr]]
# The JSON types of each key's values. The entry for None applies to all other keys.
ParameterTypes = Mapping[str | None, Collection[str]]

_ANY = r"[\s\S]*"
_ANY_LANGUAGE = Language(ANY_TEXT, ANY_TEXT)
_ROOT_NAME = "\0arguments"  # not printable, so that the names derived from it are not keys
_SINGLE_QUOTED = Lexeme(regex_to_expression(r"""'(?:[^'\\\x00-\x1f]|\\['"\\nrt]|\\x[0-9a-f]{2})*'"""))


class LiteralGenerator(CodeGenerator):
    """Generates the values that are not raw string parameters, at any depth."""

    def __init__(
        self, syntax: ParameterSyntax, split_markup: MarkupSplitter, whitespace: str, key_order: str
    ) -> None:
        self.syntax = syntax
        self.split_markup = split_markup
        punctuation = STYLES[whitespace]
        if syntax.literals == "delimited":
            punctuation = Punctuation(EMPTY, EMPTY, EMPTY)
            punctuation.colon = EMPTY  # a bare key includes it, so that no key is a prefix of another
        super().__init__(punctuation, key_order, {})
        self.declared_keys_only = True

    def generate_markup(self, text: str) -> Expr:
        return Concat([Literal(item) if isinstance(item, str) else item for item in self.split_markup(text)])

    def generate_raw_string(self, constraint: StringConstraint | Constants, excluded: str = "") -> Expr:
        """Matches a string and `string_end`. The string does not match the regular expression `excluded`."""
        delimiter, end = self.syntax.string_delimiter, self.generate_markup(self.syntax.string_end)
        is_text = self.split_markup(delimiter) == [delimiter]
        excluded = "|".join(filter(None, [excluded, _get_delimiter_pattern(delimiter) if is_text else ""]))
        if is_text and isinstance(constraint, StringConstraint):
            rest = self.generate_markup(self.syntax.string_end[len(delimiter) :])
            return _concatenate(_generate_text(constraint, excluded, delimiter), rest)
        return _concatenate(_generate_unquoted(constraint, excluded), end)

    def generate_key(self, name: str) -> Expr:
        if self.syntax.literals == "delimited":
            return Literal(encode_key(name, ":") + ":")
        key = super().generate_key(name)
        if self.syntax.literals == "python" and not self.is_compared and re.fullmatch(r"[\w .-]*", name):
            return Choice([*(key.options if isinstance(key, Choice) else [key]), Literal(f"'{name}'")])
        return key

    def generate_key_variants(self, name: str) -> Expr:
        if self.syntax.literals == "delimited":
            return self.generate_key(name)
        return encode_string_variants(name)

    def generate_extra_key(self, constraint: StringConstraint) -> Expr:
        if self.syntax.literals == "delimited":
            return _generate_text(constraint, _get_invalid_key_pattern(":"), ":")
        return super().generate_extra_key(constraint)

    def _generate_body(self, constraint: TypeConstraint, name: str) -> Expr:
        syntax = self.syntax
        if constraint.json_type == "string" and syntax.literals != "json":
            assert isinstance(constraint, StringConstraint | Constants)
            if syntax.literals == "delimited":
                quote = self.generate_markup(syntax.string_end)
                return _concatenate(quote, self.generate_raw_string(constraint))
            if not self.is_compared:  # equal items must have equal text
                return make_choice([super()._generate_body(constraint, name), _quote_singly(constraint)])
        if (
            constraint.json_type in ("boolean", "null")
            and syntax.has_python_constants
            and not self.is_compared
        ):
            assert isinstance(constraint, Constants)
            texts = [json.dumps(value) for value in constraint.values]
            return make_choice(map(Literal, [*texts, *map(PYTHON_CONSTANTS.__getitem__, texts)]))
        return super()._generate_body(constraint, name)


class _ParameterPunctuation(Punctuation):
    def __init__(self, separator: Expr) -> None:
        super().__init__(EMPTY, EMPTY, EMPTY)
        self.comma, self.colon = separator, EMPTY

    def enclose_elements(self, brackets: str, elements: Elements) -> Expr:
        return elements.non_empty

    def enclose_unordered(self, body: Expr) -> Expr:
        return NOTHING if body is NOTHING else Unordered(body, self.comma)


class ParameterGenerator(CodeGenerator):
    """Generates the top-level object. Its members' values come from a `LiteralGenerator`."""

    def __init__(self, literals: LiteralGenerator, types: ParameterTypes) -> None:
        syntax = self._syntax = literals.syntax
        super().__init__(
            _ParameterPunctuation(literals.generate_markup(syntax.separator)), literals.key_order, {}
        )
        self.solver, self.declared_keys_only = literals.solver, True
        self._literals, self._types = literals, types
        # A key includes its terminator, so that no key is a prefix of another, unless that is a token.
        is_text = isinstance(literals.split_markup(syntax.value_start)[0], str)
        self._key_end = syntax.value_start[:1] if is_text else ""
        self._foreign_keys: list[str] = []

    def generate_document(self, schema: Schema, name: str) -> Expr:
        options: list[Expr] = []
        for constraint in self._solve_with_sibling_keys(schema):
            assert isinstance(constraint, ObjectConstraint)
            is_nullable = not (constraint.required or constraint.minimum)
            if is_nullable and all(exclusion.required for exclusion in constraint.excluded):
                options.append(EMPTY)
            members = self._generate_members(constraint, schema.source)
            options.append(_concatenate(self._literals.generate_markup(self._syntax.key_start), members))
        return make_choice(options)

    def generate_string_parameter(self, key: str, text: Expr | None) -> Expr:
        """Matches the single parameter `key`, whose string is a sentence of `text` if that is given."""
        syntax, literals = self._syntax, self._literals
        head = Concat((literals.generate_markup(syntax.key_start), self.generate_key(key)))
        if text is None:
            return Concat((head, self.generate_value(Schema([ANY_STRING]), key)))
        delimiter, end = syntax.string_delimiter, syntax.string_end
        if not syntax.has_raw_strings:
            text, end = Concat((QUOTE, encode_expression(text), QUOTE)), syntax.value_end
        elif literals.split_markup(delimiter) == [delimiter] and _may_contain_delimiter(text, delimiter):
            unterminated, end = Concat((text, Literal(delimiter[:-1]))), end[len(delimiter) - 1 :]
            try:
                text = exclude_prefix(unterminated, Concat((ANY_TEXT, Literal(delimiter))))
            except RestrictionError:
                raise GrammarError(
                    f"the end tag {delimiter!r} cannot be excluded from this recursive or large grammar"
                ) from None
        start = literals.generate_markup(syntax.string_start[len(self._key_end) :])
        return _concatenate(head, start, text, literals.generate_markup(end))

    def generate_key(self, name: str) -> Expr:
        return Literal(encode_key(name, self._syntax.value_start[0]) + self._key_end)

    def generate_key_variants(self, name: str) -> Expr:
        return self.generate_key(name)

    def generate_extra_key(self, constraint: StringConstraint) -> Expr:
        excluded = _get_invalid_key_pattern(self._syntax.value_start[0])
        return _generate_text(exclude_texts(constraint, self._foreign_keys), excluded, self._key_end)

    def generate_value(self, schema: Schema, name: str) -> Expr:
        """`name` is the key, or a name that is not in `types` for an extra key."""
        syntax, literals = self._syntax, self._literals
        constraints, excluded = self.solver.solve_schema(schema), ""
        if syntax.is_ambiguous:
            types = self._types.get(name, self._types[None])
            constraints = [constraint for constraint in constraints if constraint.json_type in types]
            scalars, containers = syntax.get_literal_patterns(types)
            excluded = "|".join(filter(None, [scalars, containers and f"(?:{containers}){_ANY}"]))
        options, others = [], []
        for constraint in constraints:
            if constraint.json_type == "string" and syntax.has_raw_strings:
                assert isinstance(constraint, StringConstraint | Constants)
                start = literals.generate_markup(syntax.string_start[len(self._key_end) :])
                options.append(_concatenate(start, literals.generate_raw_string(constraint, excluded)))
            else:
                others.append(constraint)
        start = literals.generate_markup(syntax.value_start[len(self._key_end) :])
        value = literals.generate_document(Schema(others, schema.source), name)
        return make_choice([*options, _concatenate(start, value, literals.generate_markup(syntax.value_end))])

    def _generate_members(self, constraint: ObjectConstraint, source: object) -> Expr:
        """Matches one or more members."""
        named = sorted({*constraint.properties, *constraint.required})
        # The parser would apply the types of another branch to these keys.
        self._foreign_keys = [*{key for key in self._types if key is not None}.difference(named)]
        has_prefix = not self._key_end and any(map(str.startswith, named[1:], named))
        self.key_order = "declared" if has_prefix else self._literals.key_order
        non_empty = replace(constraint, minimum=max(constraint.minimum, 1))
        return self._generate_with_location(
            source, constraint if constraint.required else non_empty, _ROOT_NAME
        )


def _concatenate(*items: Expr) -> Expr:
    return NOTHING if NOTHING in items else Concat(items)


def _may_contain_delimiter(expression: Expr, delimiter: str) -> bool:
    """False if `delimiter` does not overlap itself and has a character that no sentence has."""
    absent = {*map(ord, delimiter)}
    pending, seen = [expression], set()
    while pending and absent:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        match part:
            case Literal(text):
                absent.difference_update(map(ord, text))
            case Chars(charset):
                absent = {code for code in absent if not any(low <= code <= high for low, high in charset)}
            case Concat(children) | Choice(children):
                pending += children
            case Repeat(child) | Lexeme(child) | NonEmpty(child) | Rule(body=child):
                pending.append(child)
            case Automaton(edges):
                pending += [label for moves in edges for label, _ in moves]
            case _:
                return True
    return not absent or delimiter[0] in delimiter[1:]


def _escape_pattern(text: str) -> str:
    """Escapes `text` for both Python's and ECMA-262's regular expressions."""
    return "".join(rf"\x{ord(character):02x}" if character.isascii() else character for character in text)


def _get_delimiter_pattern(delimiter: str) -> str:
    """Matches the texts for which the first `delimiter` in `text + delimiter` starts inside the text."""
    overlaps = [delimiter[:end] for end in range(1, len(delimiter)) if delimiter.startswith(delimiter[end:])]
    return f"{_ANY}(?:{'|'.join([_escape_pattern(delimiter) + _ANY, *map(_escape_pattern, overlaps)])})"


def _get_invalid_key_pattern(terminator: str) -> str:
    return rf'(?:[ }}\])<]{_ANY})?|{_ANY}[\x00-\x1f"\\{_escape_pattern(terminator)}]{_ANY}'


def _quote_singly(constraint: StringConstraint | Constants) -> Expr:
    """A constrained string has no escapes in single quotes. Double quotes can encode it in any case."""
    if constraint == ANY_STRING:
        return _SINGLE_QUOTED
    text = _generate_unquoted(constraint, rf"{_ANY}['\\\x00-\x1f]{_ANY}")
    return _concatenate(Literal("'"), text, Literal("'"))


def _generate_unquoted(constraint: StringConstraint | Constants, excluded: str) -> Expr:
    if isinstance(constraint, StringConstraint):
        return _generate_text(constraint, excluded, "")
    return make_choice(
        Literal(text)
        for text in constraint.values
        if not has_lone_surrogate(text) and not (excluded and re.fullmatch(excluded, text))
    )


@shared_cache
def _build_language(pattern: str) -> Language:
    expression = regex_to_expression(pattern)
    return Language(expression, expression)


@shared_cache
def _generate_text(constraint: StringConstraint, excluded: str, suffix: str) -> Expr:
    """Matches an unescaped string of `constraint` that does not match `excluded`, and then `suffix`."""
    if excluded:
        constraint = replace(constraint, forbidden=(*constraint.forbidden, _build_language(excluded)))
    if not constraint.required:
        constraint = replace(constraint, required=(_ANY_LANGUAGE,))
    automaton = build_string_automaton(constraint)
    return NOTHING if automaton is None else Lexeme(Concat((automaton, Literal(suffix))))
