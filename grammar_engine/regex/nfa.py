"""Thompson's construction over code points, with nodes for assertions."""

from typing import NamedTuple

from grammar_engine import charsets
from grammar_engine.charsets import CharSet
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import (
    Automaton,
    Chars,
    Choice,
    Concat,
    Expr,
    Lexeme,
    Literal,
    Repeat,
    Rule,
)
from grammar_engine.regex.assertions import ANY_TEXT, END, Lookaround
from grammar_engine.regex.limits import MAX_NFA_NODES


class Consume(NamedTuple):
    charset: CharSet
    target: int


class Fork(NamedTuple):
    targets: list[int]


class Lookahead(NamedTuple):
    """Continues if the remaining text is accepted from node `start`."""

    start: int
    negated: bool
    target: int


class Lookbehind(NamedTuple):
    """Continues if the consumed text is accepted from node `Nfa.lookbehinds[lookbehind]`."""

    lookbehind: int
    negated: bool
    target: int


Node = Consume | Fork | Lookahead | Lookbehind

# The two accepting nodes.
AT_END = 0
ANY_REST = 1


class Nfa:
    def __init__(self, expression: Expr) -> None:
        self.nodes: list[Node] = [Consume((), AT_END), Consume(charsets.ANY, ANY_REST)]
        # Inner ones come first, so that each depends only on those before it.
        self.lookbehinds: list[int] = []
        self._lookbehind_numbers: dict[Expr, int] = {}
        # For each optional copy in a counted character set such as `.{0,63}`, the node of its last copy.
        # Among copies with the same last one, a higher node has more of the count left and accepts more.
        self.last_copies: dict[int, int] = {}
        self.start = self._build_expression(expression, AT_END)

    def _add_node(self, node: Node) -> int:
        if len(self.nodes) >= MAX_NFA_NODES:
            raise GrammarError(f"the automaton needs more than {MAX_NFA_NODES:,} nodes")
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _build_expression(self, expression: Expr, target: int) -> int:
        """The node from which `expression` leads to `target`."""
        match expression:
            case Chars():
                return self._add_node(Consume(expression.charset, target))
            case Literal():
                for code_point in map(ord, reversed(expression.text)):
                    target = self._add_node(Consume(((code_point, code_point),), target))
                return target
            case Concat():
                for item in reversed(expression.items):
                    target = self._build_expression(item, target)
                return target
            case Choice():
                return self._add_node(
                    Fork([self._build_expression(option, target) for option in expression.options])
                )
            case Repeat():
                return self._build_repeat(expression, target)
            case Lookaround():
                return self._build_lookaround(expression, target)
            case Automaton():
                return self._build_automaton(expression, target)
            case Lexeme():
                return self._build_expression(expression.item, target)
            case Rule():
                return self._build_expression(expression.body, target)
        raise GrammarError(f"a {type(expression).__name__} cannot be made into an automaton")

    def _build_repeat(self, repeat: Repeat, target: int) -> int:
        if repeat is ANY_TEXT and target in (AT_END, ANY_REST):
            return ANY_REST
        if repeat.maximum is None:
            loop = Fork([target])
            start = self._add_node(loop)
            loop.targets.append(self._build_expression(repeat.item, start))
        else:
            start, last_copy = target, len(self.nodes)
            for _ in range(repeat.maximum - repeat.minimum):
                copy = self._build_expression(repeat.item, start)
                if isinstance(repeat.item, Chars) and repeat.maximum - repeat.minimum > 1:
                    self.last_copies[copy] = last_copy
                start = self._add_node(Fork([target, copy]))
        for _ in range(repeat.minimum):
            successor, start = start, self._build_expression(repeat.item, start)
            if start == successor:
                break
        return start

    def _build_lookaround(self, lookaround: Lookaround, target: int) -> int:
        if lookaround is END and target in (AT_END, ANY_REST):
            return AT_END
        if not lookaround.behind:
            return self._add_node(
                Lookahead(self._build_expression(lookaround.item, ANY_REST), lookaround.negated, target)
            )
        if lookaround.item not in self._lookbehind_numbers:
            start = self._build_expression(Concat((ANY_TEXT, lookaround.item)), AT_END)
            self._lookbehind_numbers[lookaround.item] = len(self.lookbehinds)
            self.lookbehinds.append(start)
        return self._add_node(
            Lookbehind(self._lookbehind_numbers[lookaround.item], lookaround.negated, target)
        )

    def _build_automaton(self, automaton: Automaton, target: int) -> int:
        """Pairs each state with the number of consumed edges, saturated at the largest bound."""
        accepting = set(automaton.accepting)
        last_count = automaton.minimum if automaton.maximum is None else automaton.maximum
        nodes: dict[tuple[int, int], int] = {}
        pending: list[tuple[int, int, Fork]] = []

        def get_node(state: int, count: int) -> int:
            if (state, count) not in nodes:
                fork = Fork([target] if state in accepting and count >= automaton.minimum else [])
                nodes[state, count] = self._add_node(fork)
                pending.append((state, count, fork))
            return nodes[state, count]

        start = get_node(0, 0)
        while pending:
            state, count, fork = pending.pop()
            if count != automaton.maximum:
                for label, successor in automaton.edges[state]:
                    fork.targets.append(
                        self._build_expression(label, get_node(successor, min(count + 1, last_count)))
                    )
        return start
