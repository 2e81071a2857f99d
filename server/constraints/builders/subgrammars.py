"""GBNF, Lark, schemas and regular expressions as subgrammars, each with its own error attribution."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grammar_engine import Grammar, GrammarError
from grammar_engine.expressions import Expr
from grammar_engine.regex import regex_to_expression
from grammar_engine.restriction import grammar_to_expression
from schema_converter import schema_to_expression
from server.constraints.sources import compile_source
from server.constraints.specs import DEFAULT_STYLE, Constraint, JsonStyle, LarkPattern
from server.constraints.wrapped_schemas import reject_wrapped_schema
from server.errors import RequestError


@contextmanager
def attribute_errors(param: str, owner: str = "") -> Iterator[None]:
    try:
        yield
    except (GrammarError, RecursionError) as error:
        reason = error if isinstance(error, GrammarError) else "it is nested too deeply"
        raise RequestError(f"Invalid `{param}`{owner}: {reason}", param, "invalid_grammar") from None


def build_source_expression(
    constraint: Constraint, style: JsonStyle = DEFAULT_STYLE, **schema_options: Any
) -> Expr:
    """The result has a sentence, and no left recursion. `schema_options` go to `schema_to_expression`."""
    if isinstance(constraint.source, LarkPattern):
        constraint = Constraint("lark", constraint.source, constraint.param)
    if constraint.kind in ("gbnf", "lark"):
        return grammar_to_expression(compile_source(constraint))
    if constraint.kind == "regex":
        expression = regex_to_expression(constraint.source)
        Grammar(expression)  # raises for an empty language, which would go unnoticed among other parts
        return expression
    # Not by way of a `Grammar`: schemas in one output share their lexemes only as expressions.
    reject_wrapped_schema(constraint.source)
    return schema_to_expression(
        constraint.source, declared_keys_only=True, **style.to_keywords(), **schema_options
    )
