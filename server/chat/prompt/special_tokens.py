"""Escapes user text, so that a chat template cannot turn it into special tokens.

Searching the input for complete token strings is insufficient: a template may delete or concatenate text. So
a random escape marker is inserted after every character that could start a special token. After rendering, it
is retained only inside special token strings, where it stops the tokenizer from matching them.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import regex


class SpecialTokenEscaper:
    def __init__(self, special_tokens: set[str], assistant_markers: set[str]) -> None:
        """The model writes markers such as <think> as text, so its own turns keep them."""
        self.escape_marker = secrets.token_hex(8)
        # Gemma has added tokens for runs of whitespace, which are ordinary text.
        special_tokens = {text for text in special_tokens if len(text) > 1 and not text.isspace()}
        self._special_tokens = regex.compile(_build_alternation(special_tokens))
        # Templates compare words, such as schema types, so a letter is escaped only in a complete token.
        starts = _build_alternation(
            {text if text[0].isalnum() or text[0].isspace() else text[0] for text in special_tokens}
        )
        self._starts_in_input = regex.compile(f"(?={starts}).", regex.DOTALL)
        self._starts_in_assistant_text = regex.compile(
            f"(?={starts})(?!{_build_alternation(assistant_markers)}).", regex.DOTALL
        )

    def escape_text(self, text: str, is_assistant: bool = False) -> str:
        starts = self._starts_in_assistant_text if is_assistant else self._starts_in_input
        if not starts.search(text, concurrent=True):  # several times faster than `sub` on a short text
            return text
        return starts.sub(rf"\g<0>{self.escape_marker}", text, concurrent=True)

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, dict):
            return {self.escape_text(key): self.escape_json(member) for key, member in value.items()}
        return list(map(self.escape_json, value)) if isinstance(value, list) else value

    def remove_unused_escapes(self, rendered: str) -> str:
        """Removes the escape markers outside special token strings, so other text tokenizes as usual."""
        if self.escape_marker not in rendered:
            return rendered
        text = self.unescape_text(rendered)
        offsets = np.fromiter(
            (match.start() for match in re.finditer(self.escape_marker, rendered)), np.int64
        )
        offsets -= len(self.escape_marker) * np.arange(len(offsets))
        matches = self._special_tokens.finditer(text, overlapped=True, concurrent=True)
        split_offsets = np.intersect1d(
            np.fromiter((match.start() + 1 for match in matches), np.int64), offsets
        )
        return self.escape_marker.join(
            text[start:end] for start, end in pairwise([0, *split_offsets.tolist(), len(text)])
        )

    def unescape_text(self, text: str) -> str:
        return text.replace(self.escape_marker, "")


def _build_alternation(strings: Iterable[str]) -> str:
    return "|".join(map(regex.escape, sorted(strings))) or "(?!)"
