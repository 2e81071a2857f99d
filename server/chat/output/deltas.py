"""The incremental output from which responses are built."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from server.engine.protocol import TokenLogprobs

FinishReason = Literal["stop", "length", "tool_calls"]


class LogprobEntry(NamedTuple):
    token: int
    text_offset: int  # in characters, from the start of the choice's text
    logprobs: TokenLogprobs | None  # None only for the first token of an echoed prompt
    is_content: bool = True  # false for reasoning, markup and tool calls


@dataclass(slots=True)
class ToolCallDelta:
    """The new output of one tool call. A `Delta` has at most one for each call, in order."""

    index: int  # counts from 0 within the choice
    id: str
    name: str  # always complete
    is_custom: bool
    is_new: bool  # this is the call's first delta
    arguments: str  # the next piece of its JSON, or of a custom tool's input


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # a part of `completion_tokens`


@dataclass(slots=True)
class Delta:
    """The output of a choice since its previous delta.

    A choice emits all its reasoning first, then all its text, then its tool calls in order.
    """

    index: int
    text: str
    logprob_entries: list[LogprobEntry]
    finish_reason: FinishReason | None
    tokens: Sequence[int] = ()  # every sampled token, including EOS
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    stopped_by: str | int | None = None  # at the end: the stop string, or the stop or EOS token
    steered: bool = False  # so far, `finish_in_time` has overruled the model
    usage: Usage | None = None  # at the end: this choice's own

    def split(self, max_entries: int) -> Iterator["Delta"]:
        """Yields deltas that concatenate to this one. The first has the text, the last the calls and the end.

        Empties `logprob_entries` as it goes, so that a long list is not deallocated at once.
        """
        remaining = self.logprob_entries
        remaining.reverse()
        text, reasoning, tokens = self.text, self.reasoning, self.tokens
        while len(remaining) > max_entries:
            batch = [remaining.pop() for _ in range(max_entries)]
            yield Delta(self.index, text, batch, None, tokens, reasoning)
            text, reasoning, tokens = "", "", ()
        yield replace(self, text=text, logprob_entries=remaining[::-1], tokens=tokens, reasoning=reasoning)
