"""The part of a `Grammar` that a matcher loads."""

import hashlib
from functools import cached_property

from grammar_engine.core.program import TOKEN_TERMINAL
from grammar_engine.errors import NoSentenceError
from grammar_engine.expressions import Expr
from grammar_engine.transforms.flattening import (
    Program,
    find_token_terminals,
    flatten_expression,
    replace_terminals,
)
from grammar_engine.transforms.left_recursion import remove_left_recursion
from grammar_engine.vocabulary import Vocabulary

_TERMINAL_COST = 5000  # each is a mask over the vocabulary


def _require_sentence(program: Program) -> Program:
    if not program.entries["productive"][0]:
        raise NoSentenceError("the grammar has no finite sentence")
    return program


class CompiledGrammar:
    """Has no operation that needs a matcher, so that `Grammar` can depend on `Matcher`."""

    def __init__(self, expression: Expr) -> None:
        self._source = _require_sentence(flatten_expression(expression))
        self.matchable_program = remove_left_recursion(self._source)
        self.digest = hashlib.sha256(self._source.code.data).digest()

    @cached_property
    def _has_token_terminals(self) -> bool:
        return TOKEN_TERMINAL in self._source.entries["opcode"]

    def get_program(self, vocabulary: Vocabulary) -> Program:
        """Returns the program that a matcher loads, with token terminals resolved against `vocabulary`."""
        if not self._has_token_terminals:
            return self.matchable_program
        terminals = find_token_terminals(self.matchable_program)
        programs = {index: vocabulary.get_terminal_program(source) for index, source in terminals.items()}
        return _require_sentence(replace_terminals(self.matchable_program, programs))

    @cached_property
    def loading_cost(self) -> int:
        """The approximate cost of the first `Matcher`, as the symbol count of an equally costly grammar."""
        terminals = (
            set(find_token_terminals(self.matchable_program).values()) if self._has_token_terminals else ()
        )
        return self.matchable_program.size + _TERMINAL_COST * len(terminals)
