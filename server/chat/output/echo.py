"""The prompt, as the prefix of each choice's text for `echo`."""

import codecs
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from server.chat.generation_spec import Prompt
from server.chat.output.deltas import LogprobEntry
from server.engine.protocol import TokenLogprobs


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    tokens: list[int]
    offsets: Sequence[int]

    @classmethod
    def from_prompt(cls, prompt: Prompt, tokens: list[int], get_token_bytes: Callable[[int], bytes]) -> Self:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(get_token_bytes(token)) for token in tokens]
        decoded = "".join(pieces)
        # The tokenizer may have put a BOS or a space before the caller's text.
        text = prompt if isinstance(prompt, str) and decoded.endswith(prompt) else decoded
        starts = accumulate(map(len, pieces[:-1]), initial=len(text) - len(decoded))
        return cls(text, tokens, array("i", (max(start, 0) for start in starts)))

    def build_logprob_entries(self, logprobs: list[TokenLogprobs], start: int) -> list[LogprobEntry]:
        """Entries for the tokens from index `start` on. The prompt's first token has no logprobs."""
        padded = logprobs if start else [None, *logprobs]
        end = start + len(padded)
        return list(map(LogprobEntry, self.tokens[start:end], self.offsets[start:end], padded))
