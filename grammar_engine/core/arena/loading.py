"""Loads a program into an arena as nodes."""

import numpy as np

from grammar_engine.core import program
from grammar_engine.core.arena.interning import allocate_node, intern_list
from grammar_engine.core.arena.layout import (
    CHOICE,
    EMPTY,
    FAIL,
    FIRST_BYTE_NODE,
    RULE,
    TABLE,
    TOKENS,
    Arena,
    push_word,
)
from grammar_engine.core.arena.member_tables import build_member_table, make_subset, make_unordered
from grammar_engine.core.arena.nodes import (
    make_byte_range,
    make_choice,
    make_concat,
    make_lexeme,
    make_repeat,
    make_series,
    make_walk,
)
from grammar_engine.core.arena.utf8 import make_characters
from grammar_engine.core.jit import Int32Array, allocating, kernel
from grammar_engine.core.program import Entries, get_child, get_number_slice

# A larger choice is not merged into its parent: a chain of nested choices would take quadratic memory.
_MAX_MERGED_OPTIONS = 64


@kernel
def _allocate_rule(arena: Arena, body: int, nullable: bool) -> int:
    rule = allocate_node(arena, RULE, body, 0)
    arena.nodes[rule].nullable = nullable
    return rule


@kernel
def _build_node(arena: Arena, opcode: int, start: int, numbers: Int32Array) -> int:
    """Returns the node of one entry, whose children are on the stack from `start`."""
    children = arena.stack[start : arena.stack_top]
    bounds = (int(numbers[0]), int(numbers[1])) if len(numbers) >= 2 else (0, 0)
    node = EMPTY
    if opcode == program.LITERAL:
        for byte in numbers[::-1]:
            node = make_concat(arena, FIRST_BYTE_NODE + byte, node)
    elif opcode == program.CONCAT:
        for child in children[::-1]:
            node = make_concat(arena, child, node)
    elif opcode == program.CHARS:
        node = make_characters(arena, numbers)
    elif opcode == program.BYTE_RANGE:
        node = make_byte_range(arena, *bounds)
    elif opcode == program.CHOICE:
        for index, child in enumerate(children):
            if arena.nodes[child].kind == CHOICE and arena.nodes[child].right > _MAX_MERGED_OPTIONS:
                children[index] = _allocate_rule(arena, child, arena.nodes[child].nullable)
        node = make_choice(arena, start)
    elif opcode == program.REPEAT:
        node = make_repeat(arena, children[0], *bounds)
    elif opcode == program.RULE:
        node = children[0]
    elif opcode == program.LEXEME:
        node = make_lexeme(arena, children[0])
    elif opcode == program.DISTINCT:
        # The lexeme separates the initial exclusions from the trie of used values that extends them.
        excluded = make_lexeme(arena, children[-1])
        arena.stack_top -= 1
        node = make_series(
            arena, intern_list(arena, TABLE, start, len(children) - 1, False, 0), excluded, *bounds
        )
    elif opcode == program.MEMBER_LIST:
        node = build_member_table(arena, start, numbers)
    elif opcode == program.SUBSET:
        node = make_subset(arena, children[0], FAIL, *bounds)
    elif opcode == program.UNORDERED:
        node = make_unordered(arena, children[0], EMPTY, children[1], children[2])
    elif opcode == program.NON_EMPTY:
        node = _allocate_rule(arena, children[0], False)
    elif opcode == program.TOKENS:
        for word in numbers:
            push_word(arena, word)
        node = intern_list(arena, TOKENS, start, 0, False, 0)
    else:
        for word in numbers[program.AUTOMATON_HEADER_WORDS :]:
            push_word(arena, word)
        table = intern_list(arena, TABLE, start, len(children), False, 0)
        node = make_walk(arena, table, 0, *bounds)
    arena.stack_top = start
    return node


@allocating
def load_program(arena: Arena, code: Int32Array, entries: Entries, order: Int32Array) -> int:
    """Returns the start state. Interns all but the rules that close a cycle, so grammars share nodes."""
    nodes = np.zeros(len(entries), np.int32)
    for index in range(len(entries)):
        if entries[index].closes_cycle and entries[index].has_text:
            nodes[index] = _allocate_rule(arena, FAIL, entries[index].nullable)
        elif entries[index].nullable:
            nodes[index] = EMPTY
    for index in order:
        entry = entries[index]
        if not entry.has_text:
            continue
        for position in range(entry.child_count):
            child = get_child(code, entries, index, position)
            starts_lexeme = entries[child].needs_lexeme and not entry.needs_lexeme
            push_word(arena, make_lexeme(arena, nodes[child]) if starts_lexeme else nodes[child])
        node = _build_node(arena, entry.opcode, 0, code[get_number_slice(entries, index)])
        if entry.closes_cycle:
            arena.nodes[nodes[index]].left = node
        else:
            nodes[index] = node
    return make_lexeme(arena, nodes[0]) if entries[0].needs_lexeme else nodes[0]
