"""Allocates the states that all recurrent layers share, and keeps some as prefix cache checkpoints."""

import numpy as np

from server.engine.kv_cache.page_pool import PagePool
from server.kernels.interface import PAGE_TOKENS

NO_POSITION = 2**62
MIN_STATE_COUNT = 2  # a checkpoint, and the state of the sequence that resumes from it
_CHECKPOINT_FRACTION = 4  # running sequences leave one in this many states to checkpoints
_MIN_CHECKPOINT_INTERVAL = 512  # tokens; later in a prompt, the interval is a quarter of the position


def count_useful_states(max_sequences: int) -> int:
    """Enough for `max_sequences` running sequences, and some checkpoints even if they are few."""
    return max_sequences + max(-(-max_sequences // (_CHECKPOINT_FRACTION - 1)), 32)


class StateGroup:
    """Each running slot owns a target state. Its next chunk reads either that, or a shared checkpoint.

    A state always covers whole pages, so it becomes a checkpoint without a copy: it is added to the cache
    under its last page's hash, and the slot gets a new target. That happens when a sequence is released, at
    a prompt's last full page, where a prompt diverges from cached pages, and at intervals in a long prompt.
    """

    def __init__(self, state_count: int, slot_count: int) -> None:
        self.pool = PagePool(state_count)
        self.max_running_count = state_count - max(state_count // _CHECKPOINT_FRACTION, 1)
        self._running_count = 0
        self._sources, self._targets, self._positions, self._prompt_ends = np.zeros((4, slot_count), np.int64)
        # A chunk must not pass `fork_positions`. A checkpoint is made from `_due_positions` on.
        self.fork_positions, self._due_positions = np.full((2, slot_count), NO_POSITION)
        self._pending_hashes: set[bytes] = set()  # of the checkpoints that the current step will make

    def match_prefixes(self, page_hashes: list[bytes]) -> np.ndarray:
        """For each n from 0 to `len(page_hashes)`: whether a sequence can resume after n pages."""
        return np.array([True, *(page_hash in self.pool.pages_by_hash for page_hash in page_hashes)])

    def can_admit(self, page_hashes: list[bytes], prefix_page_count: int) -> bool:
        """False also if a longer prefix of `page_hashes` will have a checkpoint after the current step."""
        checkpoints = self._find_checkpoint(page_hashes[:prefix_page_count])
        return (
            self._running_count < self.max_running_count
            and len(checkpoints) - self.pool.count_referenced(checkpoints) < self.pool.free_count
            and self._pending_hashes.isdisjoint(page_hashes[prefix_page_count:])
        )

    def admit(self, slot: int, prefix_hashes: list[bytes], shared_page_count: int, token_count: int) -> None:
        """`shared_page_count` leading pages of the sequence are cached, but perhaps not their state."""
        checkpoints = self._find_checkpoint(prefix_hashes)
        self.pool.retain_pages(checkpoints)
        self._targets[slot] = target = self.pool.allocate_page()
        self._sources[slot] = checkpoints[0] if checkpoints else target
        self._running_count += 1
        self._positions[slot] = len(prefix_hashes) * PAGE_TOKENS
        self._prompt_ends[slot] = (token_count - 1) // PAGE_TOKENS * PAGE_TOKENS
        fork_position = shared_page_count * PAGE_TOKENS
        self.fork_positions[slot] = fork_position if fork_position < self._prompt_ends[slot] else NO_POSITION
        self._plan_checkpoint(slot)

    def announce_checkpoint(self, slot: int, page_hashes: list[bytes], page_count: int) -> None:
        """Call it when the slot is scheduled past `page_count` pages, so that equal prompts wait a step."""
        if page_count * PAGE_TOKENS >= self._due_positions[slot]:
            self._pending_hashes.add(page_hashes[min(page_count, self._prompt_ends[slot] // PAGE_TOKENS) - 1])

    def advance(
        self, slots: np.ndarray, final_counts: np.ndarray, page_hashes: list[list[bytes]]
    ) -> np.ndarray:
        """Ends a step's scheduling. `final_counts` tokens of each slot are computed and never rolled back.

        Returns the last four fields of `RecurrentChunk` for each slot. `page_hashes` is indexed by slot.
        """
        sources, targets = self._sources[slots], self._targets[slots]
        positions = final_counts // PAGE_TOKENS * PAGE_TOKENS
        transitions = np.stack([sources, self._positions[slots], targets, positions], axis=1)
        # The states that are allocated from here on are first written by the next step.
        self.pool.release_pages(sources[sources != targets].tolist())
        self._sources[slots], self._positions[slots] = targets, positions
        for slot in slots[positions >= self._due_positions[slots]].tolist():
            if self.pool.free_count and self._cache_state(slot, page_hashes[slot]):
                self._targets[slot] = self.pool.allocate_page()
            self._plan_checkpoint(slot)
        self._pending_hashes.clear()
        return transitions

    def release(self, slot: int, page_hashes: list[bytes]) -> None:
        self._cache_state(slot, page_hashes)
        self.pool.release_pages({int(self._sources[slot]), int(self._targets[slot])})
        self._running_count -= 1

    def _find_checkpoint(self, prefix_hashes: list[bytes]) -> list[int]:
        return [self.pool.pages_by_hash[page_hash] for page_hash in prefix_hashes[-1:]]

    def _cache_state(self, slot: int, page_hashes: list[bytes]) -> bool:
        """Returns whether the slot's target became a checkpoint. Without a prefix cache it has no hashes."""
        page_count = self._positions[slot] // PAGE_TOKENS
        if not (page_count and page_hashes) or self._sources[slot] != self._targets[slot]:
            return False
        is_new = page_hashes[page_count - 1] not in self.pool.pages_by_hash
        self.pool.cache_page(int(self._targets[slot]), page_hashes[page_count - 1])
        return is_new

    def _plan_checkpoint(self, slot: int) -> None:
        position, prompt_end = self._positions[slot], self._prompt_ends[slot]
        if position >= self.fork_positions[slot]:
            self.fork_positions[slot] = NO_POSITION
        interval_end = position + max(position // 4, _MIN_CHECKPOINT_INTERVAL)
        due_position = min(interval_end, self.fork_positions[slot], prompt_end)
        self._due_positions[slot] = due_position if position < prompt_end else NO_POSITION
