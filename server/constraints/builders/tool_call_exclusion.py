"""Restricts the content so that it cannot be parsed as a tool call."""

import json
from typing import Any

from grammar_engine import Grammar, GrammarError, Matcher, get_byte_vocabulary
from grammar_engine.expressions import NOTHING, Expr, Literal, make_choice
from grammar_engine.regex import regex_to_expression
from grammar_engine.restriction import exclude_prefix
from schema_converter import schema_difference_to_expression
from server.constraints.builders.content import build_content_expression
from server.constraints.builders.free_text import match_any_of, match_excluding
from server.constraints.builders.subgrammars import attribute_errors
from server.constraints.output_format import ToolCallSpec
from server.constraints.specs import AnyConstraint, Constraint, JsonStyle

_MAX_ADDED_SIZE = 100_000  # symbols that excluding the triggers may add to the content's grammar


def build_content_excluding_tool_calls(
    tool_calls: ToolCallSpec, constraint: AnyConstraint | None, style: JsonStyle
) -> Expr:
    if constraint is None:
        call_format = tool_calls.format
        if call_format.unmarked_call_pattern is None:
            return match_excluding(match_any_of(tool_calls.get_triggers()))
        trigger = Literal(call_format.trigger) if call_format.trigger else NOTHING
        return match_excluding(make_choice([trigger, regex_to_expression(call_format.unmarked_call_pattern)]))
    content = build_content_expression(constraint, style)
    with attribute_errors(constraint.param, " combined with `tools`"):
        if isinstance(constraint, Constraint) and constraint.kind == "schema":
            if not _may_start_as_call(content, tool_calls):
                return content
            return _exclude_tool_calls(constraint, tool_calls, style)
        restricted = exclude_prefix(content, match_any_of(tool_calls.get_triggers()), _MAX_ADDED_SIZE)
        if restricted is NOTHING:
            raise GrammarError("every sentence starts with a tool call prefix")
        return restricted


def _may_start_as_call(json_values: Expr, tool_calls: ToolCallSpec) -> bool:
    triggers = [trigger.encode() for trigger in tool_calls.get_triggers() if trigger[0] in "{["]
    if not triggers:
        return False
    matcher = Matcher(Grammar(json_values), get_byte_vocabulary())
    return any(map(matcher.advance_bytes, triggers))


def _exclude_tool_calls(constraint: Constraint, tool_calls: ToolCallSpec, style: JsonStyle) -> Expr:
    """The keys of an object are not context-free, so `exclude_prefix` cannot do this."""
    call_format = tool_calls.format
    if call_format.unmarked_call_pattern is None:
        raise GrammarError("a value of the schema could start as a tool call does")
    call: dict[str, Any] = {
        "type": "object",
        "properties": {"name": {"enum": [tool.name for tool in tool_calls.tools]}},
        "required": ["name", call_format.arguments_prefixes[0].strip('",: ')],
    }
    if call_format.start_tags[0].startswith("["):
        call = {"type": "array", "contains": call}
    content = schema_difference_to_expression(
        json.loads(constraint.source), call, declared_keys_only=True, **style.to_keywords()
    )
    Grammar(content)  # raises if every value has the form of a call
    return content
