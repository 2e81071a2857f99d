"""tiktoken's rank files, and the adjacent settings file with the split pattern and special tokens."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grammar_engine.limits import MAX_TOKENS
from grammar_engine.tokenizers.token_bytes import TokenTable

_RANK_LINE = re.compile(r"\s*([A-Za-z0-9+/]*=*)\s+([0-9]{1,9})\s*")


@dataclass(frozen=True, slots=True)
class RankedTokens:
    ranks: dict[bytes, int]  # a token's rank is its id and its merge priority
    pattern: str  # the pre-tokenization pattern; "" if it is unknown
    special_tokens: dict[str, int]
    text_tokens: frozenset[str]  # the `special_tokens` that match their text, such as <think>

    def __post_init__(self) -> None:
        names: dict[int, bytes | str] = {}
        entries: list[tuple[bytes | str, int]] = [*self.ranks.items(), *self.special_tokens.items()]
        for name, token in entries:
            if type(token) is not int or not 0 <= token < MAX_TOKENS:
                raise ValueError(f"the id of {name!r} is {token!r}; ids run from 0 to {MAX_TOKENS - 1:,}")
            if names.setdefault(token, name) is not name:
                raise ValueError(f"{names[token]!r} and {name!r} both have the id {token}")

    def build_token_table(self) -> TokenTable:
        token_bytes = [b""] * (max([*self.ranks.values(), *self.special_tokens.values()]) + 1)
        for text, token in self.ranks.items():
            token_bytes[token] = text
        for name in self.text_tokens:
            token_bytes[self.special_tokens[name]] = name.encode()
        return TokenTable(token_bytes, self.special_tokens, set(), strips_leading_space=False)


def get_settings_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for line_number, line in enumerate(path.read_text("utf-8-sig", errors="replace").split("\n"), 1):
        if not line.strip():
            continue
        match = _RANK_LINE.fullmatch(line)
        try:
            if not match:
                raise ValueError("expected a token in base64, a space and its rank")
            text = b64decode(match[1])
            if text in ranks:
                raise ValueError(f"{text!r} is listed twice")
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
        ranks[text] = int(match[2])
    if not ranks:
        raise ValueError(f"{path} lists no tokens")
    return ranks


def _read_settings(path: Path) -> tuple[str, dict[str, Any], list[Any]]:
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return "", {}, []
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    match {"pat_str": "", "text_tokens": [], **settings} if isinstance(settings, dict) else None:
        case {"pat_str": str(pattern), "special_tokens": dict(special), "text_tokens": list(text)}:
            return pattern, special, text
    raise ValueError(
        f'{path}: expected {{"pat_str": "...", "special_tokens": {{NAME: ID}}, "text_tokens": [NAME]}}'
    )


def read_rank_file(
    path: Path, special_tokens: Mapping[str, int] | None = None, pattern: str | None = None
) -> RankedTokens:
    """`special_tokens` and `pattern` override the settings file."""
    ranks = _read_ranks(path)
    saved_pattern, saved_special, text_tokens = _read_settings(get_settings_path(path))
    special = saved_special if special_tokens is None else dict(special_tokens)
    return RankedTokens(
        ranks, pattern or saved_pattern, special, frozenset(name for name in special if name in text_tokens)
    )


def write_rank_file(tokens: RankedTokens, path: Path) -> None:
    sorted_ranks = sorted(tokens.ranks.items(), key=lambda entry: entry[1])
    path.write_bytes(b"".join(b"%s %d\n" % (b64encode(text), rank) for text, rank in sorted_ranks))
    settings = {
        "pat_str": tokens.pattern,
        "special_tokens": tokens.special_tokens,
        "text_tokens": sorted(tokens.text_tokens),
    }
    get_settings_path(path).write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")
