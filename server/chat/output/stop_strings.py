"""Incrementally matches stop strings."""

from bisect import bisect_right


class StopStringTable:
    """A request's stop strings, shared by its choices. Sorted, they serve as a trie with no build cost."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stops = stops
        self._sorted_stops = sorted(stops)
        self._last_lookup = ("", 0)  # choices often reach the same text in the same step

    def find_partial_match(self, text: str) -> int:
        """The start of the longest suffix of `text` that is a proper prefix of a stop string."""
        if text != self._last_lookup[0]:
            starts = (start for start in range(len(text)) if self._is_proper_prefix(text[start:]))
            self._last_lookup = (text, next(starts, len(text)))
        return self._last_lookup[1]

    def _is_proper_prefix(self, text: str) -> bool:
        index = bisect_right(self._sorted_stops, text)
        return index < len(self._sorted_stops) and self._sorted_stops[index].startswith(text)


class StopStringMatcher:
    """Takes amortized constant time per character, whatever the number and length of the stop strings."""

    def __init__(self, table: StopStringTable, include_stop: bool) -> None:
        self._table = table
        self._include_stop = include_stop
        self.buffered_text = ""  # a possible prefix of a stop string
        self.found: str | None = None
        self.discarded_text = ""  # what followed `found`

    def feed(self, new_text: str, may_stop: bool) -> str:
        """Returns the text that is now known to precede any stop string."""
        text, stops = self.buffered_text + new_text, self._table.stops
        # A stop string entirely inside the buffered text occurred before `min_tokens`, so it is ignored.
        if may_stop and any(
            text.endswith(stops, 0, end + 1) for end in range(len(self.buffered_text), len(text))
        ):
            starts = [text.find(stop, max(0, len(self.buffered_text) - len(stop) + 1)) for stop in stops]
            start = min(start for start in starts if start >= 0)
            self.found, self.buffered_text = stops[starts.index(start)], ""
            self.discarded_text = text[start + len(self.found) :]
            return text[:start] + self.found * self._include_stop
        safe_length = self._table.find_partial_match(text)
        self.buffered_text = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        text, self.buffered_text = self.buffered_text, ""
        return text
