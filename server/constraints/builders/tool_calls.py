"""Builds the expression for tool calls in a model's format."""

import json
import re
from itertools import product

from grammar_engine import GrammarError
from grammar_engine.expressions import (
    EMPTY,
    NOTHING,
    Concat,
    Expr,
    Lexeme,
    Literal,
    Repeat,
    TokenTerminal,
    make_choice,
    make_optional,
)
from grammar_engine.regex import regex_to_expression
from schema_converter import (
    ANY_JSON_CHARACTER,
    LiteralGenerator,
    ParameterGenerator,
    encode_expression,
    parameters_to_expression,
)
from server.constraints.builders.subgrammars import attribute_errors, build_source_expression
from server.constraints.markup import CUSTOM_INPUT, NAME_FIELD, ToolCallFormat, escape_tool_name
from server.constraints.output_format import CUSTOM_END, CUSTOM_START, OutputFormat, ToolCallSpec
from server.constraints.parameter_types import find_parameter_types
from server.constraints.specs import Constraint, JsonStyle, Tool
from server.constraints.wrapped_schemas import reject_wrapped_schema

_FREE_INPUT = Lexeme(Repeat(ANY_JSON_CHARACTER))
_ANNOTATIONS = ("title", "description", "$schema")
_EMPTY_VALUES: tuple[object, ...] = ({}, [], None)
_NO_ARGUMENTS = [("type", "object"), *product(("properties", "required"), _EMPTY_VALUES)]


def build_markup_expression(text: str, output_format: OutputFormat) -> Expr:
    pieces = _split_markup(text, output_format)
    return Concat([Literal(piece) if isinstance(piece, str) else piece for piece in pieces])


def _split_markup(text: str, output_format: OutputFormat) -> list[str | Expr]:
    return [
        piece if isinstance(piece, str) else TokenTerminal(f"<[{piece.token}]>")
        for piece in output_format.split(text)
    ]


def build_tool_calls_expression(
    tool_calls: ToolCallSpec, output_format: OutputFormat, style: JsonStyle
) -> Expr:
    if not tool_calls.tools:
        return NOTHING
    call_format = tool_calls.format
    fields = {field: regex_to_expression(pattern) for field, pattern in call_format.field_patterns.items()}

    def build_alternatives(*texts: str, name: Expr = NOTHING) -> Expr:
        values = fields | {NAME_FIELD: name}
        return make_choice(
            Concat(
                [
                    values[part] if part in values else build_markup_expression(part, output_format)
                    for part in re.split(f"([{''.join(values)}])", text)
                ]
            )
            for text in texts
        )

    prefixes = call_format.arguments_prefixes
    shared_prefix = None if NAME_FIELD in "".join(prefixes) else build_alternatives(*prefixes)
    options = []
    for tool in tool_calls.tools:
        name = Literal(escape_tool_name(tool.name))
        literals = _create_literal_generator(call_format, output_format, style)
        with attribute_errors(tool.param, f" of the tool {tool.name!r}"):
            arguments = _build_parameters(tool, literals) if literals else _build_json_arguments(tool, style)
        options.append(Concat((name, shared_prefix or build_alternatives(*prefixes, name=name), arguments)))
    call = Concat((make_choice(options), build_alternatives(*call_format.end_tags)))
    further_calls: Expr = EMPTY
    if tool_calls.parallel and call_format.call_separator is not None:
        further_calls = Repeat(Concat((build_alternatives(call_format.call_separator), call)))
    padding = make_optional(Literal(call_format.padding)) if call_format.padding else EMPTY
    start, terminator = (
        build_alternatives(*call_format.start_tags),
        build_alternatives(call_format.terminator),
    )
    return Concat((padding, start, call, further_calls, terminator))


def _create_literal_generator(
    call_format: ToolCallFormat, output_format: OutputFormat, style: JsonStyle
) -> LiteralGenerator | None:
    """Returns None for JSON arguments."""
    if call_format.parameter_syntax is None:
        return None
    options = style.to_keywords()
    if call_format.sorts_keys and options["key_order"] == "required":
        options["key_order"] = "any"
    return LiteralGenerator(
        call_format.parameter_syntax, lambda text: _split_markup(text, output_format), **options
    )


def _build_input_pattern(tool: Tool) -> Expr | None:
    if tool.pattern is None:
        return None
    return build_source_expression(Constraint("regex", tool.pattern, tool.param))


def _build_json_arguments(tool: Tool, style: JsonStyle) -> Expr:
    if tool.is_custom:
        pattern = _build_input_pattern(tool)
        text = _FREE_INPUT if pattern is None else encode_expression(pattern)
        return Concat((Literal(CUSTOM_START), text, Literal(CUSTOM_END)))
    if tool.parameters is None or _lists_no_arguments(json.loads(tool.parameters)):
        return Literal("{}")
    return build_source_expression(
        Constraint("schema", tool.parameters, tool.param), style, root_type="object"
    )


def _build_parameters(tool: Tool, literals: LiteralGenerator) -> Expr:
    generator = ParameterGenerator(literals, find_parameter_types(tool))
    if tool.is_custom:
        parameter = generator.generate_string_parameter(CUSTOM_INPUT, _build_input_pattern(tool))
        if parameter is NOTHING:
            raise GrammarError("every input contains the end tag of a parameter")
        return parameter
    if tool.parameters is None or _lists_no_arguments(json.loads(tool.parameters)):
        return EMPTY
    reject_wrapped_schema(tool.parameters)
    return parameters_to_expression(tool.parameters, generator)


def _lists_no_arguments(schema: object) -> bool:
    if not isinstance(schema, dict) or "properties" not in schema:
        return False
    return all(key in _ANNOTATIONS or (key, value) in _NO_ARGUMENTS for key, value in schema.items())
