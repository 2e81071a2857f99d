"""Per-rule statistics for generating random sentences."""

from dataclasses import dataclass
from math import inf

from grammar_engine import charsets
from grammar_engine import expressions as ex
from grammar_engine.transforms.automaton_tables import compute_shortest_paths
from grammar_engine.transforms.flattening import Program, unflatten_program
from grammar_engine.transforms.member_lists import get_member_list

STEP_COST = 0.01  # per expression, so that a cycle is never the cheapest derivation

_LOWER_CASE = charsets.merge_ranges([(ord("a"), ord("z"))])
_VISIBLE = charsets.merge_ranges([(0x21, 0x5B), (0x5D, 0x7E), (0xA1, charsets.MAX_CODE_POINT)])
_SPACE = charsets.collect_characters(" \n")
_PLAIN, _BLANK, _UNDECLARED_KEY, _UNUSUAL = 1.0, 0.5, 0.1, 0.01


@dataclass(slots=True)
class RuleStatistics:
    cost: float = inf  # approximates the length of the shortest sentence; 0 exactly if that is empty
    readability: float = _UNUSUAL  # the sampling weight in readable mode, at most 1
    has_letters: bool = False  # matches one letter of a word
    closes_cycle: bool = False
    is_recursive: bool = False  # a cycle is reachable from it


def compute_rule_statistics(program: Program) -> tuple[ex.Expr, dict[ex.Expr, RuleStatistics]]:
    """Returns the root rule, and the statistics of every rule."""
    rules, entries = unflatten_program(program), program.entries
    statistics: dict[ex.Expr, RuleStatistics] = {
        rule: RuleStatistics(closes_cycle=closes, is_recursive=closes)
        for rule, closes in zip(rules, entries["closes_cycle"].tolist(), strict=True)
    }
    nullable = entries["nullable"].tolist()
    pending = program.order[entries["productive"][program.order]].tolist()
    changed = True
    while changed:
        changed = False
        for index in pending:
            old, new = statistics[rules[index]], _compute_statistics(rules[index].body, statistics)
            cost = 0 if nullable[index] else new.cost + STEP_COST
            changed |= cost < old.cost or new.readability > old.readability
            old.cost, old.readability, old.has_letters = cost, new.readability, new.has_letters
            old.is_recursive |= new.is_recursive
        pending = [index for index in pending if statistics[rules[index]].is_recursive]
    return rules[0], statistics


def get_member_cost(member: ex.Member, statistics: dict[ex.Expr, RuleStatistics]) -> float:
    return min(map(len, member.keys)) + statistics[member.value].cost + 1


def _compute_statistics(body: ex.Expr, statistics: dict[ex.Expr, RuleStatistics]) -> RuleStatistics:
    match body:
        case ex.Literal(text):
            is_unusual = "\\" in text or not text.replace("\n", "").isprintable()
            return RuleStatistics(len(text), _UNUSUAL if is_unusual else _BLANK if text.isspace() else _PLAIN)
        case ex.Chars(charset):
            letters = sum(high - low + 1 for low, high in charsets.intersect(charset, _LOWER_CASE))
            is_visible, is_blank = (charsets.intersect(charset, kind) for kind in (_VISIBLE, _SPACE))
            return RuleStatistics(
                1, _PLAIN if is_visible else _BLANK if is_blank else _UNUSUAL, has_letters=letters > 12
            )
        case ex.Concat(items):
            parts = [statistics[item] for item in items]
            # Whitespace does not lower the readability of a sequence that has other text.
            non_blank = [part.readability for part in parts if part.readability != _BLANK and part.cost]
            readability = (
                min(non_blank) if non_blank else max((part.readability for part in parts), default=_PLAIN)
            )
            cost, is_recursive = sum(part.cost for part in parts), any(part.is_recursive for part in parts)
            return RuleStatistics(cost, readability, is_recursive=is_recursive)
        case ex.Choice(options):
            parts = [statistics[option] for option in options]
            is_recursive = any(part.is_recursive for part in parts)
            return RuleStatistics(
                cost=min(part.cost for part in parts),
                readability=max(part.readability for part in parts),
                has_letters=not is_recursive and any(part.has_letters for part in parts),
                is_recursive=is_recursive,
            )
        case ex.Repeat(item, minimum):
            part = statistics[item]
            return RuleStatistics(
                minimum and minimum * part.cost, part.readability, is_recursive=part.is_recursive
            )
        case ex.Automaton(edges):
            label_cost = min((statistics[label].cost for moves in edges for label, _ in moves), default=0)
            return RuleStatistics(int(compute_shortest_paths(body)[-1, 0]) * label_cost, _PLAIN)
        case ex.Distinct(item, after, separator, excluded, minimum):
            cost = (
                minimum * (statistics[item].cost + statistics[after].cost)
                + (minimum - 1) * statistics[separator].cost
            )
            readability = _PLAIN if statistics[excluded].cost == inf else _UNDECLARED_KEY
            return RuleStatistics(
                cost,
                readability,
                is_recursive=statistics[item].is_recursive or statistics[after].is_recursive,
            )
        case ex.MemberList(members):
            is_recursive = any(statistics[member.value].is_recursive for member in members)
            return RuleStatistics(
                min(get_member_cost(member, statistics) for member in members),
                _PLAIN,
                is_recursive=is_recursive,
            )
        case ex.Subset(member_list, minimum):
            costs = sorted(get_member_cost(member, statistics) for member in get_member_list(body).members)
            return RuleStatistics(
                sum(costs[:minimum]), _PLAIN, is_recursive=statistics[member_list].is_recursive
            )
        case ex.Unordered(members_body, _, terminator):
            part = statistics[members_body]
            return RuleStatistics(
                part.cost + statistics[terminator].cost, part.readability, is_recursive=part.is_recursive
            )
    return statistics[body.item if isinstance(body, ex.Lexeme) else body]
