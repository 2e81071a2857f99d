"""Prompt lookup: what followed the last time that a sequence's text ended as it does now."""

from array import array
from bisect import bisect_right
from itertools import accumulate

MAX_MATCH_LENGTH = 4  # tokens; a longer match predicts no better
_SEARCHED_BYTES = 128 * 1024  # bounds the time that one search takes
MAX_INDEXED_TOKENS = 32 * 1024  # from the end of a prompt, which bounds the time to index it


class PromptLookup:
    """Searches bytes, since a value that is copied into quotes starts with other tokens than in prose."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._bounds = array("q", [0])  # token i is text[bounds[i] : bounds[i + 1]]
        self._distance = 0  # back to the latest match, which is tried first

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def extend(self, pieces: list[bytes]) -> None:
        """Takes the bytes of key further token."""
        self._bounds.extend(accumulate(map(len, pieces), initial=self._bounds.pop()))
        self._text += b"".join(pieces)

    def truncate(self, length: int) -> None:
        del self._text[self._bounds[length] :]
        del self._bounds[length + 1 :]

    def find_continuation(self) -> tuple[bytes, int]:
        """What followed, up to the end of a token, and how many tokens matched before it."""
        text, bounds = self._text, self._bounds
        suffix_starts = bounds[
            -2 : -2 - MAX_MATCH_LENGTH : -1
        ]  # where the last token starts, the last two, ...
        source, match_length = len(text) - self._distance, len(suffix_starts)
        if not 0 < source < len(text) or not text.endswith(text[suffix_starts[-1] :], 0, source):
            source, match_length = len(text) - 1, 0
            earliest = max(len(text) - _SEARCHED_BYTES, 0)
            for start in suffix_starts:
                # A longer match ends no later than a shorter one, so the text is read once in all.
                if start == len(text) or (found := text.rfind(text[start:], earliest, source)) < 0:
                    break
                source, match_length = found + len(text) - start, match_length + 1
            if not match_length:
                return b"", 0
            self._distance = len(text) - source
        return bytes(text[source : bounds[bisect_right(bounds, source)]]), match_length
