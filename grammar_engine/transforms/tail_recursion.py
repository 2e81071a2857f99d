"""Rewrites tail recursion as repetition: `ws ::= (" " ws)?` becomes `" "*`.

The matcher handles both, but only a repetition can be a lexeme, with masks that all grammars share.
"""

from grammar_engine.expressions import (
    EMPTY,
    NOTHING,
    Choice,
    Concat,
    Expr,
    Repeat,
    Rule,
    make_choice,
    make_concat,
)


def _split_tail_call(expression: Expr, rule: Rule) -> tuple[Expr, Expr]:
    """Returns (iteration, last), such that `expression` equals `iteration rule | last`."""
    match expression:
        case Rule() if expression is rule:
            return EMPTY, NOTHING
        case Choice(options):
            iterations, lasts = zip(*(_split_tail_call(option, rule) for option in options), strict=True)
            if any(iteration is not NOTHING for iteration in iterations):
                return make_choice(iterations), make_choice(lasts)
        case Repeat(item, 0, 1):
            iteration, last = _split_tail_call(item, rule)
            if iteration is not NOTHING:
                return iteration, make_choice((last, EMPTY))
        case Concat([*before, final]):
            iteration, last = _split_tail_call(final, rule)
            if iteration is not NOTHING:
                return _append_item(before, iteration), _append_item(before, last)
    return NOTHING, expression


def _append_item(items: list[Expr], final: Expr) -> Expr:
    if final is NOTHING:
        return NOTHING
    return make_concat(*items) if final is EMPTY else make_concat(*items, final)


def remove_tail_recursion(rule: Rule) -> Expr:
    iteration, last = _split_tail_call(rule.body, rule)
    return rule.body if iteration is NOTHING else _append_item([Repeat(iteration)], last)
