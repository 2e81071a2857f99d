"""Lowers unordered members, distinct series and automata, which GBNF lacks, to rules."""

from collections import defaultdict

from grammar_engine import limits
from grammar_engine.core import program as opcodes
from grammar_engine.core.arena.layout import UNBOUNDED
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import (
    EMPTY,
    Automaton,
    Concat,
    Distinct,
    Expr,
    Repeat,
    Rule,
    Unordered,
    make_choice,
)
from grammar_engine.regex import subtract_expression
from grammar_engine.transforms.automaton_tables import compute_shortest_paths
from grammar_engine.transforms.declared_order import rewrite_in_declared_order
from grammar_engine.transforms.flattening import Program, flatten_expression, unflatten_program

_CountedState = tuple[int, int, int]  # a state, and the minimum and maximum number of remaining edges


def _lower_automaton(automaton: Automaton) -> Expr:
    shortest = compute_shortest_paths(automaton).tolist()
    start = (0, automaton.minimum, UNBOUNDED if automaton.maximum is None else automaton.maximum)
    rules: dict[_CountedState, Rule] = {start: Rule("")}
    counted_states = [start]
    for current in counted_states:
        state, minimum, maximum = current
        counts = max(minimum - 1, 0), maximum if maximum == UNBOUNDED else maximum - 1
        labels_by_target = defaultdict(list)
        for label, target in automaton.edges[state]:
            if shortest[counts[0]][target] <= min(counts[1], UNBOUNDED - 1):
                labels_by_target[target, *counts].append(label)
        loop = labels_by_target.pop(current, None)
        options: list[Expr] = []
        for successor, labels in labels_by_target.items():
            if successor not in rules:
                rules[successor] = Rule("")
                counted_states.append(successor)
            options.append(Concat((make_choice(labels), rules[successor])))
        if shortest[minimum][state] == 0:
            options.append(EMPTY)
        rules[current].body = (
            Concat((Repeat(make_choice(loop)), make_choice(options))) if loop else make_choice(options)
        )
        if len(counted_states) > limits.MAX_PRINTED_STATES:
            raise GrammarError(
                f"GBNF would need over {limits.MAX_PRINTED_STATES:,} rules for a pattern with a length bound"
            )
    return rules[start]


def _lower_distinct(series: Distinct, has_exclusions: bool) -> Expr:
    item = (
        Rule("", _lower_automaton(subtract_expression(series.item, series.excluded)))
        if has_exclusions
        else series.item
    )
    if series.maximum == 1:
        return Concat((item, series.after))
    next_item = Concat((series.separator, item, series.after))
    return Concat(
        (item, series.after, Repeat(next_item, series.minimum - 1, series.maximum and series.maximum - 1))
    )


def lower_program(program: Program) -> tuple[Program, bool]:
    """Also returns whether the language grew: a repetition does not keep its items distinct."""
    if not {opcodes.DISTINCT, opcodes.AUTOMATON, opcodes.UNORDERED} & set(program.entries["opcode"].tolist()):
        return program, False
    rules = unflatten_program(program)
    productive: set[Expr] = {rules[index] for index in program.entries["productive"].nonzero()[0]}
    is_superset = False
    for rule in rules:
        if isinstance(rule.body, Unordered):
            rule.body = rewrite_in_declared_order(rule.body)
    # Differences first: their operands may contain automata, but not the cycles of lowered automata.
    for rule in rules:
        if isinstance(series := rule.body, Distinct) and rule in productive:
            rule.body = _lower_distinct(series, series.excluded in productive)
            is_superset |= series.maximum != 1
    for rule in rules:
        if isinstance(rule.body, Automaton):
            rule.body = _lower_automaton(rule.body)
    return flatten_expression(rules[0]), is_superset
