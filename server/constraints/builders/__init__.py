"""Builds the one grammar of a request. This runs in the compiler's workers."""

from grammar_engine import Grammar
from server.constraints.builders.content import build_content_expression
from server.constraints.builders.output import build_output_expression
from server.constraints.builders.subgrammars import attribute_errors
from server.constraints.output_format import OutputFormat
from server.constraints.sources import compile_source
from server.constraints.specs import DEFAULT_STYLE, AnyConstraint, Constraint, JsonStyle

# Hashable and picklable, with a `param` for error attribution.
GrammarSource = AnyConstraint | OutputFormat


def build_grammar(source: GrammarSource, style: JsonStyle = DEFAULT_STYLE) -> Grammar:
    """Raises RequestError."""
    with attribute_errors(source.param):
        if isinstance(source, Constraint):
            return compile_source(source, style, declared_keys_only=True)
        if isinstance(source, OutputFormat):
            return Grammar(build_output_expression(source, style))
        return Grammar(build_content_expression(source, style))
