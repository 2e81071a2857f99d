"""Encodes an `Automaton` as the words that the core reads (see `core.arena.nodes`), and decodes it."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from grammar_engine import limits
from grammar_engine.core.arena.layout import UNBOUNDED
from grammar_engine.core.arena.nodes import EDGE_STARTS, STATE_COUNT
from grammar_engine.core.program import AUTOMATON_HEADER_WORDS
from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Automaton, Expr


def _compute_distances(automaton: Automaton) -> list[int]:
    sources: list[list[int]] = [[] for _ in automaton.edges]
    for state, edges in enumerate(automaton.edges):
        for _, target in edges:
            sources[target].append(state)
    distances = [UNBOUNDED] * len(sources)
    queue = deque(automaton.accepting)
    for state in queue:
        distances[state] = 0
    while queue:
        state = queue.popleft()
        for source in sources[state]:
            if distances[source] == UNBOUNDED:
                distances[source] = distances[state] + 1
                queue.append(source)
    return distances


def compute_shortest_paths(automaton: Automaton) -> np.ndarray:
    """[m, state]: the length of the shortest accepted path from `state` with at least m edges."""
    state_count = len(automaton.edges)
    if state_count * automaton.minimum > limits.MAX_AUTOMATON_TABLE:
        raise GrammarError(
            f"a minimum length of {automaton.minimum} is too large for a pattern of {state_count} states"
        )
    shortest = np.full((automaton.minimum + 1, state_count), UNBOUNDED, np.int64)
    shortest[0] = _compute_distances(automaton)
    if automaton.minimum:
        pairs = [(state, target) for state, edges in enumerate(automaton.edges) for _, target in edges]
        sources, targets = np.array(pairs, np.int64).reshape(-1, 2).T
        for minimum in range(1, automaton.minimum + 1):
            np.minimum.at(shortest[minimum], sources, shortest[minimum - 1][targets] + 1)
    return shortest


def encode_automaton(automaton: Automaton, maximum: int) -> tuple[list[Expr], list[int]] | None:
    """The labels and numbers of its entry, or None if it matches nothing."""
    shortest = compute_shortest_paths(automaton)
    if shortest[-1, 0] > min(maximum, UNBOUNDED - 1):
        return None
    labels: dict[Expr, int] = {}
    first_edge = EDGE_STARTS + len(automaton.edges) + 1
    edge_starts, edge_words = [first_edge], []
    for edges in automaton.edges:
        for label, target in edges:
            edge_words += [labels.setdefault(label, len(labels)), target]
        edge_starts.append(first_edge + len(edge_words))
    excess = shortest - np.arange(len(shortest))[:, None]
    slack = int(excess[shortest != UNBOUNDED].max())
    header = [automaton.minimum, maximum, int(shortest[-1, 0] == 0), len(automaton.edges), slack]
    return list(labels), header + edge_starts + edge_words + shortest.ravel().tolist()


def decode_automaton(labels: Sequence[Expr], numbers: Sequence[int], maximum: int | None) -> Automaton:
    table = numbers[AUTOMATON_HEADER_WORDS:]
    states = range(table[STATE_COUNT])
    starts = table[EDGE_STARTS : EDGE_STARTS + len(states) + 1]
    edges = [
        [(labels[table[pair]], table[pair + 1]) for pair in range(starts[state], starts[state + 1], 2)]
        for state in states
    ]
    accepting = {state for state in states if table[starts[-1] + state] == 0}
    return Automaton(edges, accepting, numbers[0], maximum)
