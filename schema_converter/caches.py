"""Caches that all schemas share: of patterns, automata and JSON encodings.

Entries differ widely in size and refer to one another, so an entry count does not bound their memory.
Functions that build large entries record their size, and all caches are cleared when the sum exceeds a
limit.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from grammar_engine.expressions import Automaton
from schema_converter.limits import MAX_CACHED_ENTRIES, MAX_CACHED_SIZE

_Function = TypeVar("_Function", bound=Callable[..., Any])

_clear_functions: list[Callable[[], None]] = []
_size = 0


def shared_cache[Function: Callable[..., Any]](function: Function) -> Function:
    cached = lru_cache(MAX_CACHED_ENTRIES)(function)
    _clear_functions.append(cached.cache_clear)
    return cast(Function, cached)


def record_cache_size(size: int) -> None:
    """`size` counts characters of patterns or edges of automata."""
    global _size
    _size += size
    if _size > MAX_CACHED_SIZE:
        _size = 0
        for clear in _clear_functions:
            clear()


def record_automaton(automaton: Automaton) -> Automaton:
    record_cache_size(sum(map(len, automaton.edges)))
    return automaton
