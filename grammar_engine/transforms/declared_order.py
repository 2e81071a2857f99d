"""Rewrites an `Unordered` as the context-free subset whose members keep their declared order."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, cast

from grammar_engine import limits
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import (
    EMPTY,
    NOTHING,
    Choice,
    Concat,
    Expr,
    Literal,
    Repeat,
    Rule,
    Subset,
    Unordered,
    make_choice,
    make_optional,
)
from grammar_engine.transforms.member_lists import get_member_list, unwrap_rules

_MAX_COUNTED_STATES = limits.MAX_GRAMMAR_SIZE // 4  # members times their possible counts, in one object


class _Members(NamedTuple):
    non_empty: Expr  # one or more members, with separators between them
    is_nullable: bool


_NO_MEMBERS = _Members(NOTHING, True)


def rewrite_in_declared_order(unordered: Unordered) -> Expr:
    """`unordered` comes from `unflatten_program`."""
    separator = unordered.separator
    rewritten: dict[Expr, _Members] = {}
    pending = [unordered.body]
    while pending:
        body = _unwrap_unnamed_rules(pending[-1])
        children = [child for child in _get_children(body) if child not in rewritten]
        if children:
            pending += children
        elif (expression := pending.pop()) not in rewritten:
            rewritten[expression] = _rewrite_body(body, rewritten, separator)
    members = rewritten[unordered.body]
    terminated = Concat((members.non_empty, unordered.terminator))
    return make_optional(terminated) if members.is_nullable else terminated


def _unwrap_unnamed_rules(expression: Expr) -> Expr:
    """Only a `Distinct` is named in a body, and it keeps its name."""
    while isinstance(expression, Rule) and not expression.name:
        expression = expression.body
    return expression


def _is_subset(expression: Expr) -> bool:
    return isinstance(unwrap_rules(expression), Subset)


def _get_children(body: Expr) -> Sequence[Expr]:
    match body:
        case Concat(items):
            return [item for item in items if not _is_subset(item)]
        case Choice(options):
            return options
        case Repeat(item):
            return [item]
    return []


def _rewrite_body(body: Expr, rewritten: dict[Expr, _Members], separator: Expr) -> _Members:
    match body:
        case Concat(items):
            rest = _NO_MEMBERS
            for is_subset, group in groupby(reversed(items), _is_subset):
                if is_subset:
                    rest = _prepend_subsets(
                        [cast(Subset, unwrap_rules(item)) for item in group], rest, separator
                    )
                else:
                    for item in group:
                        rest = _concatenate_members(rewritten[item], rest, separator)
            return rest
        case Choice(options):
            return _unite_members([rewritten[option] for option in options])
        case Repeat(item):
            return _Members(rewritten[item].non_empty, True)
        case Subset():
            return _prepend_subsets([body], _NO_MEMBERS, separator)
    return _Members(body, False)


def _unite_members(options: Sequence[_Members]) -> _Members:
    return _Members(
        make_choice(option.non_empty for option in options), any(option.is_nullable for option in options)
    )


def _concatenate_members(first: _Members, rest: _Members, separator: Expr) -> _Members:
    continuation: Expr = EMPTY if rest.is_nullable else NOTHING
    if rest.non_empty is not NOTHING:
        continuation = Concat((separator, rest.non_empty))
        continuation = make_optional(continuation) if rest.is_nullable else continuation
    both = NOTHING if NOTHING in (first.non_empty, continuation) else Concat((first.non_empty, continuation))
    return _unite_members([_Members(both, False), rest]) if first.is_nullable else _Members(both, False)


def _prepend_subsets(subsets: Sequence[Subset], rest: _Members, separator: Expr) -> _Members:
    """Merges the members of `subsets` by position. A state has the bounds that remain for each subset."""
    lists = [get_member_list(subset).members for subset in subsets]
    merged = [(member, index) for index, members in enumerate(lists) for member in members]
    merged.sort(key=lambda pair: pair[0].position)
    remaining_counts = [len(members) for members in lists]
    start = tuple(
        (subset.minimum, count if subset.maximum is None else min(subset.maximum, count))
        for subset, count in zip(subsets, remaining_counts, strict=True)
    )
    states, steps, state_count = {start: None}, [], 0
    for member, index in merged:
        remaining_counts[index] -= 1
        moves = {}
        for state in states:
            targets = []
            for written_count in (1, 0):
                minimum = max(state[index][0] - written_count, 0)
                maximum = min(state[index][1] - written_count, remaining_counts[index])
                if minimum <= maximum:
                    targets.append((written_count, (*state[:index], (minimum, maximum), *state[index + 1 :])))
            moves[state] = targets
        steps.append((member, moves))
        states = {target: None for targets in moves.values() for _, target in targets}
        state_count += len(states)
        if state_count > _MAX_COUNTED_STATES:
            raise GrammarError(
                f"GBNF would need over {_MAX_COUNTED_STATES:,} rules to count an object's keys"
            )

    rests = dict.fromkeys(states, rest)
    for member, moves in reversed(steps):
        written = _Members(Concat((make_choice(map(Literal, member.keys)), member.value)), False)
        rests = {
            state: _unite_members(
                [
                    _concatenate_members(written, rests[target], separator)
                    if written_count
                    else rests[target]
                    for written_count, target in targets
                ]
            )
            for state, targets in moves.items()
        }
    return rests[start]
