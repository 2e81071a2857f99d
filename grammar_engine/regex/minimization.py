"""Converts a DFA over symbols to the minimal DFA over code points."""

from collections import defaultdict
from functools import cache

from grammar_engine.expressions import Automaton, Chars
from grammar_engine.regex.alphabet import Alphabet

# For each state, the symbols that lead to (or come from) each other state.
Table = list[dict[int, int]]


def minimize_automaton(successors: Table, accepting: set[int], alphabet: Alphabet) -> Automaton:
    if not accepting:
        return Automaton([[]], ())
    block_of = _partition_states(successors, accepting)

    @cache
    def get_label(symbols: int) -> Chars:
        return Chars(alphabet.get_charset(symbols))

    # Numbered in order of discovery, so that equal languages give equal automata.
    state_ids = {block_of[0]: 0}
    representatives = [0]
    edges = []
    for state in representatives:
        merged: dict[int, int] = defaultdict(int)
        for target, symbols in sorted(successors[state].items(), key=lambda move: move[1] & -move[1]):
            if target in block_of:
                if block_of[target] not in state_ids:
                    state_ids[block_of[target]] = len(state_ids)
                    representatives.append(target)
                merged[state_ids[block_of[target]]] |= symbols
        edges.append([(get_label(symbols), target) for target, symbols in merged.items()])
    return Automaton(edges, frozenset(state_ids[block_of[state]] for state in accepting))


def _partition_states(successors: Table, accepting: set[int]) -> dict[int, int]:
    """Maps each state that can reach acceptance to its equivalence class (Hopcroft, 1971)."""
    predecessors: Table = [{} for _ in successors]
    for state, moves in enumerate(successors):
        for target, symbols in moves.items():
            predecessors[target][state] = symbols

    live = _find_live_states(accepting, predecessors)
    blocks = [set(accepting), live - accepting]
    block_of = {state: int(state not in accepting) for state in live}
    splitters = {0, 1}
    while splitters:
        into_splitter: dict[int, int] = defaultdict(int)
        for target in blocks[splitters.pop()]:
            for state, symbols in predecessors[target].items():
                into_splitter[state] |= symbols
        groups = defaultdict(set)
        for state, symbols in into_splitter.items():
            groups[block_of[state], symbols].add(state)
        for (block, _), group in groups.items():
            if len(group) == len(blocks[block]):
                continue
            blocks[block] -= group
            block_of.update(dict.fromkeys(group, len(blocks)))
            new_is_needed = block in splitters or len(group) <= len(blocks[block])
            splitters.add(len(blocks) if new_is_needed else block)
            blocks.append(group)
    return block_of


def _find_live_states(accepting: set[int], predecessors: Table) -> set[int]:
    reached = set(accepting)
    unvisited = list(accepting)
    while unvisited:
        new = predecessors[unvisited.pop()].keys() - reached
        reached |= new
        unvisited += new
    return reached
