"""Exact token masks for GBNF grammars and regular expressions."""

from grammar_engine.batches import AdvanceResult, FillResult, advance_matchers, fill_bitmasks
from grammar_engine.diagnostics.mismatches import Mismatch
from grammar_engine.errors import (
    GbnfError,
    GrammarError,
    LarkError,
    TokenBudgetError,
    WorkLimitError,
    get_line_and_column,
)
from grammar_engine.gc_pause import pause_gc
from grammar_engine.grammar import Grammar
from grammar_engine.matcher import Matcher
from grammar_engine.token_budget import TokenBudget
from grammar_engine.vocabulary import Vocabulary, get_byte_vocabulary

__all__ = [
    "AdvanceResult",
    "FillResult",
    "GbnfError",
    "Grammar",
    "GrammarError",
    "LarkError",
    "Matcher",
    "Mismatch",
    "TokenBudget",
    "TokenBudgetError",
    "Vocabulary",
    "WorkLimitError",
    "advance_matchers",
    "fill_bitmasks",
    "get_byte_vocabulary",
    "get_line_and_column",
    "pause_gc",
]
