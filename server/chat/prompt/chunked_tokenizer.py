"""Tokenizes a long text chunk by chunk, with the same result as a single call.

A single call needs about 250 bytes of memory per character, and cannot be stopped early.
"""

import re
from collections.abc import Iterator
from itertools import islice

from tokenizers import Tokenizer

CHUNK_CHARACTERS = 2**14
_CONTEXT_CHARACTERS = 256  # on each side of a boundary; longer than any token
# The end of a word: pre-tokenizers split there, and merges in vocabularies without one do not cross it.
# That is before a space, or between a letter or digit and whitespace or punctuation other than ' and _.
_BOUNDARY_CANDIDATE = re.compile(r"\S(?= )|[^\W_](?=[\t\n\r!-&(-/:-@\[-^`{-~、。，])")
_CANDIDATES_PER_CHUNK = 8
_MAX_EXTRA_TOKENS_PER_CUT = 64  # a cut inside a word changes only the few tokens beside it


class SegmentTooLongError(Exception):
    """A part of the text that has no chunk boundary exceeds the caller's limit."""


class ChunkedTokenizer:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        sample = backend.encode("a")
        indices = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        # The tokens that the post-processor puts around every text, such as a BOS.
        self.special_prefix: list[int] = sample.ids[: indices[0]] if indices else sample.ids
        self.special_suffix: list[int] = sample.ids[indices[-1] + 1 :] if indices else []

    def iter_chunks(
        self, text: str, max_segment_tokens: int | None = None, max_segment_characters: int | None = None
    ) -> Iterator[list[int]]:
        """Yields the tokens of `text`, without special tokens.

        A segment without a boundary is tokenized in one call. Raises SegmentTooLongError instead if it
        exceeds one of the two limits; the limit on tokens is applied only when the excess is certain.
        """
        start = context_token_count = 0
        while start < len(text):
            end, next_context_token_count = self._find_chunk_end(
                text, start, max_segment_tokens, max_segment_characters
            )
            # The text before `start` is included, so that no space is prepended as at the start of a text.
            yield self._encode(text[max(start - _CONTEXT_CHARACTERS, 0) : end])[context_token_count:]
            start, context_token_count = end, next_context_token_count

    def _find_chunk_end(
        self, text: str, start: int, max_tokens: int | None, max_characters: int | None
    ) -> tuple[int, int]:
        """Returns the end of the chunk at `start`, and the token count of the context before that end."""
        min_token_count = 0
        for offset in range(start + CHUNK_CHARACTERS, len(text), CHUNK_CHARACTERS):
            if max_characters is not None and offset - start >= max_characters:
                raise SegmentTooLongError
            candidates = _BOUNDARY_CANDIDATE.finditer(text, offset, offset + CHUNK_CHARACTERS)
            for end in (match.end() for match in islice(candidates, _CANDIDATES_PER_CHUNK)):
                before = self._encode(text[end - _CONTEXT_CHARACTERS : end])
                around = self._encode(text[end - _CONTEXT_CHARACTERS : end + _CONTEXT_CHARACTERS])
                if around[: len(before)] == before:
                    return end, len(before)
            if max_tokens is not None:
                tokens = self._encode(text[offset - CHUNK_CHARACTERS : offset])
                min_token_count += max(len(tokens) - _MAX_EXTRA_TOKENS_PER_CUT, 0)
                if min_token_count > max_tokens:
                    raise SegmentTooLongError
        return len(text), 0

    def _encode(self, text: str) -> list[int]:
        # Only the batch calls release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
