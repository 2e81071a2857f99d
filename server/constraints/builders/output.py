"""Builds the expression for a complete output: reasoning, then content or tool calls.

The parser treats text as markup wherever it could be, so the content must not start with markup.
"""

from grammar_engine.expressions import NOTHING, Concat, Expr, make_choice, make_optional
from grammar_engine.regex import ANY_TEXT
from grammar_engine.restriction import RestrictionError, exclude_prefix
from server.constraints.builders.content import build_content_expression
from server.constraints.builders.free_text import match_any_of
from server.constraints.builders.reasoning import build_reasoning_expression
from server.constraints.builders.tool_call_exclusion import build_content_excluding_tool_calls
from server.constraints.builders.tool_calls import build_markup_expression, build_tool_calls_expression
from server.constraints.output_format import OutputFormat
from server.constraints.specs import Constraint, JsonStyle

# Symbols that each separator, and the output without reasoning, may add to the content's grammar.
_MAX_ADDED_SIZE = 5_000


def build_output_expression(output_format: OutputFormat, style: JsonStyle) -> Expr:
    tool_calls = (
        build_tool_calls_expression(output_format.tool_calls, output_format, style)
        if output_format.tool_calls
        else NOTHING
    )
    content = _build_content(output_format, style)
    is_json = isinstance(output_format.constraint, Constraint) and output_format.constraint.kind == "schema"

    def build_body(*forbidden_starts: str) -> Expr:
        if prefix := output_format.content_prefix:  # the channel's header distinguishes content from markup
            header = build_markup_expression(prefix, output_format)
            return make_choice([NOTHING if content is NOTHING else Concat((header, content)), tool_calls])
        text = content
        if forbidden_starts and content is not NOTHING and not is_json:  # JSON is never markup
            try:
                text = exclude_prefix(content, match_any_of(forbidden_starts), _MAX_ADDED_SIZE)
            except RestrictionError:
                text = NOTHING  # it can still come after reasoning and the longest separator
        return (
            Concat((text, make_optional(tool_calls)))
            if output_format.is_content_unconstrained
            else make_choice([text, tool_calls])
        )

    if output_format.reasoning is None:
        return build_body()
    reasoning_format = output_format.reasoning.format
    after_end_tag = make_choice(
        Concat(
            (
                build_markup_expression(separator, output_format),
                build_body(
                    *(
                        other[len(separator) :]
                        for other in reasoning_format.separators[:index]
                        if other.startswith(separator)
                    )
                ),
            )
        )
        for index, separator in enumerate(reasoning_format.separators)
    )
    reasoning_and_body = Concat(
        (build_reasoning_expression(output_format.reasoning, output_format), after_end_tag)
    )
    if output_format.reasoning.is_open:
        return reasoning_and_body
    start_tags = reasoning_format.start_tags
    start = make_choice(build_markup_expression(start_tag, output_format) for start_tag in start_tags)
    return make_choice([Concat((start, reasoning_and_body)), build_body(*start_tags)])


def _build_content(output_format: OutputFormat, style: JsonStyle) -> Expr:
    tool_calls = output_format.tool_calls
    if tool_calls and tool_calls.required:
        return NOTHING
    if tool_calls and not output_format.content_prefix:
        return build_content_excluding_tool_calls(tool_calls, output_format.constraint, style)
    return build_content_expression(output_format.constraint, style) if output_format.constraint else ANY_TEXT
