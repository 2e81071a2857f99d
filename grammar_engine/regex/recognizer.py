"""Lazy subset construction for automata with assertions.

A thread is a node that consumes a character, with its undecided lookaheads, each of which is itself a set
of threads. Lookbehinds run in parallel from the start of the text, so their result is available at any
position.
"""

from operator import itemgetter

from grammar_engine import charsets
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Expr
from grammar_engine.regex.alphabet import Alphabet
from grammar_engine.regex.limits import MAX_THREAD_STEPS
from grammar_engine.regex.nfa import ANY_REST, AT_END, Consume, Fork, Lookahead, Lookbehind, Nfa

# Each guard is (threads, whether they must fail).
Guards = frozenset[tuple["Threads", bool]]
Threads = frozenset[tuple[int, Guards]]
# The threads of each lookbehind, then those of the expression.
State = tuple[Threads, ...]
# Whether each lookbehind matches at the current position.
Context = tuple[bool, ...]

_UNGUARDED: Guards = frozenset()
_ACCEPTS_ANY_REST = (ANY_REST, _UNGUARDED)
_EVERYTHING: Threads = frozenset([_ACCEPTS_ANY_REST])


class Recognizer:
    """Caches its transitions. Use one per task: the work limit applies to the object's lifetime."""

    def __init__(self, expression: Expr) -> None:
        nfa = Nfa(expression)
        self._nodes = nfa.nodes
        self._last_copies = nfa.last_copies
        consumers = {number: node for number, node in enumerate(nfa.nodes) if isinstance(node, Consume)}
        self.alphabet = Alphabet({node.charset for node in consumers.values()})
        self._consumers = {
            number: (self.alphabet.symbols_by_label[node.charset], node.target)
            for number, node in consumers.items()
        }
        self._closures: dict[tuple[int, Context], Threads] = {}
        self._steps: dict[tuple[Threads, int, Context], Threads] = {}
        self._moves: dict[tuple[State, str], State] = {}
        self._labels: dict[Threads, frozenset[int]] = {}
        self._remaining_steps = MAX_THREAD_STEPS

        state: State = ()
        for node in (*nfa.lookbehinds, nfa.start):
            state += (self._compute_closure(node, tuple(map(_accepts, state))),)
        self.start = state

    def matches(self, text: str) -> bool:
        state = self.start
        for character in text:
            move = (state, character)
            if move not in self._moves:
                self._moves[move] = self.get_next_state(state, self.alphabet.get_symbol(character))
            state = self._moves[move]
            if not state[-1]:
                return False
        return self.accepts(state)

    def accepts(self, state: State) -> bool:
        return _accepts(state[-1])

    def get_next_state(self, state: State, symbol: int) -> State:
        if len(state) == 1:
            return (self._step_threads(state[0], symbol, ()),)
        next_state: State = ()
        for threads in state:
            next_state += (self._step_threads(threads, symbol, tuple(map(_accepts, next_state))),)
        return next_state

    def get_transitions(self, state: State) -> list[tuple[int, State]]:
        """Returns (symbols, next state) pairs for the symbols that keep some thread alive."""
        groups = [self.alphabet.symbols_by_label[charsets.ANY]]
        for label in frozenset().union(*map(self._get_labels, state)):
            groups = [part for group in groups for part in (group & label, group & ~label) if part]
            self._record_work(len(groups))
        moves = [(group, self.get_next_state(state, group & -group)) for group in groups]
        return [(group, next_state) for group, next_state in moves if next_state[-1]]

    def _get_labels(self, threads: Threads) -> frozenset[int]:
        if threads not in self._labels:
            labels = {self._consumers[node][0] for node, _ in threads}
            for _, guards in threads:
                for guard, _ in guards:
                    labels |= self._get_labels(guard)
            self._labels[threads] = frozenset(labels)
        return self._labels[threads]

    def _step_threads(self, threads: Threads, symbol: int, context: Context) -> Threads:
        cached = self._steps.get((threads, symbol, context))
        if cached is not None:
            return cached
        moved: set[tuple[int, Guards]] = set()
        merged = 0
        for node, guards in threads:
            label, target = self._consumers[node]
            if not label & symbol:
                continue
            if not guards:
                moved |= (reached := self._compute_closure(target, context))
                merged += len(reached)
                continue
            undecided = _select_undecided(
                [(self._step_threads(guard, symbol, context), fail) for guard, fail in guards]
            )
            if undecided is not None:
                reached = self._compute_closure(target, context)
                moved.update((end, next_guards | undecided) for end, next_guards in reached)
                self._record_work(len(reached) // 4)
            self._record_work(4 * len(guards))
        # Each thread may reach all the others, as in `(a?){900}`. Merging sets is far cheaper than a move.
        self._record_work(len(threads) + len(moved) + merged // 32)
        self._steps[threads, symbol, context] = next_state = _simplify_threads(self._remove_subsumed(moved))
        return next_state

    def _remove_subsumed(self, threads: set[tuple[int, Guards]]) -> set[tuple[int, Guards]]:
        """Keeps one thread for each count. Otherwise `(.{1,63}\\.)+` has a state for each set of offsets."""
        if not self._last_copies or len(threads) < 2:
            return threads
        copies = sorted((thread for thread in threads if thread[0] in self._last_copies), key=itemgetter(0))
        max_copies = {(self._last_copies[node], guards): (node, guards) for node, guards in copies}
        return threads.difference(copies).union(max_copies.values())

    def _compute_closure(self, start: int, context: Context) -> Threads:
        cached = self._closures.get((start, context))
        if cached is not None:
            return cached
        seen = set()
        unvisited = [(start, _UNGUARDED)]
        while unvisited:
            thread = number, guards = unvisited.pop()
            if thread in seen:
                continue
            seen.add(thread)
            self._record_work(1)
            node = self._nodes[number]
            if isinstance(node, Fork):
                unvisited += [(target, guards) for target in node.targets]
            elif isinstance(node, Lookahead):
                undecided = _select_undecided([(self._compute_closure(node.start, context), node.negated)])
                if undecided is not None:
                    unvisited.append((node.target, guards | undecided))
            elif isinstance(node, Lookbehind) and context[node.lookbehind] != node.negated:
                unvisited.append((node.target, guards))
        threads = _simplify_threads({thread for thread in seen if thread[0] in self._consumers})
        self._closures[start, context] = threads
        return threads

    def _record_work(self, steps: int) -> None:
        self._remaining_steps -= steps
        if self._remaining_steps < 0:
            raise GrammarError(f"the automaton takes more than {MAX_THREAD_STEPS:,} steps to build")


def _simplify_threads(threads: set[tuple[int, Guards]]) -> Threads:
    return _EVERYTHING if _ACCEPTS_ANY_REST in threads else frozenset(threads)


def _select_undecided(guards: list[tuple[Threads, bool]]) -> Guards | None:
    """Returns the guards that still depend on the remaining text, or None if one is violated."""
    undecided = []
    for threads, must_fail in guards:
        if threads and threads is not _EVERYTHING:
            undecided.append((threads, must_fail))
        elif bool(threads) == must_fail:
            return None
    return frozenset(undecided)


def _accepts(threads: Threads) -> bool:
    for node, guards in threads:
        if node in (AT_END, ANY_REST) and all(_accepts(guard) != must_fail for guard, must_fail in guards):
            return True
    return False
