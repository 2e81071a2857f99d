"""Reference counts of one cache group's pages, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page with no references is free. It stays in the prefix cache until no blank page is left."""

    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self.pages_by_hash: dict[bytes, int] = {}
        self._ref_counts = [0] * page_count
        # A stack, so that a CPU touches no more memory than it needs.
        self._blank_pages = list(reversed(range(page_count)))
        self._evictable_pages: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hashes_by_page: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._blank_pages) + len(self._evictable_pages)

    def count_referenced(self, pages: Iterable[int]) -> int:
        return sum(page not in self._evictable_pages for page in pages)

    def allocate_page(self) -> int:
        if not self._blank_pages:
            self.evict_page(self._hashes_by_page[next(iter(self._evictable_pages))])
        page = self._blank_pages.pop()
        self._ref_counts[page] = 1
        return page

    def retain_pages(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable_pages.pop(page, None)
            self._ref_counts[page] += 1

    def release_pages(self, pages: Iterable[int]) -> None:
        """Pages that come first in `pages` are evicted first."""
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hashes_by_page:
                self._evictable_pages[page] = None
            else:
                self._blank_pages.append(page)

    def cache_page(self, page: int, page_hash: bytes) -> None:
        if self.pages_by_hash.setdefault(page_hash, page) == page:
            self._hashes_by_page[page] = page_hash

    def evict_page(self, page_hash: bytes) -> None:
        """Removes the page with this hash, if any, from the prefix cache."""
        if (page := self.pages_by_hash.pop(page_hash, None)) is not None:
            del self._hashes_by_page[page]
            if not self._ref_counts[page]:
                del self._evictable_pages[page]
                self._blank_pages.append(page)
