"""Deterministic automata over code points, and their algebra.

A `Dfa` is an `Automaton` whose labels are disjoint `Chars` and whose edges are not counted. Those made
here are minimal and have no dead ends, so they have no accepting state if they match nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, cast

from grammar_engine import charsets
from grammar_engine.charsets import CharSet
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Automaton, Chars, Expr
from grammar_engine.regex.alphabet import Alphabet
from grammar_engine.regex.limits import MAX_DFA_STATES
from grammar_engine.regex.minimization import Table, minimize_automaton
from grammar_engine.regex.recognizer import Recognizer

Dfa = Automaton
_State = TypeVar("_State", bound=Hashable)
_REJECTED = -1


def build_dfa(expression: Expr) -> Dfa:
    """`expression` may contain assertions, but must not be recursive."""
    recognizer = Recognizer(expression)
    return explore_states(
        recognizer.start, recognizer.get_transitions, recognizer.accepts, recognizer.alphabet
    )


def explore_states[State: Hashable](
    start: State,
    get_transitions: Callable[[State], Iterable[tuple[int, State]]],
    accepts: Callable[[State], bool],
    alphabet: Alphabet,
) -> Dfa:
    """Builds the DFA of the states reachable from `start`. `get_transitions` yields (symbols, state)."""
    state_ids = {start: 0}
    states = [start]
    successors: Table = []
    for state in states:
        moves: dict[int, int] = defaultdict(int)
        for symbols, next_state in get_transitions(state):
            state_id = state_ids.setdefault(next_state, len(states))
            if state_id == len(states):
                states.append(next_state)
            moves[state_id] |= symbols
        successors.append(moves)
        _check_size(len(states))
    accepting = {state_id for state_id, state in enumerate(states) if accepts(state)}
    return minimize_automaton(successors, accepting, alphabet)


def intersect_automata(required: Sequence[Dfa], forbidden: Sequence[Dfa] = ()) -> Dfa:
    """The texts of all of `required` and none of `forbidden`."""
    if len(required) == 1 and not forbidden:
        return required[0]
    automata = [*required, *forbidden]
    labels = {_get_charset(label) for dfa in automata for moves in dfa.edges for label, _ in moves}
    alphabet = Alphabet(labels | {charsets.ANY})
    every_symbol = alphabet.symbols_by_label[charsets.ANY]
    tables = [
        [
            [(alphabet.symbols_by_label[_get_charset(label)], target) for label, target in moves]
            for moves in dfa.edges
        ]
        for dfa in automata
    ]
    for table in tables[len(required) :]:
        table.append([])  # The state `_REJECTED`.
        for moves in table:
            moves.append((every_symbol - sum(symbols for symbols, _ in moves), _REJECTED))
    accepting = [set(dfa.accepting) for dfa in automata]
    expected_results = [True] * len(required) + [False] * len(forbidden)

    def get_transitions(state: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
        moves: list[tuple[int, tuple[int, ...]]] = [(every_symbol, ())]
        for table, component in zip(tables, state, strict=True):
            moves = [
                (symbols & label, (*targets, target))
                for symbols, targets in moves
                for label, target in table[component]
                if symbols & label
            ]
        return moves

    def accepts(state: tuple[int, ...]) -> bool:
        return [
            component in final for component, final in zip(state, accepting, strict=True)
        ] == expected_results

    return explore_states((0,) * len(automata), get_transitions, accepts, alphabet)


def has_common_text(first: Dfa, second: Dfa) -> bool:
    """Whether some text is in both. Much faster than `intersect_automata` if they diverge early."""
    pairs = [(0, 0)]
    seen = set(pairs)
    while pairs:
        state, other_state = pairs.pop()
        if state in first.accepting and other_state in second.accepting:
            return True
        for label, target in first.edges[state]:
            for other_label, other_target in second.edges[other_state]:
                pair = (target, other_target)
                if pair not in seen and charsets.intersect(_get_charset(label), _get_charset(other_label)):
                    seen.add(pair)
                    pairs.append(pair)
        _check_size(len(seen))
    return False


def _get_charset(label: Expr) -> CharSet:
    return cast(Chars, label).charset


def _check_size(states: int) -> None:
    if states > MAX_DFA_STATES:
        raise GrammarError(f"the automaton needs more than {MAX_DFA_STATES:,} states")
