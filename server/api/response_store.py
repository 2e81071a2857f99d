"""Stores the responses and items that later /v1/responses requests reference by id."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from cachetools import LRUCache

from server import limits

_BYTES_PER_ENTRY = 400  # the key and the cache's own records, so that tiny values are bounded too


class ResponseStore(Protocol):
    """May evict any entry at any time. The calls take batches, as the store may be in another process."""

    async def get(self, tenant: str, ids: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, tenant: str, values: Mapping[str, bytes]) -> None: ...

    async def delete(self, tenant: str, ids: Sequence[str]) -> None: ...


@dataclass(frozen=True, slots=True)
class TenantStore:
    """The entries of one API key. Request handlers get only this view of the store."""

    store: ResponseStore
    tenant: str = ""

    async def get(self, ids: Sequence[str]) -> list[bytes | None]:
        return await self.store.get(self.tenant, ids)

    async def put(self, values: Mapping[str, bytes]) -> None:
        await self.store.put(self.tenant, values)

    async def delete(self, ids: Sequence[str]) -> None:
        await self.store.delete(self.tenant, ids)


class MemoryStore:
    """Evicts the least recently used entry of the largest tenant, so no tenant can flush a smaller one."""

    def __init__(self, max_bytes: int = limits.RESPONSE_STORE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._caches: defaultdict[str, LRUCache[str, bytes]] = defaultdict(
            lambda: LRUCache(max_bytes, getsizeof=_get_entry_size)
        )

    async def get(self, tenant: str, ids: Sequence[str]) -> list[bytes | None]:
        return [self._caches[tenant].get(key) for key in ids]

    async def put(self, tenant: str, values: Mapping[str, bytes]) -> None:
        self._caches[tenant].update(
            item for item in values.items() if _get_entry_size(item[1]) <= self._max_bytes
        )
        excess_bytes = sum(cache.currsize for cache in self._caches.values()) - self._max_bytes
        while excess_bytes > 0:
            _, evicted = max(self._caches.values(), key=lambda cache: cache.currsize).popitem()
            excess_bytes -= _get_entry_size(evicted)

    async def delete(self, tenant: str, ids: Sequence[str]) -> None:
        for key in ids:
            self._caches[tenant].pop(key, None)


def _get_entry_size(value: bytes) -> int:
    return len(value) + _BYTES_PER_ENTRY
