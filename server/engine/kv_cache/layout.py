"""Groups a model's layers by window, and divides the cache's memory among the groups and the states."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from server.engine.kv_cache.page_group import count_pages, count_window_pages
from server.engine.kv_cache.state_group import MIN_STATE_COUNT, count_useful_states
from server.models.cache_specs import PagedCacheSpec, RecurrentCacheSpec

_MIN_CACHED_CONTEXTS = 16  # capacity for prefixes, even if few sequences run at once
_PREFERRED_STATE_COUNT = 32


@dataclass(frozen=True, slots=True)
class CacheLayout:
    specs: Sequence[PagedCacheSpec]
    element_bytes: int
    max_context: int
    max_sequences: int
    max_step_tokens: int
    page_count: int = 0  # of the layers without a window; the longest sequence fits in this many
    recurrent_specs: Sequence[RecurrentCacheSpec] = ()
    state_count: int = 0  # of running sequences and checkpoints together

    @property
    def windows(self) -> list[int]:
        """One for each cache group. Without paged layers, empty pages still index the cached prefixes."""
        return sorted({spec.window for spec in self.specs}) or [0]

    @property
    def state_bytes(self) -> int:
        return sum(spec.count_bytes(self.element_bytes) for spec in self.recurrent_specs)

    def count_group_pages(self, window: int) -> int:
        """A group with a window needs no more pages than all running sequences can hold in it."""
        if not window:
            return self.page_count
        sequence_count = max(self.max_sequences, _MIN_CACHED_CONTEXTS)
        max_count = sequence_count * count_window_pages(window, 0) + count_pages(self.max_step_tokens)
        # Half of a context's pages hold several windows, and the memory saved makes the context longer.
        share = max(self.page_count // 2, count_window_pages(window, self.max_step_tokens))
        if self.page_count > count_pages(self.max_context):
            share += self.page_count - count_pages(self.max_context)
        return min(self.page_count, share, max_count)

    def count_bytes(self) -> int:
        counts = {window: self.count_group_pages(window) for window in self.windows}
        element_count = sum(spec.page_element_count * counts[spec.window] for spec in self.specs)
        return self.element_bytes * element_count + self.state_bytes * self.state_count

    def count_preferred_bytes(self, token_count: int) -> int:
        """For `token_count` tokens, and the states of a moderate batch."""
        return replace(self.with_tokens(token_count), state_count=_PREFERRED_STATE_COUNT).count_bytes()

    def with_tokens(self, token_count: int) -> Self:
        return replace(self, page_count=count_pages(token_count))

    def fit_states(self, byte_count: int, token_count: int) -> Self:
        """States get a quarter of `byte_count`, or up to half if that leaves pages for `token_count`."""
        if not self.recurrent_specs:
            return self
        page_bytes = replace(self.with_tokens(token_count), state_count=0).count_bytes()
        if page_bytes:
            byte_count = min(max(byte_count - page_bytes, byte_count // 4), byte_count // 2)
        state_count = min(byte_count // self.state_bytes, count_useful_states(self.max_sequences))
        return replace(self, state_count=max(state_count, MIN_STATE_COUNT))

    def fit_to_bytes(self, byte_count: int) -> Self:
        """The largest useful layout that takes at most `byte_count`, its states included."""
        max_count = max(self.max_sequences, _MIN_CACHED_CONTEXTS) * count_pages(self.max_context)
        page_count = bisect_right(
            range(1, max_count + 1),
            byte_count,
            key=lambda count: replace(self, page_count=count).count_bytes(),
        )
        return replace(self, page_count=page_count)
