"""Turns constraints into grammars, in worker processes or from a cache."""

import asyncio
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache
from prometheus_client import Counter, Histogram

from grammar_engine import Grammar
from server import limits
from server.constraints.builders import GrammarSource, build_grammar
from server.constraints.specs import DEFAULT_STYLE, JsonStyle
from server.constraints.worker_pool import CompileWorkerPool
from server.errors import RequestError

_Result = TypeVar("_Result")

_CACHE_HITS = Counter("gramserve_grammar_cache_hits", "Constraints found in the cache.")
_CACHE_MISSES = Counter("gramserve_grammar_cache_misses", "Constraints that had to be compiled.")
_COMPILE_SECONDS = Histogram(
    "gramserve_compile_seconds",
    "Time to compile a constraint, with the wait for a worker.",
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
)


class GrammarCompiler:
    def __init__(self, default_style: JsonStyle = DEFAULT_STYLE) -> None:
        self._default_style = default_style
        self._workers = CompileWorkerPool()
        # Two, so that a flood of cheap schemas cannot evict one that took seconds.
        self._fast_cache, self._slow_cache = _create_cache(), _create_cache()
        self._compile_locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def start(self) -> None:
        await self._workers.start()

    def close(self) -> None:
        self._workers.close()

    async def compile(self, source: GrammarSource, style: JsonStyle = DEFAULT_STYLE) -> Grammar:
        """Cancelling this stops the work. Errors are cached too, so a client that retries costs little."""
        call = pickle.dumps((build_grammar, (source, style.with_defaults(self._default_style))))
        key = hashlib.sha256(call).digest()
        # Concurrent requests for the same constraint wait for the first, and use one worker.
        async with self._compile_locks.setdefault(key, asyncio.Lock()):
            if pickled := self._fast_cache.get(key) or self._slow_cache.get(key):
                _CACHE_HITS.inc()
            else:
                _CACHE_MISSES.inc()
                with _COMPILE_SECONDS.time():
                    pickled, was_slow = await self._workers.run_call(call, source.param)
                cache = self._slow_cache if was_slow else self._fast_cache
                if len(pickled) <= cache.maxsize:
                    cache[key] = pickled
        return _unpickle_result(pickled)

    async def run(self, function: Callable[..., _Result], *arguments: Any, param: str) -> _Result:
        """Runs a module-level function under the compile limits. Attributes a `GrammarError` to `param`."""
        outcome = await self._workers.run_call(pickle.dumps((function, arguments)), param)
        return _unpickle_result(outcome.pickled)


def _create_cache() -> LRUCache[bytes, bytes]:
    min_entry_bytes = limits.GRAMMAR_CACHE_BYTES // limits.GRAMMAR_CACHE_ENTRIES
    return LRUCache(limits.GRAMMAR_CACHE_BYTES, getsizeof=lambda pickled: max(len(pickled), min_entry_bytes))


def _unpickle_result(pickled: bytes) -> Any:
    """Takes microseconds, as a grammar is a few flat arrays."""
    outcome = pickle.loads(pickled)
    if isinstance(outcome, RequestError):
        try:
            raise outcome
        finally:
            del outcome  # or the traceback keeps the request's body alive until a collection
    return outcome
