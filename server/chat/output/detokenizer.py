"""Incrementally converts one sequence's tokens to `Delta`s."""

import codecs
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from server.chat.output.deltas import Delta, FinishReason, LogprobEntry, Usage
from server.chat.output.echo import Echo
from server.chat.output.parser import OutputParser, ParserTables
from server.chat.output.stop_strings import StopStringMatcher, StopStringTable
from server.engine.protocol import Output, TokenLogprobs

_MAX_TRACKED_TOKENS = 64  # a longer backlog of logprobs is probably kept for many garbage collections


def _untrack_logprobs(logprobs: TokenLogprobs) -> TokenLogprobs:
    """The garbage collector stops tracking a tuple of number pairs, but traverses a list every time."""
    top: Any = tuple(logprobs.top)
    return TokenLogprobs(logprobs.logprob, top, logprobs.explanation) if top else logprobs


@dataclass(frozen=True)
class DetokenizerConfig:
    """The detokenization settings that the choices of a request share."""

    token_bytes: list[bytes]
    eos_tokens: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    min_tokens: int = 0
    constrained: bool = False
    strip_leading_space: bool = False
    stop_tokens: frozenset[int] = frozenset()
    include_stop: bool = False
    parser_tables: ParserTables | None = None  # None: the entire output is content

    @cached_property
    def stop_table(self) -> StopStringTable:
        return StopStringTable(self.stop_strings)


class IncrementalDetokenizer:
    """Buffers incomplete UTF-8, and any possible prefix of markup or of a stop string."""

    def __init__(
        self, index: int, config: DetokenizerConfig, prompt_length: int = 0, echo: Echo | None = None
    ) -> None:
        self.index = index
        self.token_count = 0
        self.finish_reason: FinishReason | None = None
        # Set if a kept stop ends a constrained text: the token ids and bytes up to the end of that stop.
        # `finish_reason` is then "length", and should become "stop" if the grammar accepts them.
        self.unverified_output: tuple[int | bytes, ...] | None = None
        self._config = config
        self._all_tokens: list[int] | None = [] if config.include_stop and config.constrained else None
        self._prompt_length = prompt_length
        self._echo = echo
        self._echoed_count = 0  # prompt tokens that have logprob entries
        self._parser = OutputParser(config.parser_tables) if config.parser_tables else None
        self._sentinels = config.parser_tables.sentinels if config.parser_tables else {}
        self._stop_matcher = (
            StopStringMatcher(config.stop_table, config.include_stop) if config.stop_strings else None
        )
        self._strip_space = config.strip_leading_space
        self._cached_tokens = self._reasoning_token_count = 0
        self._steered = False
        self._stopped_by: str | int | None = None
        self._buffered_bytes = b""
        self._released_length = 0  # including text in earlier deltas
        # Output for the next delta:
        self._released: list[str] = []
        self._tokens: list[int] = []
        self._logprob_entries: list[LogprobEntry] = []
        # Tokens whose text the parser still buffers, with their start and end offsets in its input.
        self._unresolved_tokens: deque[tuple[int, TokenLogprobs, int, int]] = deque()
        if echo:
            self._release(echo.text)

    @property
    def has_pending_output(self) -> bool:
        return bool(
            self._released or self.finish_reason or (self._parser and self._parser.has_pending_output)
        )

    def get_usage(self) -> Usage:
        return Usage(self._prompt_length, self._cached_tokens, self.token_count, self._reasoning_token_count)

    def add_output(self, output: Output) -> None:
        """Token by token, so that the result does not depend on how the engine groups them."""
        config = self._config
        self._cached_tokens = self._cached_tokens or output.cached_tokens
        self._steered = output.steered
        if self._echo and output.prompt_logprobs is not None:
            logprobs = list(map(_untrack_logprobs, output.prompt_logprobs))
            entries = self._echo.build_logprob_entries(logprobs, self._echoed_count)
            self._logprob_entries += entries
            self._echoed_count += len(entries)
        for index, token in enumerate(output.tokens):
            self.token_count += 1
            self._tokens.append(token)
            if self._all_tokens is not None:
                self._all_tokens.append(token)
            if token in config.eos_tokens and output.finish_reason == "stop":
                self._stopped_by = token
                break
            is_stop_token = token in config.stop_tokens and self.token_count > config.min_tokens
            if config.include_stop or not is_stop_token:
                self._decode_token(token, output.logprobs[index] if output.logprobs else None)
            if is_stop_token:
                self._stopped_by = token
            if is_stop_token or (self._stop_matcher and self._stop_matcher.found):
                self.unverified_output = self._get_output_through_stop()
                self._finish(None)
                return
        if output.finish_reason:
            self._finish(output.finish_reason)

    def pop_delta(self) -> Delta:
        count = len(self._logprob_entries) if self.finish_reason else self._count_released_tokens()
        delta = Delta(
            self.index,
            "".join(self._released),
            self._logprob_entries[:count],
            self.finish_reason,
            self._tokens,
        )
        self._released, self._tokens = [], []
        del self._logprob_entries[:count]
        delta.steered = self._steered
        if self._parser:
            delta.reasoning, delta.tool_calls = self._parser.pop_output()
        if self.finish_reason:
            delta.stopped_by, delta.usage = self._stopped_by, self.get_usage()
        return delta

    def _decode_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        if logprobs and len(self._logprob_entries) > _MAX_TRACKED_TOKENS:
            logprobs = _untrack_logprobs(logprobs)
        data = self._buffered_bytes + self._config.token_bytes[token]
        text, consumed = codecs.utf_8_decode(data, "replace", False)
        self._buffered_bytes = data[consumed:]
        if parser := self._parser:
            text = self._sentinels.get(token, text)
            if logprobs:
                self._unresolved_tokens.append(
                    (token, logprobs, parser.length, parser.length + max(len(text), 1))
                )
            was_reasoning = parser.is_in_reasoning
            self._add_content(parser.feed(text))
            self._reasoning_token_count += was_reasoning or parser.is_in_reasoning
            self._resolve_token_offsets(parser, parser.consumed_length)
            if parser.is_in_tool_calls and self._stop_matcher:
                self._release(self._stop_matcher.flush())
            return
        if logprobs:
            offset = self._released_length + (
                len(self._stop_matcher.buffered_text) if self._stop_matcher else 0
            )
            self._logprob_entries.append(LogprobEntry(token, offset, logprobs))
        self._add_content(text)

    def _resolve_token_offsets(self, parser: OutputParser, consumed_length: float) -> None:
        while self._unresolved_tokens and self._unresolved_tokens[0][3] <= consumed_length:
            token, logprobs, start, end = self._unresolved_tokens.popleft()
            is_content = max(start, parser.content_start) < min(end, parser.content_end)
            offset = max(min(start, parser.content_end) - parser.content_start, 0)
            self._logprob_entries.append(LogprobEntry(token, offset, logprobs, is_content))

    def _add_content(self, text: str) -> None:
        if self._strip_space and text:
            self._strip_space = False
            text = text.removeprefix(" ")
        if self._stop_matcher and text:
            text = self._stop_matcher.feed(text, may_stop=self.token_count > self._config.min_tokens)
        self._release(text)

    def _release(self, text: str) -> None:
        if text:
            self._released.append(text)
            self._released_length += len(text)

    def _get_output_through_stop(self) -> tuple[int | bytes, ...] | None:
        """None unless the stop is kept, and the released content ends at a known byte of the last token."""
        parser = self._parser
        if not self._all_tokens:
            return None
        if parser and (
            parser.is_in_reasoning or parser.is_in_tool_calls or parser.consumed_length < parser.length
        ):
            return None
        discarded_text = self._stop_matcher.discarded_text if self._stop_matcher else ""
        discarded = discarded_text.encode(errors="surrogatepass") + self._buffered_bytes
        if not discarded:
            return tuple(self._all_tokens)
        last_bytes = self._config.token_bytes[self._all_tokens[-1]]
        if not last_bytes.endswith(discarded):
            return None
        return (*self._all_tokens[:-1], last_bytes.removesuffix(discarded))

    def _finish(self, engine_reason: FinishReason | None) -> None:
        """Drops the buffered bytes, which are an incomplete character."""
        parser, stop_matcher = self._parser, self._stop_matcher
        if parser and not (stop_matcher and stop_matcher.found):
            self._add_content(parser.finish())
            self._resolve_token_offsets(parser, float("inf"))
        is_in_tool_calls = bool(parser and parser.is_in_tool_calls)
        if stop_matcher and stop_matcher.found:
            del self._logprob_entries[self._count_released_tokens() :]
            self._stopped_by, engine_reason = stop_matcher.found, None
        elif stop_matcher:
            self._release(stop_matcher.flush())
        if engine_reason is None:  # under a grammar, `stop` guarantees a complete sentence
            self.finish_reason = "length" if self._config.constrained or is_in_tool_calls else "stop"
        else:
            self.finish_reason = (
                "tool_calls" if engine_reason == "stop" and is_in_tool_calls else engine_reason
            )

    def _count_released_tokens(self) -> int:
        """Scans from the end, where the few tokens of unreleased text are."""
        count = len(self._logprob_entries)
        for index in reversed(range(count)):
            if (entry := self._logprob_entries[index]).is_content:
                if entry.text_offset < self._released_length:
                    break
                count = index
        return count
