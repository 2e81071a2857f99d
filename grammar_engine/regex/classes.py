"""The character classes that ECMA-262 names, Unicode properties, and case folding."""

from functools import cache, lru_cache

from grammar_engine import charsets
from grammar_engine.charsets import CharSet

LINE_BREAK = charsets.collect_characters("\n\r\u2028\u2029")
NOT_LINE_BREAK = charsets.complement(LINE_BREAK)
_WIDE_SPACE = charsets.collect_characters("\u00a0\u1680\u202f\u205f\u3000\ufeff")
SPACE = charsets.merge_ranges([*charsets.ASCII_SPACE, *LINE_BREAK, *_WIDE_SPACE, (0x2000, 0x200A)])
# Python's and Rust's `\s` differ from that on these.
DISPUTED_SPACE = charsets.collect_characters("\x1c\x1d\x1e\x1f\x85\ufeff")

SHORTHANDS: dict[str, CharSet] = {
    "d": charsets.DIGIT,
    "D": charsets.complement(charsets.DIGIT),
    "s": SPACE,
    "S": charsets.complement(SPACE),
    "w": charsets.WORD,
    "W": charsets.complement(charsets.WORD),
}

# The last code point that has a case mapping.
LAST_CASED = 0x1E943


@lru_cache(maxsize=64)
def get_unicode_property(name: str) -> CharSet | None:
    """The characters of `\\p{name}`, or None if there is no such property."""
    import regex  # Slow to import, and few patterns need its tables.

    try:
        runs = regex.compile(rf"\p{{{name}}}+")
    except regex.error:
        return None
    return charsets.merge_ranges((run.start(), run.end() - 1) for run in runs.finditer(get_all_characters()))


def add_case_variants(charset: CharSet) -> CharSet:
    others = [
        (other, other)
        for code_point, other in _get_case_pairs()
        if any(low <= code_point <= high for low, high in charset)
    ]
    return charsets.merge_ranges([*charset, *others])


@cache
def get_all_characters() -> str:
    return "".join(map(chr, range(charsets.MAX_CODE_POINT + 1)))


@cache
def _get_case_pairs() -> list[tuple[int, int]]:
    pairs = []
    for lower in map(chr, range(LAST_CASED + 1)):
        upper = lower.upper()
        if upper != lower and len(upper) == 1 and upper.lower() == lower:
            pairs += [(ord(lower), ord(upper)), (ord(upper), ord(lower))]
    return pairs
