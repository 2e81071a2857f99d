"""Logprobs as the device returns them. Imports no torch, so the front end can unpickle them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from server.engine.protocol import TokenLogprobs


@dataclass(frozen=True, slots=True)
class LogprobTable(Sequence[TokenLogprobs]):
    """Builds each `TokenLogprobs` when it is read, so a step pickles only three arrays."""

    token_logprobs: np.ndarray  # [rows]
    top_tokens: np.ndarray  # [rows, top count]
    top_logprobs: np.ndarray  # descending; -inf where a mask leaves too few tokens

    def get_row(self, row: int, top_count: int) -> TokenLogprobs:
        top_logprobs = self.top_logprobs[row, :top_count].tolist()
        while top_logprobs and not top_logprobs[-1] > -np.inf:
            top_logprobs.pop()
        top = list(zip(self.top_tokens[row].tolist(), top_logprobs, strict=False))
        return TokenLogprobs(self.token_logprobs.item(row), top)

    def __len__(self) -> int:
        return len(self.token_logprobs)

    @overload
    def __getitem__(self, index: int) -> TokenLogprobs: ...
    @overload
    def __getitem__(self, index: slice) -> "LogprobTable": ...
    def __getitem__(self, index: int | slice) -> "TokenLogprobs | LogprobTable":
        if isinstance(index, slice):
            return LogprobTable(self.token_logprobs[index], self.top_tokens[index], self.top_logprobs[index])
        return self.get_row(index, self.top_tokens.shape[1])
