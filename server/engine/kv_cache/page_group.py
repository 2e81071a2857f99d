"""The page tables that all layers with the same window share."""

import numpy as np

from server.engine.kv_cache.page_pool import PagePool
from server.kernels.interface import PAGE_TOKENS


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


def count_window_pages(window: int, max_chunk_tokens: int) -> int:
    """The max number of pages that one sequence holds under a sliding window."""
    return count_pages(window + max_chunk_tokens) + 2


class PageGroup:
    """A slot holds the pages `page_tables[slot, starts[slot] : ends[slot]]`. Other entries are stale."""

    def __init__(
        self, window: int, page_count: int, slot_count: int, max_context: int, max_chunk_tokens: int
    ) -> None:
        self.window = window
        self.pool = PagePool(page_count)
        self.page_tables = np.zeros((slot_count, count_pages(max_context)), np.int32)
        self._max_held_pages = count_window_pages(window or max_context, max_chunk_tokens)
        self._starts, self._ends = [0] * slot_count, [0] * slot_count
        self._changed_indices: list[int] = []  # into the flattened `page_tables`

    def match_prefixes(self, page_hashes: list[bytes]) -> np.ndarray:
        """For each n from 0 to `len(page_hashes)`: whether a sequence can resume after n cached pages."""
        is_missing = [page_hash not in self.pool.pages_by_hash for page_hash in page_hashes]
        missing_counts = np.cumsum([False, *is_missing])
        if not self.window:
            return missing_counts == 0
        first_pages = (np.arange(len(missing_counts)) * PAGE_TOKENS - self.window + 1).clip(0) // PAGE_TOKENS
        return missing_counts == missing_counts[first_pages]

    def can_admit(self, prefix_hashes: list[bytes], token_count: int, reserved_count: int) -> bool:
        """Whether the sequence can reach `token_count` tokens, and leave `reserved_count` pages free."""
        start, pages = self._find_prefix_pages(prefix_hashes)
        held_count = min(count_pages(token_count) - start, self._max_held_pages)
        return held_count - self.pool.count_referenced(pages) + reserved_count <= self.pool.free_count

    def admit(self, slot: int, prefix_hashes: list[bytes]) -> None:
        start, pages = self._find_prefix_pages(prefix_hashes)
        self.pool.retain_pages(pages)
        self._starts[slot] = self._ends[slot] = start
        self._append_pages(slot, pages)

    def count_missing_pages(self, slot: int, token_count: int) -> int:
        return max(count_pages(token_count) - self._ends[slot], 0)

    def allocate(self, slot: int, token_count: int) -> None:
        missing_count = self.count_missing_pages(slot, token_count)
        self._append_pages(slot, [self.pool.allocate_page() for _ in range(missing_count)])

    def release_before_window(self, slot: int, position: int) -> None:
        """Frees the pages that no token from `position` on reads."""
        start, first_page = self._starts[slot], self._get_first_page(position)
        if first_page > start:
            self.pool.release_pages(self.page_tables[slot, start:first_page].tolist())
            self._starts[slot] = first_page

    def cache_pages(self, slot: int, page_hashes: list[bytes], start: int, end: int) -> None:
        for index in range(max(start, self._starts[slot]), end):
            self.pool.cache_page(int(self.page_tables[slot, index]), page_hashes[index])

    def release(self, slot: int) -> None:
        # The end of a prefix is of no use without its start, so the end is evicted first.
        self.pool.release_pages(self.page_tables[slot, self._starts[slot] : self._ends[slot]][::-1].tolist())
        self._starts[slot] = self._ends[slot] = 0

    def take_table_updates(self) -> np.ndarray | None:
        """The flat indices and the values of the entries that were set since the last call, as two rows."""
        if not self._changed_indices:
            return None
        indices, self._changed_indices = np.array(self._changed_indices), []
        return np.stack([indices, self.page_tables.ravel()[indices]])

    def _get_first_page(self, position: int) -> int:
        return max(position - self.window + 1, 0) // PAGE_TOKENS if self.window else 0

    def _find_prefix_pages(self, prefix_hashes: list[bytes]) -> tuple[int, list[int]]:
        start = self._get_first_page(len(prefix_hashes) * PAGE_TOKENS)
        return start, [self.pool.pages_by_hash[page_hash] for page_hash in prefix_hashes[start:]]

    def _append_pages(self, slot: int, pages: list[int]) -> None:
        start = self._ends[slot]
        end = self._ends[slot] = start + len(pages)
        self.page_tables[slot, start:end] = pages
        row_start = slot * self.page_tables.shape[1]
        self._changed_indices += range(row_start + start, row_start + end)
