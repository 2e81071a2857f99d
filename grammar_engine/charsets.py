"""Sets of Unicode characters, as sorted tuples of disjoint, non-adjacent, inclusive code point ranges."""

from collections.abc import Iterable

CharSet = tuple[tuple[int, int], ...]

MAX_CODE_POINT = 0x10FFFF
# Surrogates have no UTF-8 encoding, so no set contains them.
ANY: CharSet = ((0, 0xD7FF), (0xE000, MAX_CODE_POINT))


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return intersect(tuple(merged), ANY)


def collect_characters(characters: str) -> CharSet:
    return merge_ranges((ord(character), ord(character)) for character in characters)


def intersect(first: CharSet, second: CharSet) -> CharSet:
    shared = []
    in_first = in_second = 0
    while in_first < len(first) and in_second < len(second):
        (first_low, first_high), (second_low, second_high) = first[in_first], second[in_second]
        low, high = max(first_low, second_low), min(first_high, second_high)
        if low <= high:
            shared.append((low, high))
        if first_high < second_high:
            in_first += 1
        else:
            in_second += 1
    return tuple(shared)


def complement(charset: CharSet) -> CharSet:
    starts = (0, *(high + 1 for _, high in charset))
    ends = (*(low - 1 for low, _ in charset), MAX_CODE_POINT)
    return merge_ranges((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


DIGIT = merge_ranges([(0x30, 0x39)])
WORD = merge_ranges([*DIGIT, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
ASCII_SPACE = collect_characters(" \t\n\r\f\v")
