"""Restricts how the sentences of a grammar start.

The grammar is run against a DFA. A subexpression whose sentences all lead to one state is reused as it is,
so only those that the DFA has to split are copied. No function accepts a left-recursive expression.
A token terminal counts as its name, or as the text that `token_texts` gives for its id.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from grammar_engine import charsets
from grammar_engine import expressions as ex
from grammar_engine.core.program import RULE
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import EMPTY, NOTHING, Automaton, Chars, Concat, Expr, Literal, Rule
from grammar_engine.gbnf.token_terminals import parse_id_ranges
from grammar_engine.grammar import Grammar
from grammar_engine.regex import subtract_expression
from grammar_engine.regex.assertions import ANY_TEXT
from grammar_engine.regex.dfa import build_dfa
from grammar_engine.transforms.flattening import unflatten_program

__all__ = ["RestrictionError", "exclude_prefix", "grammar_to_expression", "remove_prefix", "require_prefix"]

_MAX_ADDED_SIZE = 600_000  # in the units of `limits.MAX_GRAMMAR_SIZE`
_COPIED_RULE_SIZE = 4  # a rule, a pair and a terminal
_MAX_ANALYSIS_DEPTH = 100
_REJECTED = -1  # the DFA's implicit dead state


class RestrictionError(GrammarError):
    """The start of a grammar cannot be compared with a text, or the result would exceed the size limit."""


def grammar_to_expression(grammar: Grammar) -> Expr:
    """An expression of the same language and size as `grammar`, without left recursion."""
    program = grammar.matchable_program
    rules = unflatten_program(program)
    for index in (program.entries["has_text"] == 0).nonzero()[0]:  # these may still call themselves
        rules[index].body = EMPTY if program.entries["nullable"][index] else NOTHING
    # `unflatten_program` wraps every entry in a rule, which would count towards the size limit.
    wrappers = (program.entries["opcode"] != RULE).nonzero()[0]
    bodies: dict[Expr, Expr] = {rules[index]: rules[index].body for index in wrappers}
    for rule in rules:
        match body := rule.body:
            case Concat(items) if items:
                body.items = [bodies.get(item, item) for item in items]
            case ex.Choice(options) if options:
                body.options = [bodies.get(option, option) for option in options]
            case ex.Repeat(item):
                body.item = bodies.get(item, item)
            case Rule():
                rule.body = bodies.get(body, body)
    return rules[0]


def require_prefix(expression: Expr, prefix: Expr, token_texts: Mapping[int, str] | None = None) -> Expr:
    """The sentences of `expression` that start with a sentence of the regular expression `prefix`."""
    dfa = _Dfa(build_dfa(Concat((prefix, ANY_TEXT))), token_texts or {})
    return _Restriction(dfa, _MAX_ADDED_SIZE, keeps_start=True).restrict_expression(expression)


def exclude_prefix(expression: Expr, prefix: Expr, max_added_size: int = _MAX_ADDED_SIZE) -> Expr:
    """The sentences of `expression` that start with no sentence of the regular expression `prefix`."""
    dfa = _Dfa(subtract_expression(ANY_TEXT, Concat((prefix, ANY_TEXT))), {})
    return _Restriction(dfa, max_added_size, keeps_start=True).restrict_expression(expression)


def remove_prefix(expression: Expr, prefix: str, token_texts: Mapping[int, str] | None = None) -> Expr:
    """The left quotient: what follows `prefix` in the sentences of `expression` that start with it."""
    dfa = _Dfa(build_dfa(Concat((Literal(prefix), ANY_TEXT))), token_texts or {})
    return _Restriction(dfa, _MAX_ADDED_SIZE, keeps_start=False).restrict_expression(expression)


class _Dfa:
    def __init__(self, automaton: Automaton, token_texts: Mapping[int, str]) -> None:
        self.transitions = [
            [(label.charset, target) for label, target in edges if isinstance(label, Chars)]
            for edges in automaton.edges
        ]
        self.accepting = set(automaton.accepting)
        self.absorbing = {_REJECTED} | {
            state for state in self.accepting if self.transitions[state] == [(charsets.ANY, state)]
        }
        self._token_texts = token_texts
        self._end_states: dict[tuple[Expr, int], set[int] | None] = {}

    def read_text(self, state: int, text: str) -> int:
        for code_point in map(ord, text):
            if state in self.absorbing:
                break
            for label, target in self.transitions[state]:
                if any(low <= code_point <= high for low, high in label):
                    state = target
                    break
            else:
                return _REJECTED
        return state

    def get_token_text(self, source: str) -> str | None:
        if not source.startswith("!"):
            match parse_id_ranges(source):
                case None:
                    return source
                case [(low, high)] if low == high:
                    return self._token_texts.get(low)
        return None

    def find_end_states(self, expression: Expr, starts: Iterable[int], depth: int = 0) -> set[int] | None:
        """A superset of the states that the sentences of `expression` lead to, or None if it is unknown."""
        ends: set[int] = set()
        for state in starts:
            if state in self.absorbing:
                ends.add(state)
                continue
            key = expression, state
            if key not in self._end_states and depth < _MAX_ANALYSIS_DEPTH:
                self._end_states[key] = None  # the result for a recursive use
                self._end_states[key] = self._compute_end_states(expression, state, depth + 1)
            if (found := self._end_states.get(key)) is None:
                return None
            ends |= found
        return ends

    def _compute_end_states(self, expression: Expr, state: int, depth: int) -> set[int] | None:
        match expression:
            case Literal(text):
                return {self.read_text(state, text)}
            case Chars(charset):
                ends = set()
                for label, target in self.transitions[state]:
                    if charsets.intersect(charset, label):
                        ends.add(target)
                        charset = charsets.intersect(charset, charsets.complement(label))
                return ends | {_REJECTED} if charset else ends
            case ex.TokenTerminal(source) if (token_text := self.get_token_text(source)) is not None:
                return {self.read_text(state, token_text)}
            case Rule(body=item) | ex.Lexeme(item) | ex.NonEmpty(item):
                return self.find_end_states(item, [state], depth)
            case ex.Choice(options):
                return self._search_product([[(option, 1) for option in options], []], {1}, state, depth)
            case ex.Repeat(item, minimum):
                return self._search_product(
                    [[(item, 1)], [(item, 1)]], {1} if minimum else {0, 1}, state, depth
                )
            case Automaton(edges, accepting):
                return self._search_product(edges, set(accepting), state, depth)
            case Concat(items):
                states: set[int] | None = {state}
                for item in items:
                    if states is None or states <= self.absorbing:
                        break
                    states = self.find_end_states(item, states, depth)
                return states
        return None

    def _search_product(
        self, edges: Sequence[Sequence[tuple[Expr, int]]], accepting: set[int], state: int, depth: int
    ) -> set[int] | None:
        """The end states of the automaton with `edges`, by a search of its product with this DFA."""
        pending, visited = [(0, state)], {(0, state)}
        for node, current in pending:
            for label, target in () if current in self.absorbing else edges[node]:
                if (ends := self.find_end_states(label, [current], depth)) is None:
                    return None
                discovered = {(target, end) for end in ends} - visited
                visited |= discovered
                pending += discovered
        return {end for node, end in visited if node in accepting or end in self.absorbing}


class _Stack(NamedTuple):
    """A parser stack: `top` from `progress` on, then the stack with the id `below`."""

    top: Expr
    progress: int  # the number of consumed characters, items or repetitions, or an automaton's state
    below: int


_DONE = 0
_NON_EMPTY_GUARD = Rule("")  # a frame without sentences, removed once a frame above it consumes input


class _Restriction:
    """Builds one rule for each reachable pair of a parser stack and a DFA state."""

    def __init__(self, dfa: _Dfa, max_added_size: int, keeps_start: bool) -> None:
        self._dfa = dfa
        self._size_budget = max_added_size
        self._keeps_start = keeps_start
        self._stacks = [_Stack(EMPTY, 0, _DONE)]
        self._unguarded_stacks = [_DONE]  # each stack without its `_NON_EMPTY_GUARD` frames
        self._stack_ids: dict[_Stack, int] = {}
        self._rules: dict[tuple[int, int], Rule] = {}
        self._pending_rules: list[tuple[Rule, int, int]] = []
        self._has_sentence = False

    def restrict_expression(self, expression: Expr) -> Expr:
        ends = self._dfa.find_end_states(expression, [0])
        if self._keeps_start and ends and ends <= self._dfa.accepting:
            return expression
        root = self._get_rule(self._push_frame(expression, 0, _DONE), 0)
        while self._pending_rules:
            rule, stack, state = self._pending_rules.pop()
            rule.body = self._build_body(stack, state)
        return root if self._has_sentence else NOTHING

    def _push_frame(self, top: Expr, progress: int, below: int) -> int:
        stack = _Stack(top, progress, below)
        if stack not in self._stack_ids:
            stack_id = self._stack_ids[stack] = len(self._stacks)
            self._stacks.append(stack)
            self._unguarded_stacks.append(stack_id)
            if top is _NON_EMPTY_GUARD:
                self._unguarded_stacks[stack_id] = self._unguarded_stacks[below]
            elif self._unguarded_stacks[below] != below:
                self._unguarded_stacks[stack_id] = self._push_frame(
                    top, progress, self._unguarded_stacks[below]
                )
        return self._stack_ids[stack]

    def _get_rule(self, stack: int, state: int) -> Expr:
        if (stack, state) not in self._rules:
            self._record_size(_COPIED_RULE_SIZE)
            self._rules[stack, state] = Rule("start")
            self._pending_rules.append((self._rules[stack, state], stack, state))
        return self._rules[stack, state]

    def _record_size(self, size: int) -> None:
        self._size_budget -= size
        if self._size_budget < 0:
            raise RestrictionError("there are too many ways for the grammar to start")

    def _build_body(self, stack: int, state: int) -> Expr:
        dfa = self._dfa
        if stack == _DONE:
            self._has_sentence |= state in dfa.accepting
            return EMPTY if state in dfa.accepting else NOTHING
        top, progress, below = self._stacks[stack]
        if state in dfa.absorbing:
            self._record_size(_get_shallow_size(top) if progress else 0)
            return Concat((_make_suffix(top, progress), self._get_rule(below, state)))
        if not progress and (end := self._find_only_end_state(top, state, below)) is not None:
            return self._consume_terminal(top, below, end)
        match top:
            case Chars(charset):
                subsets = [(charsets.intersect(charset, label), end) for label, end in dfa.transitions[state]]
                self._record_size(sum(2 * len(subset) for subset, _ in subsets))
                return ex.make_choice(
                    self._consume_terminal(Chars(subset), below, end) for subset, end in subsets if subset
                )
            case Literal(text) if progress < len(text):
                rest = self._push_frame(top, progress + 1, below)
                return self._consume_terminal(
                    Literal(text[progress]), rest, dfa.read_text(state, text[progress])
                )
            case ex.TokenTerminal(source):
                if (token_text := dfa.get_token_text(source)) is None:
                    raise RestrictionError(f"the grammar may start with {source}, which could be any text")
                return self._consume_terminal(top, below, dfa.read_text(state, token_text))
            case ex.Choice(options):
                return self._split_choice(options, below, state)
        return ex.make_choice(
            self._get_rule(expanded, state) for expanded in self._expand_stack(top, progress, below)
        )

    def _find_only_end_state(self, expression: Expr, state: int, below: int) -> int | None:
        """Returns the state after `expression` if it can be reused or dropped as a whole, else None."""
        ends = self._dfa.find_end_states(expression, [state])
        if ends is None or len(ends) > 1:
            return None
        end = min(ends, default=_REJECTED)
        may_be_wrongly_empty = end == state and self._unguarded_stacks[below] != below
        return end if end == _REJECTED or (self._keeps_start and not may_be_wrongly_empty) else None

    def _split_choice(self, options: Sequence[Expr], below: int, state: int) -> Expr:
        by_end_state = defaultdict(list)
        for option in options:
            by_end_state[self._find_only_end_state(option, state, below)].append(option)
        self._record_size(len(options) - len(by_end_state.pop(_REJECTED, ())))
        return ex.make_choice(
            ex.make_choice(self._get_rule(self._push_frame(option, 0, below), state) for option in group)
            if end is None
            else self._consume_terminal(ex.make_choice(group), below, end)
            for end, group in by_end_state.items()
        )

    def _expand_stack(self, top: Expr, progress: int, below: int) -> list[int]:
        """Returns the stacks that are equivalent to one with a compound or finished `top`."""

        def push_child(first: Expr, next_progress: int) -> int:
            return self._push_frame(first, 0, self._push_frame(top, next_progress, below))

        match top:
            case Rule(body=item) | ex.Lexeme(item):
                return [self._push_frame(item, 0, below)]
            case ex.NonEmpty(item):
                return [self._push_frame(item, 0, self._push_frame(_NON_EMPTY_GUARD, 0, below))]
            case Concat(items) if progress + 1 < len(items):
                return [push_child(items[progress], progress + 1)]
            case Concat(items) if items:
                return [self._push_frame(items[-1], 0, below)]  # right recursion must not grow the stack
            case Concat() | Literal():
                return [below]
            case ex.Repeat(item, minimum, maximum):
                ends = [below] if progress >= minimum else []
                if progress + 1 == maximum:
                    return [*ends, self._push_frame(item, 0, below)]
                count = min(progress + 1, minimum) if maximum is None else progress + 1
                return ends if maximum == 0 else [*ends, push_child(item, count)]
            case Automaton(edges, accepting, 0, None):
                ends = [below] if progress in accepting else []
                return [*ends, *(push_child(label, target) for label, target in edges[progress])]
        raise RestrictionError("the grammar's start is not context-free")

    def _consume_terminal(self, terminal: Expr, stack: int, state: int) -> Expr:
        if state == _REJECTED:
            return NOTHING
        rest = self._get_rule(self._unguarded_stacks[stack], state)
        return Concat((terminal, rest)) if self._keeps_start else rest


def _get_shallow_size(expression: Expr) -> int:
    """An upper estimate of the size of the copy that `_make_suffix` makes."""
    match expression:
        case Literal(text):
            return len(text.encode())
        case Concat(items):
            return len(items)
        case Automaton(edges):
            return sum(map(len, edges))
    return 1


def _make_suffix(expression: Expr, progress: int) -> Expr:
    match expression:
        case Literal(text) if progress:
            return Literal(text[progress:])
        case Concat(items) if progress:
            return Concat(items[progress:])
        case ex.Repeat(item, minimum, maximum) if progress:
            return ex.Repeat(item, max(minimum - progress, 0), maximum and maximum - progress)
        case Automaton(edges, accepting) if progress:
            swapped = {0: progress, progress: 0}  # state 0 is the start
            return Automaton(
                [
                    [
                        (label, swapped.get(target, target))
                        for label, target in edges[swapped.get(state, state)]
                    ]
                    for state in range(len(edges))
                ],
                {swapped.get(state, state) for state in accepting},
            )
    return expression
