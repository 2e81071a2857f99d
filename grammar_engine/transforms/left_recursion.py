"""Rewrites left recursion as repetition, which the matcher requires.

Each left-recursive rule is an equation `A = other | A rest_A | B rest_B | ...` over its non-empty
sentences. They are solved in turn, as Paull's algorithm does, with Arden's rule: `A = other rest_A*`.
"""

from collections import defaultdict

from grammar_engine import limits
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import EMPTY, Choice, Concat, Expr, NonEmpty, Repeat, Rule, make_choice
from grammar_engine.transforms.flattening import Program, flatten_expression, unflatten_program

# Maps each left-recursive rule that can come first to its continuation, and None to the other sentences.
Starts = dict[Rule | None, Expr]


class _Rewriter:
    def __init__(self, program: Program) -> None:
        rules = unflatten_program(program)
        self.root = rules[0]
        self.order = [rules[index] for index in program.leading_order]

        def select_rules(flag: str) -> set[Expr]:
            return {rules[index] for index in program.entries[flag].nonzero()[0]}

        self.nullable, self.has_text = select_rules("nullable"), select_rules("has_text")
        self.recursive = select_rules("closes_left_cycle")
        self.starts: dict[Expr, Starts] = {}
        self.term_count = 0

    def _join_starts(self, alternatives: list[tuple[Starts, Expr]]) -> Starts:
        """The union of several starts, each followed by an expression."""
        options = defaultdict(list)
        for starts, continuation in alternatives:
            self.term_count += len(starts)
            for first, rest in starts.items():
                options[first].append(rest if continuation is EMPTY else Concat((rest, continuation)))
        if self.term_count > limits.MAX_LEFT_RECURSION_TERMS:
            raise GrammarError("the grammar has too many rules that are left-recursive through each other")
        return {first: make_choice(rests) for first, rests in options.items()}

    def _list_leading_children(self, body: Expr) -> list[tuple[Expr, Expr]]:
        """Returns each child that can match at the start, with its continuation."""
        match body:
            case Rule():
                return [(body, EMPTY)]
            case Choice(options):
                return [(option, EMPTY) for option in options]
            case Repeat(item, minimum, maximum):
                return [(item, Repeat(item, max(minimum - 1, 0), maximum and maximum - 1))]
            case Concat(items):
                leading: list[tuple[Expr, Expr]] = []
                rest: Expr = EMPTY
                for item in reversed(items):
                    if item not in self.nullable:
                        leading.clear()
                    leading.append((item, rest))
                    rest = Concat((item, rest))
                return leading
        return []

    def _get_child_starts(self, child: Expr) -> Starts:
        if child in self.recursive:
            assert isinstance(child, Rule)
            return {child: EMPTY}
        return self.starts.get(child, {})

    def _compute_starts(self, rule: Rule) -> Starts:
        alternatives = [
            (self._get_child_starts(child), continuation)
            for child, continuation in self._list_leading_children(rule.body)
        ]
        if any(first is not None for starts, _ in alternatives for first in starts):
            return self._join_starts(alternatives)
        return {None: NonEmpty(rule.body) if rule in self.nullable else rule.body}

    def rewrite_rules(self) -> Rule:
        for rule in self.order:
            if rule in self.has_text:
                self.starts[rule] = self._compute_starts(rule)

        # Outer rules first, so that a rule that only calls an inner recursive rule keeps that call.
        unknowns = [rule for rule in reversed(self.order) if rule in self.recursive]
        rank: dict[Rule | None, int] = {rule: position for position, rule in enumerate(unknowns)}
        non_empty: dict[Rule | None, Rule] = {rule: Rule("") for rule in unknowns}
        for rule in unknowns:
            starts = self.starts[rule]
            while solved := [first for first in starts if first is not None and rank[first] < rank[rule]]:
                earliest = min(solved, key=rank.__getitem__)
                continuation = starts.pop(earliest)
                starts = self._join_starts([(starts, EMPTY), (self.starts[earliest], continuation)])
            if (loop_body := starts.pop(rule, None)) is not None:
                starts = self._join_starts([(starts, Repeat(loop_body))])
            self.starts[rule] = starts
            non_empty[rule].body = make_choice(
                rest if first is None else Concat((non_empty[first], rest)) for first, rest in starts.items()
            )
            rule.body = Repeat(non_empty[rule], 0, 1) if rule in self.nullable else non_empty[rule]
        return self.root


def remove_left_recursion(program: Program) -> Program:
    if not program.entries["closes_left_cycle"].any():
        return program
    return flatten_expression(_Rewriter(program).rewrite_rules())
