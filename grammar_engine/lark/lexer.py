"""Splits the text of a Lark grammar into tokens."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from grammar_engine import charsets
from grammar_engine.errors import GrammarError

_COMMENT = r"(?://|\#)[^\n]*+"
# A line break before `|` continues the definition, so it is part of that token.
_TOKEN = re.compile(
    rf"""(?:[ \t]++|{_COMMENT}|\\[ ]*+\n)*+(?:
        (?P<bar>(?:\s++|{_COMMENT})*+\|)
      | (?P<newline>\n(?:\s++|{_COMMENT})*+|\Z)
      | (?P<name>_*+[A-Za-z](?:[A-Za-z0-9_]++|-(?!>))*+)
      | (?P<string>"(?:[^"\\\n]++|\\.)*+"i?)
      | (?P<regex>/(?:[^/\\]++|\\[\s\S])++/[imslux]*+)
      | (?P<number>[+-]?[0-9]++)
      | (?P<directive>%[a-z_]++)
      | (?P<operator>->|\.\.|::=|[\s\S])
    )""",
    re.VERBOSE,
)
_STRING_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", '"': '"', "\\": "\\"}


class Token(NamedTuple):
    kind: str  # a group name of `_TOKEN`, "end", or the text of an operator
    text: str
    offset: int


def iterate_tokens(text: str) -> Iterator[Token]:
    """The last tokens are a "newline" and then "end", which repeats forever."""
    for match in _TOKEN.finditer(text):
        kind = str(match.lastgroup)
        if kind == "bar":
            yield Token("|", "|", match.end() - 1)
        else:
            yield Token(match[kind] if kind == "operator" else kind, match[kind], match.start(kind))
    while True:
        yield Token("end", "", len(text))


def decode_string(literal: str) -> str:
    """Returns the value of a string token. As in Lark, an unknown escape keeps its backslash."""
    text = _STRING_ESCAPE.sub(_decode_escape, literal.removesuffix("i")[1:-1])
    if re.search("[\ud800-\udfff]", text):
        raise GrammarError("a surrogate is not a character; write the code point as \\UXXXXXXXX")
    return text


def _decode_escape(escape: re.Match[str]) -> str:
    if escape[1][0] not in "xuU":
        return _SHORT_ESCAPES.get(escape[1], escape[0])
    if len(escape[1]) == 1:
        raise GrammarError(f"the escape {escape[0]} has too few hexadecimal digits")
    if (code_point := int(escape[1][1:], 16)) > charsets.MAX_CODE_POINT:
        raise GrammarError(f"the escape {escape[0]} is above U+10FFFF")
    return chr(code_point)
