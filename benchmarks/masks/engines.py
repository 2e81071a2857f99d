"""gramserve and its peers behind one interface, each through its fastest public calls."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Sequence(NamedTuple):
    """One text's matcher. `fill(*fill_arguments)` writes the next mask into the engine's `row`."""

    fill: Callable[..., Any]
    fill_arguments: tuple
    advance: Callable[[int], bool]
    is_complete: Callable[[], bool]


def _allocate_row(tokenizer):
    return np.zeros((len(tokenizer) + 31) // 32, np.int32)


class Gramserve:
    def __init__(self, tokenizer):
        from grammar_engine import Grammar, Matcher, Vocabulary
        from schema_converter import schema_to_grammar

        self.from_schema, self.from_gbnf, self.matcher_type = schema_to_grammar, Grammar.from_gbnf, Matcher
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.row = _allocate_row(tokenizer)

    def start_sequence(self, grammar):
        matcher = self.matcher_type(grammar, self.vocabulary)
        return Sequence(matcher.fill_bitmask, (self.row,), matcher.advance, lambda: matcher.is_complete)


class Llguidance:
    def __init__(self, tokenizer):
        import llguidance
        import llguidance.hf

        self.library = llguidance
        self.tokenizer = llguidance.hf.from_tokenizer(tokenizer)
        self.row = _allocate_row(tokenizer)

    def _compile(self, grammar):
        matcher = self.library.LLMatcher(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def from_schema(self, schema):
        return self._compile(self.library.LLMatcher.grammar_from_json_schema(schema))

    def from_gbnf(self, text):
        return self._compile(self.library.grammar_from("gbnf", text))

    def start_sequence(self, unused_matcher):
        matcher = unused_matcher.deep_copy()
        pointer = (self.row.ctypes.data, self.row.nbytes)
        return Sequence(matcher.unsafe_compute_mask_ptr, pointer, matcher.consume_token, matcher.is_accepting)


class Xgrammar:
    def __init__(self, tokenizer):
        import torch
        import xgrammar

        torch.set_num_threads(1)
        self.library = xgrammar
        self.compiler = xgrammar.GrammarCompiler(
            xgrammar.TokenizerInfo.from_huggingface(tokenizer), max_threads=1
        )
        self.from_gbnf = self.compiler.compile_grammar
        self.row = _allocate_row(tokenizer)
        self.bitmask = torch.from_numpy(self.row[None])

    def from_schema(self, schema):
        return self.compiler.compile_json_schema(json.dumps(schema), strict_mode=False)

    def start_sequence(self, compiled):
        matcher = self.library.GrammarMatcher(compiled)
        return Sequence(
            matcher.fill_next_token_bitmask, (self.bitmask,), matcher.accept_token, matcher.is_completed
        )


class Glrmask:
    def __init__(self, tokenizer):
        import glrmask

        from grammar_engine.tokenizers import read_token_table

        self.library = glrmask
        texts = {token: text for token, text in enumerate(read_token_table(tokenizer).token_bytes) if text}
        self.vocabulary = glrmask.Vocab.from_id_to_bytes(texts)
        self.row = _allocate_row(tokenizer)

    def from_schema(self, schema):
        return self.library.Grammar.from_json_schema(json.dumps(schema)).compile(self.vocabulary)

    def start_sequence(self, constraint):
        state = constraint.start()
        return Sequence(state.fill_mask, (self.row,), state.commit_token, state.is_accepting)


ENGINES = {"gramserve": Gramserve, "llguidance": Llguidance, "xgrammar": Xgrammar, "glrmask": Glrmask}
