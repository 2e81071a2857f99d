"""Compiles one source. The command line imports this too, so it stays light."""

from typing import Any

from grammar_engine import Grammar
from server.constraints.grammar_syntax import is_lark_grammar
from server.constraints.specs import DEFAULT_STYLE, Constraint, JsonStyle
from server.constraints.wrapped_schemas import reject_wrapped_schema


def compile_source(
    constraint: Constraint, style: JsonStyle = DEFAULT_STYLE, **schema_options: Any
) -> Grammar:
    """`schema_options` are further keywords of `schema_to_grammar`. Raises GrammarError."""
    if constraint.kind == "schema":
        from schema_converter import schema_to_grammar

        reject_wrapped_schema(constraint.source)
        return schema_to_grammar(constraint.source, **style.to_keywords(), **schema_options)
    if constraint.kind == "regex":
        return Grammar.from_regex(constraint.source)
    if constraint.kind == "lark" or is_lark_grammar(constraint.source):
        return Grammar.from_lark(constraint.source)
    return Grammar.from_gbnf(constraint.source)
