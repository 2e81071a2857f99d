"""Builds the expression for each kind of constraint."""

from grammar_engine.expressions import Expr, Literal, make_choice
from server.constraints.builders.lazy import build_lazy_expression
from server.constraints.builders.subgrammars import attribute_errors, build_source_expression
from server.constraints.builders.tags import build_tags_expression
from server.constraints.specs import AnyConstraint, Constraint, JsonStyle, LazyGrammar, OneOf


def build_content_expression(constraint: AnyConstraint, style: JsonStyle) -> Expr:
    with attribute_errors(constraint.param):
        if isinstance(constraint, Constraint):
            return build_source_expression(constraint, style)
        if isinstance(constraint, OneOf):
            return make_choice(map(Literal, constraint.texts))
        if isinstance(constraint, LazyGrammar):
            return build_lazy_expression(constraint)
        return build_tags_expression(constraint, style)
