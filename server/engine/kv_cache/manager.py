"""Allocates each sequence's pages in all cache groups and its recurrent state, and shares equal prefixes."""

from hashlib import sha256

import numpy as np

from server.engine.kv_cache.page_group import PageGroup, count_pages
from server.engine.kv_cache.state_group import StateGroup
from server.kernels.interface import PAGE_TOKENS
from server.kernels.recurrent_interface import MAX_UNCOMMITTED_TOKENS


class KVCacheManager:
    """The only writer of cache state, which it indexes by sequence slot."""

    def __init__(
        self,
        groups: list[PageGroup],
        slot_count: int,
        has_prefix_cache: bool = True,
        states: StateGroup | None = None,
    ) -> None:
        self.groups = groups
        self.states = states
        self.capacities = np.zeros(slot_count, np.int64)  # the tokens that each slot has pages for
        self.cached_page_counts = np.zeros(slot_count, np.int64)  # leading pages given to the prefix cache
        self._has_prefix_cache = has_prefix_cache
        self._namespace_hashes = [b""] * slot_count
        self._page_hashes: list[list[bytes]] = [[] for _ in range(slot_count)]

    @property
    def free_page_count(self) -> int:
        return sum(group.pool.free_count for group in self.groups)

    @property
    def page_count(self) -> int:
        return sum(group.pool.page_count for group in self.groups)

    def add_sequence(self, slot: int, namespace: bytes) -> None:
        self._namespace_hashes[slot], self._page_hashes[slot] = sha256(namespace).digest(), []

    def admit(
        self, slot: int, reusable_tokens: np.ndarray, token_count: int, reserved_count: int
    ) -> int | None:
        """Takes the cached pages that `reusable_tokens` start with, and returns their token count.

        Returns None unless each group has pages for `token_count` tokens, and `reserved_count` more, and
        the sequence can have a recurrent state if it needs one.
        """
        hashes = self._hash_pages(slot, reusable_tokens)[: len(reusable_tokens) // PAGE_TOKENS]
        is_resumable = np.logical_and.reduce([group.match_prefixes(hashes) for group in self.groups])
        shared_count = prefix_count = int(is_resumable.nonzero()[0][-1])
        if self.states:
            prefix_count = int((is_resumable & self.states.match_prefixes(hashes)).nonzero()[0][-1])
            if not self.states.can_admit(hashes[:shared_count], prefix_count):
                return None
        del hashes[prefix_count:]
        if not all(group.can_admit(hashes, token_count, reserved_count) for group in self.groups):
            return None
        for group in self.groups:
            group.admit(slot, hashes)
        if self.states:
            self.states.admit(slot, hashes, shared_count, token_count)
        self.cached_page_counts[slot], self.capacities[slot] = len(hashes), len(hashes) * PAGE_TOKENS
        return len(hashes) * PAGE_TOKENS

    def allocate(self, slot: int, start: int, end: int) -> bool:
        """Provides pages for the positions from `start` to `end`, or returns False."""
        for group in self.groups:
            # The token before `start` is computed again if the grammar replaces it.
            group.release_before_window(slot, start - 1)
        if any(group.count_missing_pages(slot, end) > group.pool.free_count for group in self.groups):
            return False
        for group in self.groups:
            group.allocate(slot, end)
        self.capacities[slot] = max(self.capacities[slot], count_pages(end) * PAGE_TOKENS)
        return True

    def limit_chunk_ends(self, slots: np.ndarray | int, ends: np.ndarray | int) -> np.ndarray:
        """A chunk ends early where a checkpoint is needed, since only its last state is stored."""
        return np.minimum(ends, self.states.fork_positions[slots]) if self.states else np.asarray(ends)

    def advance_states(self, slots: np.ndarray, final_counts: np.ndarray) -> np.ndarray | None:
        """See `StateGroup.advance`."""
        return self.states.advance(slots, final_counts, self._page_hashes) if self.states else None

    def get_max_draft_end(self, slot: int, token_count: int, reserved_count: int) -> int:
        """How far a draft after `token_count` tokens can go, and leave `reserved_count` pages free."""
        free_count = min(group.pool.free_count for group in self.groups)
        max_end = int(self.capacities[slot]) + max(free_count - reserved_count, 0) * PAGE_TOKENS
        if self.states:
            return min(max_end, (token_count - 1) // PAGE_TOKENS * PAGE_TOKENS + MAX_UNCOMMITTED_TOKENS)
        return max_end

    def cache_pages(self, slot: int, computed_tokens: np.ndarray) -> None:
        """Adds the full pages of `computed_tokens` to the prefix cache."""
        start, end = int(self.cached_page_counts[slot]), len(computed_tokens) // PAGE_TOKENS
        if start < end:
            self.cached_page_counts[slot] = end
            hashes = self._hash_pages(slot, computed_tokens)
            for group in self.groups if self._has_prefix_cache else ():
                group.cache_pages(slot, hashes, start, end)
            if self.states and self._has_prefix_cache:
                self.states.announce_checkpoint(slot, hashes, end)

    def evict_pages(self, slot: int) -> None:
        """Removes all pages and checkpoints of the sequence from the prefix cache."""
        groups: list[PageGroup | StateGroup] = [*self.groups, self.states] if self.states else [*self.groups]
        for group in groups:
            for page_hash in self._page_hashes[slot]:
                group.pool.evict_page(page_hash)

    def release(self, slot: int) -> None:
        for group in self.groups:
            group.release(slot)
        if self.states:
            self.states.release(slot, self._page_hashes[slot])
        self.capacities[slot] = self.cached_page_counts[slot] = 0

    def get_cache_indices(self, slots: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        """For each group, where each token is stored."""
        table_indices, offsets = np.divmod(positions, PAGE_TOKENS)
        return [group.page_tables[slots, table_indices] * PAGE_TOKENS + offsets for group in self.groups]

    def _hash_pages(self, slot: int, tokens: np.ndarray) -> list[bytes]:
        """A chain over the namespace and all tokens up to a page's end. SHA-256 resists forged collisions."""
        hashes = self._page_hashes[slot]
        if self._has_prefix_cache:
            page_hash = hashes[-1] if hashes else self._namespace_hashes[slot]
            for start in range(len(hashes) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
                page_hash = sha256(page_hash + tokens[start : start + PAGE_TOKENS].tobytes()).digest()
                hashes.append(page_hash)
        return hashes
