"""Renders probe conversations, and splits the results at the boundaries of tags."""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import takewhile
from typing import Any

from server.chat.formats.builtin import REASONING_VARIABLES

# Applies a template to messages, tools and variables. It may raise any exception.
Renderer = Callable[[list[dict[str, Any]], list[Any] | None, dict[str, Any]], str]

QUESTION, ANSWER, REASONING = "ProbeQuestion", "ProbeAnswer", "ProbeReasoning"
NAMES, CALL_IDS = ("probe_first", "probe_other"), ("ProbeIdAa", "ProbeIdBb")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]|◁[^▷\s]+▷"
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS | {"required": []}},
    }
    for name in NAMES
]


def build_call_turn(*arguments: Any, call_ids: Iterable[str] = CALL_IDS) -> dict[str, Any]:
    """An assistant message with one call for each of `arguments`."""
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": value}}
        for call_id, name, value in zip(call_ids, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


class TemplateProber:
    def __init__(
        self, renderer: Renderer, added_tokens: Collection[str], eos_tokens: Collection[str]
    ) -> None:
        self.eos_tokens = eos_tokens
        self._renderer = renderer
        self.added_tokens = {token for token in added_tokens if len(token) > 2 and not token.isspace()}

    def render_conversation(
        self, *turns: dict[str, Any], reasoning: bool | None = None, has_tools: bool = True
    ) -> str:
        """Renders a question and `turns`, or else a generation prompt. Returns "" if the template fails."""
        variables = {} if reasoning is None else dict.fromkeys(REASONING_VARIABLES, reasoning)
        messages = [{"role": "user", "content": QUESTION}, *turns]
        try:
            return self._renderer(
                messages, TOOLS if has_tools else None, variables | {"add_generation_prompt": not turns}
            )
        except Exception:  # a template can raise any exception
            return ""

    def render_reply(self, *turns: dict[str, Any], reasoning: bool | None = None) -> str:
        """The part of `render_conversation` after the question."""
        text = self.render_conversation(*turns, reasoning=reasoning)
        text = text or self.render_conversation(*turns, reasoning=reasoning, has_tools=False)
        return text.rpartition(QUESTION)[2]

    def find_markers(self, *texts: str) -> tuple[str, ...]:
        """The added tokens in `texts`, longest first."""
        markup = "\0".join(texts)
        return tuple(sorted((token for token in self.added_tokens if token in markup), key=_sort_by_length))

    def split_tags(self, text: str) -> list[str]:
        """Splits `text` into tags, added tokens and single characters."""
        return re.findall("|".join([_TAG, *map(re.escape, self.find_markers(text)), "."]), text, re.DOTALL)

    def find_tags(self, text: str) -> list[str]:
        return [piece for piece in self.split_tags(text) if len(piece) > 1]

    def find_common_prefix(self, first: str, second: str) -> str:
        """The result never ends inside a tag."""
        pairs = zip(self.split_tags(first), self.split_tags(second), strict=False)
        return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _sort_by_length(token: str) -> tuple[int, str]:
    return -len(token), token
