"""A disk cache for numba functions, in which a stale, truncated or corrupt file is a cache miss.

numba's `cache=True` checks only the function's own source file for changes, and unpickles and executes
whatever the cache files contain. It has no public hook for either, so this subclasses its `FunctionCache`.
"""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

__all__ = ["JitCache", "compile_cached", "hash_sources"]

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def hash_sources(paths: Iterable[Path]) -> bytes:
    """Returns the `source_digest` of the files that compiled functions take code or constants from."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def compile_cached(function: Callable[..., Any], source_digest: bytes, **options: Any) -> Any:
    """Equivalent to `numba.njit(function, cache=True, **options)`, with a `JitCache`."""
    return JitCache(function, source_digest).create_dispatcher(**options)


class JitCache(FunctionCache):
    """An entry is valid for one set of sources, Python version, numba version and processor."""

    def __init__(
        self, function: Callable[..., Any], source_digest: bytes, prebuilt_directory: Path | None = None
    ) -> None:
        """`prebuilt_directory` is searched before numba's cache directory, and is never written."""
        super().__init__(function)
        version = source_digest + self._impl.locator.get_source_stamp() + numba.__version__.encode()
        self._cache_file = _EntryFiles(
            Path(self.cache_path), prebuilt_directory, self._impl.filename_base, version
        )

    def create_dispatcher(self, **options: Any) -> Any:
        dispatcher = numba.njit(self._py_func, **options)
        dispatcher._cache = self
        return dispatcher

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk only costs the next process a compilation
            super().save_overload(signature, compiled)


class _EntryFiles:
    """One file per key, with no index: a checksum of the version and the payload, then the payload."""

    def __init__(self, directory: Path, prebuilt_directory: Path | None, prefix: str, version: bytes) -> None:
        self._directory, self._prefix, self._version = directory, prefix, version
        self._search_directories = [prebuilt_directory, directory] if prebuilt_directory else [directory]

    def load(self, key: Any) -> Any:
        filename = self._get_filename(key)
        for directory in self._search_directories:
            with suppress(OSError):
                content = (directory / filename).read_bytes()
                payload = content[_CHECKSUM_SIZE:]
                if content[:_CHECKSUM_SIZE] == self._compute_checksum(payload):
                    return pickle.loads(payload)
        return None

    def save(self, key: Any, entry: Any) -> None:
        payload = dumps(entry)
        path = self._directory / self._get_filename(key)
        temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def flush(self) -> None:
        for path in self._directory.glob(f"{self._prefix}.*.nbc"):
            path.unlink(missing_ok=True)

    def _get_filename(self, key: Any) -> str:
        return f"{self._prefix}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._version + payload).digest()
