"""Distinguishes Lark from GBNF, since the `grammar` field takes both."""

import re

_LARK_START = re.compile(r"^\ufeff?[ \t]*+[?!]*+start(?:\.[+-]?[0-9]+)?[ \t]*+:(?!:?=)", re.MULTILINE)
_GBNF_DEFINITION = re.compile(r"^\ufeff?[ \t]*+[\w-]++\s*+::=", re.MULTILINE)


def is_lark_grammar(text: str) -> bool:
    """Whether a line defines `start:` and none is a GBNF definition. Any other text gets GBNF's errors."""
    return "start" in text and bool(_LARK_START.search(text)) and not _GBNF_DEFINITION.search(text)
