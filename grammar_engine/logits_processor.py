"""Grammars for `transformers`' `generate`. Only this module and `logit_masking` import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import LogitsProcessor

from grammar_engine.errors import GrammarError
from grammar_engine.expressions import EMPTY
from grammar_engine.grammar import Grammar
from grammar_engine.logit_masking import mask_scores
from grammar_engine.matcher import Matcher
from grammar_engine.vocabulary import Vocabulary

__all__ = ["GrammarLogitsProcessor"]

Constraint = Grammar | Matcher | None


@dataclass(slots=True)
class _Row:
    """One sequence. The matcher has consumed `output[begin:end]`; it lags only after an end token."""

    prompt_index: int  # the index of its constraint
    matcher: Matcher | None
    begin: int = 0
    end: int = 0
    previous: "_Row | None" = None  # the row that rejected the token before `begin`

    def fork(self) -> "_Row":
        return replace(self, matcher=self.matcher and self.matcher.fork())


class GrammarLogitsProcessor(LogitsProcessor):
    """Masks the tokens that a grammar forbids. One `generate` at a time may use it.

    `generate` signals neither the start of a call, nor beam reordering, nor rejected draft tokens. So each
    row, without its last token, is looked up among the rows of the previous step. Rows that are not found
    are the prompts of a new call.
    """

    supports_continuous_batching = False

    def __init__(self, constraints: Constraint | Sequence[Constraint], vocabulary: Vocabulary) -> None:
        """`constraints` is one for all prompts, or one per prompt. None leaves an output unconstrained.

        A `Matcher` continues a text that the prompt has begun. It is copied, not changed.
        """
        if not isinstance(vocabulary, Vocabulary):
            raise TypeError("the vocabulary must be a Vocabulary: use Vocabulary.from_tokenizer(tokenizer)")
        if not vocabulary.end_tokens:
            raise ValueError("the vocabulary has no end token, so no output could end")
        self._vocabulary = vocabulary
        self._end_token_mask = vocabulary.new_bitmask()
        Matcher(Grammar(EMPTY), vocabulary).fill_bitmask(self._end_token_mask)
        constraint_list = constraints if isinstance(constraints, Sequence) else [constraints]
        self._starts = [
            _Row(prompt_index, self._create_matcher(item))
            for prompt_index, item in enumerate(constraint_list)
        ]
        self._rows: list[_Row] = []
        self._sequences = np.empty((0, 0), np.int64)  # the tokens of `_rows`, prompts included
        self._prompt_length = 0

    def _create_matcher(self, constraint: Constraint) -> Matcher | None:
        if isinstance(constraint, Grammar):
            return Matcher(constraint, self._vocabulary)
        if isinstance(constraint, Matcher):
            return constraint.fork()
        if constraint is not None:
            raise TypeError(f"a constraint is a Grammar, a Matcher or None, not {type(constraint).__name__}")
        return None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # A copy, because beam search writes to its sequences.
        sequences = input_ids.cpu().numpy().astype(np.int64)
        if not self._starts or len(sequences) % len(self._starts):
            raise ValueError(
                f"the batch size ({len(sequences)}) is not a multiple of the number of constraints "
                f"({len(self._starts)})"
            )
        # `generate` repeats each prompt consecutively, for beams and for `num_return_sequences`.
        starts = [start for start in self._starts for _ in range(len(sequences) // len(self._starts))]
        previous_rows, self._rows = self._rows, []  # after an error, the next call restarts
        rows = self._advance_rows(previous_rows, sequences, starts) if previous_rows else None
        if rows is None:
            rows = [start.fork() for start in starts]
            self._prompt_length = sequences.shape[1]
        bitmasks = self._build_bitmasks(rows, sequences.shape[1] - self._prompt_length, scores.shape[1])
        self._rows, self._sequences = rows, sequences
        return mask_scores(scores, bitmasks)

    def _advance_rows(
        self, previous_rows: list[_Row], sequences: np.ndarray, starts: list[_Row]
    ) -> list[_Row] | None:
        """Returns the rows after their last tokens, or None if `sequences` are new prompts."""
        length, previous_length = sequences.shape[1], self._sequences.shape[1]
        if not self._prompt_length < length <= previous_length + 1:
            return None
        parents = self._find_parents(previous_rows, sequences[:, :-1], starts)
        if parents is None:
            return None
        position = length - 1 - self._prompt_length
        tokens = sequences[:, -1].tolist()
        return [self._advance_row(row, position, token) for row, token in zip(parents, tokens, strict=True)]

    def _find_parents(
        self, previous_rows: list[_Row], prefixes: np.ndarray, starts: list[_Row]
    ) -> list[_Row] | None:
        """Returns, for each prefix, a separate row that starts with it."""
        if prefixes.shape == self._sequences.shape and prefixes.tobytes() == self._sequences.tobytes():
            return previous_rows
        rows_by_prefix = {
            (row.prompt_index, sequence.tobytes()): row
            for row, sequence in zip(previous_rows, self._sequences[:, : prefixes.shape[1]], strict=True)
        }
        found = [
            rows_by_prefix.get((start.prompt_index, prefix.tobytes()))
            for start, prefix in zip(starts, prefixes, strict=True)
        ]
        # Beam search drops a finished sequence, but returns it in the output that a caller may continue.
        unmatched_outputs = prefixes[[row is None for row in found], self._prompt_length :]
        if not any(found) or not np.isin(unmatched_outputs, self._vocabulary.end_tokens).any(axis=1).all():
            return None
        return [(row or start).fork() for row, start in zip(found, starts, strict=True)]

    def _advance_row(self, row: _Row, position: int, token: int) -> _Row:
        """Rolls `row` back to the output index `position`, and advances it over `token`."""
        while row.previous and position < row.begin:
            row = row.previous.fork()
        if row.matcher is None or position > row.end:
            return row
        row.matcher.rollback(row.end - position)
        row.end = position
        if token in self._vocabulary.end_tokens:
            return row
        if row.matcher.advance(token):
            row.end += 1
            return row
        # Either a dead beam or a rejected draft token, whose mask is unused, or a new prompt that is one
        # token longer than the previous one. Restarting the grammar is correct in all three cases.
        return replace(
            self._starts[row.prompt_index].fork(), begin=position + 1, end=position + 1, previous=row
        )

    def _build_bitmasks(self, rows: list[_Row], output_length: int, width: int) -> np.ndarray:
        words, padding_bits = (width + 31) // 32, -width % 32
        bitmasks = np.zeros((len(rows), max(words, len(self._end_token_mask))), np.int32)
        for row, bitmask in zip(rows, bitmasks[:, : len(self._end_token_mask)], strict=True):
            if row.end < output_length:  # finished, but sampling fails on a row with no allowed token
                bitmask[:] = self._end_token_mask
            elif row.matcher:
                row.matcher.fill_bitmask(bitmask)
        if unconstrained_rows := [index for index, row in enumerate(rows) if row.matcher is None]:
            bitmasks[unconstrained_rows] = -1
        if padding_bits:
            bitmasks[:, words - 1] &= 0xFFFFFFFF >> padding_bits
        if not (has_token := bitmasks[:, :words].any(axis=1)).all():
            raise GrammarError(
                f"no token of this model encodes a valid continuation of row {has_token.argmin()}"
            )
        return bitmasks
