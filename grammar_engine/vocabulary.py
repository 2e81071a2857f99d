"""A model's tokens, in the form that matchers use."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from grammar_engine import limits
from grammar_engine.arena_manager import ArenaManager
from grammar_engine.gbnf.token_terminals import TerminalResolver
from grammar_engine.tokenizers.rank_files import read_rank_file
from grammar_engine.tokenizers.token_bytes import (
    TokenTable,
    find_default_end_tokens,
    get_backend,
    read_token_table,
)
from grammar_engine.transforms.flattening import Program, flatten_expression

# An encoder may put a space before a text, or give a token only inside a word.
_ENCODING_CONTEXTS = ("", "a", "\n", "0", ".")
_MIN_NODE_COUNT = 1 << 11


class Vocabulary:
    """Build one for each model and keep it: it owns the caches that all its matchers share."""

    def __init__(
        self,
        token_bytes: Iterable[bytes],
        end_tokens: int | Iterable[int],
        *,
        added_tokens: Mapping[str, int] | None = None,
        fallback_tokens: Collection[int] = (),
        strips_leading_space: bool = False,
        encode: Callable[[str], Iterable[int]] | None = None,
    ) -> None:
        """`token_bytes` has b"" for a token that never matches text. End tokens never do."""
        self.token_bytes = list(token_bytes)
        self.size = len(self.token_bytes)
        self.end_tokens = (end_tokens,) if isinstance(end_tokens, int) else tuple(dict.fromkeys(end_tokens))
        for token in self.end_tokens:
            if not 0 <= token < self.size:
                raise ValueError(f"the end token {token} is not among the {self.size} tokens")
            self.token_bytes[token] = b""
        # True for SentencePiece and WordPiece, whose decoders drop the space before a text's first word.
        self.strips_leading_space = strips_leading_space
        self._added_tokens = dict(added_tokens or {})
        self._fallback_tokens = fallback_tokens
        self._encode = encode
        self._resolver = TerminalResolver(self.token_bytes, self.end_tokens)
        self._terminals: LRUCache[str, Program] = LRUCache(limits.MAX_TOKEN_TERMINALS)
        self.arena_manager = ArenaManager(self.token_bytes, self.end_tokens)

    @classmethod
    def from_tokenizer(
        cls,
        tokenizer: Any,
        end_tokens: int | Iterable[int] | None = None,
        size: int | None = None,
        suppressed_tokens: Iterable[int] = (),
    ) -> "Vocabulary":
        """From a transformers or tokenizers tokenizer. `size` is the width of the model's logits.

        `suppressed_tokens` match no text, like special tokens. Ids outside the vocabulary are ignored.
        """
        backend, table = get_backend(tokenizer), read_token_table(tokenizer)
        for token in suppressed_tokens:
            if 0 <= token < len(table.token_bytes):
                table.token_bytes[token] = b""
        return cls._from_table(
            table,
            getattr(tokenizer, "eos_token_id", None) if end_tokens is None else end_tokens,
            size,
            encode=lambda text: backend.encode(text, add_special_tokens=False).ids,
        )

    @classmethod
    def from_tiktoken(
        cls,
        path: str | os.PathLike[str],
        special_tokens: Mapping[str, int] | None = None,
        end_tokens: int | Iterable[int] | None = None,
        size: int | None = None,
    ) -> "Vocabulary":
        """From a tiktoken rank file. `special_tokens` replaces those of its settings file."""
        return cls._from_table(
            read_rank_file(Path(path), special_tokens).build_token_table(), end_tokens, size
        )

    @classmethod
    def _from_table(
        cls,
        table: TokenTable,
        end_tokens: int | Iterable[int] | None,
        size: int | None,
        encode: Callable[[str], Iterable[int]] | None = None,
    ) -> "Vocabulary":
        if end_tokens is None and not (end_tokens := find_default_end_tokens(table).values()):
            raise ValueError("the tokenizer names no end token: pass end_tokens")
        size = len(table.token_bytes) if size is None else size
        if size <= 0:
            raise ValueError(f"size must be positive, got {size}")
        return cls(
            table.token_bytes[:size] + [b""] * (size - len(table.token_bytes)),
            end_tokens,
            added_tokens={name: token for name, token in table.added_tokens.items() if token < size},
            fallback_tokens=table.fallback_tokens,
            strips_leading_space=table.strips_leading_space,
            encode=encode,
        )

    def with_own_store(self) -> "Vocabulary":
        """A vocabulary with the same tokens and its own arena, so it shares no caches and no lock."""
        clone = copy(self)
        clone._terminals = LRUCache(limits.MAX_TOKEN_TERMINALS)
        clone.arena_manager = ArenaManager(self.token_bytes, self.end_tokens)
        return clone

    def configure_arena(
        self,
        *,
        max_step_work: int = limits.MAX_STEP_WORK,
        initial_node_count: int = limits.ARENA_NODES >> limits.INITIAL_CAPACITY_SHIFT,
        max_node_count: int = limits.ARENA_NODES,
        fail_fast: bool = False,
    ) -> None:
        """Sets all limits of this vocabulary's arena. Node counts are rounded up to a power of two.

        With `fail_fast`, a call raises `WorkLimitError` instead of a slow recovery from the memory use of
        other matchers. It is for callers that then continue in another arena.
        """
        if max_step_work <= 0:
            raise ValueError(f"max_step_work must be positive, got {max_step_work}")
        if not _MIN_NODE_COUNT <= initial_node_count <= max_node_count <= limits.ARENA_NODES:
            raise ValueError(
                f"expected {_MIN_NODE_COUNT} <= initial_node_count <= max_node_count <= "
                f"{limits.ARENA_NODES}, got {initial_node_count} and {max_node_count}"
            )
        self.arena_manager.set_limits(max_step_work, initial_node_count, max_node_count, fail_fast)

    @property
    def work_done(self) -> int:
        """The total work of all matchers in this vocabulary's arena, in the units of `max_step_work`."""
        return self.arena_manager.work_done

    def new_bitmask(self) -> np.ndarray:
        """A row for `Matcher.fill_bitmask`."""
        return np.zeros((self.size + 31) // 32, np.int32)

    def canonical_token(self, text: bytes) -> int | None:
        """Of the tokens with these bytes, the one that the tokenizer's encoder gives."""
        tokens = self._tokens_by_bytes.get(text, ())
        if len(tokens) < 2:
            return tokens[0] if tokens else None
        if self._encode:
            for context in _ENCODING_CONTEXTS:
                for token in self._encode(context + text.decode(errors="ignore")):
                    if token in tokens and token not in self._fallback_tokens:
                        return token
        # Encoders try added tokens first and raw bytes last.
        added = self._added_tokens.values()
        return min(tokens, key=lambda token: (token in self._fallback_tokens, token not in added))

    def token_named(self, name: str) -> int | None:
        """The added or special token of this name, or else the token of this text."""
        token = self._added_tokens.get(name)
        return self.canonical_token(name.encode()) if token is None else token

    def get_terminal_program(self, source: str) -> Program:
        """Returns the program of the token terminal `source`. Requires the arena's lock."""
        if source not in self._terminals:
            self._terminals[source] = flatten_expression(
                self._resolver.resolve_terminal(source, self.token_named)
            )
        return self._terminals[source]

    @cached_property
    def _tokens_by_bytes(self) -> dict[bytes, tuple[int, ...]]:
        tokens: dict[bytes, tuple[int, ...]] = defaultdict(tuple)
        for token, text in enumerate(self.token_bytes):
            if text:
                tokens[text] += (token,)
        return tokens


@cache
def get_byte_vocabulary() -> Vocabulary:
    """One token per byte, for matching texts without a model."""
    return Vocabulary([bytes([byte]) for byte in range(256)], ())
