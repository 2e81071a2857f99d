"""GBNF's token terminals, which are resolved against a vocabulary."""

import codecs
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from grammar_engine.errors import GrammarError
from grammar_engine.expressions import ByteRange, Concat, Expr, TokenSet, make_choice

TOKEN_TERMINAL = re.compile(r"!?<[^>\n\ud800-\udfff]+>")
_ID_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")

ByteRanges = tuple[tuple[int, int], ...]
_CONTINUATION = (0x80, 0xBF)
# After these lead bytes, UTF-8 allows only some continuations.
_SECOND_BYTE = {0xE0: (0xA0, 0xBF), 0xED: (0x80, 0x9F), 0xF0: (0x90, 0xBF), 0xF4: (0x80, 0x8F)}


def parse_id_ranges(source: str) -> list[tuple[int, int]] | None:
    """Returns the id ranges of `<[7,10-12]>`, or None for a token given by its text."""
    inside = source.removeprefix("!")[1:-1]
    if not (inside.startswith("[") and inside.endswith("]")):
        return None
    ranges = []
    for part in inside[1:-1].split(","):
        match = _ID_RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise GrammarError("expected token ids such as <[7]> or <[7,10-12]>")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


@cache
def _get_missing_bytes(unfinished: bytes) -> ByteRanges:
    if not unfinished:
        return ()
    lead = unfinished[0]
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    continuations = (_SECOND_BYTE.get(lead, _CONTINUATION), _CONTINUATION, _CONTINUATION)
    return continuations[len(unfinished) - 1 : length - 1]


def group_by_missing_bytes(token_bytes: list[bytes]) -> dict[ByteRanges, np.ndarray]:
    """Groups the tokens that can start at a character boundary by the bytes their last character lacks."""
    groups: dict[ByteRanges, np.ndarray] = defaultdict(lambda: np.zeros(len(token_bytes), bool))
    for token, text in enumerate(token_bytes):
        try:
            _, length = codecs.utf_8_decode(text)
        except UnicodeDecodeError:
            continue
        # Python reports the start of a surrogate only once it has all three bytes.
        if not (text[length:] >= b"\xed\xa0" and text[length] == 0xED):
            groups[_get_missing_bytes(text[length:])][token] = True
    return groups


class TerminalResolver:
    """Converts token terminals to expressions over the tokens of one vocabulary."""

    def __init__(self, token_bytes: list[bytes], end_tokens: tuple[int, ...]) -> None:
        self._token_bytes, self._end_tokens = token_bytes, end_tokens

    def resolve_terminal(self, source: str, find_token: Callable[[str], int | None]) -> Expr:
        """A token that ends inside a character is followed by the missing bytes, so the text stays UTF-8."""
        members = self._select_tokens(source, find_token)
        if source.startswith("!"):
            members = ~members & self._has_text
        elif members[list(self._end_tokens)].any():
            raise GrammarError(f"{source} names an end token; remove it, since one follows every sentence")
        options: list[Expr] = []
        for missing, group in self._tokens_by_missing_bytes.items():
            if (tokens := members & group).any():
                mask = np.zeros((len(tokens) + 31) // 32, np.int32)
                packed = np.packbits(tokens, bitorder="little")
                mask.view(np.uint8)[: len(packed)] = packed
                options.append(Concat([TokenSet(mask.tolist()), *(ByteRange(*bounds) for bounds in missing)]))
        return make_choice(options)

    def _select_tokens(self, source: str, find_token: Callable[[str], int | None]) -> np.ndarray:
        selected = np.zeros(len(self._token_bytes), bool)
        ranges = parse_id_ranges(source)
        if ranges is None:
            token = find_token(source.removeprefix("!"))
            if token is None:
                raise GrammarError(
                    f"{source} is not one token of this model; to match the text, put it in quotes"
                )
            ranges = [(token, token)]
        for low, high in ranges:
            if high >= len(selected):
                raise GrammarError(f"{source} is outside this model's {len(selected)} tokens")
            selected[low : high + 1] = True
        return selected

    @cached_property
    def _has_text(self) -> np.ndarray:
        return np.fromiter(map(bool, self._token_bytes), bool, len(self._token_bytes))

    @cached_property
    def _tokens_by_missing_bytes(self) -> dict[ByteRanges, np.ndarray]:
        return group_by_missing_bytes(self._token_bytes)
