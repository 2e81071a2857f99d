"""Partitions characters into equivalence classes, called symbols.

A set of symbols is an integer bitmask.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection

from grammar_engine import charsets
from grammar_engine.charsets import CharSet


class Alphabet:
    def __init__(self, labels: Collection[CharSet]) -> None:
        """`labels` are the distinct sets of characters in use."""
        ranges = [bounds for label in labels for bounds in label]
        self._starts = sorted({0, *(low for low, _ in ranges), *(high + 1 for _, high in ranges)})
        labels_by_interval: list[list[CharSet]] = [[] for _ in self._starts]
        for label in labels:
            for low, high in label:
                for interval in range(bisect_left(self._starts, low), bisect_right(self._starts, high)):
                    labels_by_interval[interval].append(label)

        self.symbols_by_label = dict.fromkeys(labels, 0)
        self._interval_symbols = []
        symbols_by_identity: dict[tuple[int, ...], int] = {}
        for interval_labels in labels_by_interval:
            identity = tuple(map(id, interval_labels))
            if identity not in symbols_by_identity:
                symbols_by_identity[identity] = 1 << len(symbols_by_identity)
                for label in interval_labels:
                    self.symbols_by_label[label] |= symbols_by_identity[identity]
            self._interval_symbols.append(symbols_by_identity[identity])

    def get_symbol(self, character: str) -> int:
        return self._interval_symbols[bisect_right(self._starts, ord(character)) - 1]

    def get_charset(self, symbols: int) -> CharSet:
        intervals = zip(self._starts, self._starts[1:], self._interval_symbols, strict=False)
        return charsets.merge_ranges((start, end - 1) for start, end, symbol in intervals if symbol & symbols)
