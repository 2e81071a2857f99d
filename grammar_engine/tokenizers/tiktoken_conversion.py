"""Converts between a `tokenizers.Tokenizer` and tiktoken ranks, and verifies with both libraries."""

import json
import re
from collections.abc import Iterable
from itertools import pairwise, zip_longest
from typing import Any

import tiktoken
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from grammar_engine.tokenizers.rank_files import RankedTokens
from grammar_engine.tokenizers.token_bytes import (
    decode_byte_level,
    encode_byte_level,
    find_missing_bytes,
    list_steps,
)

__all__ = ["ConversionError", "convert_to_ranks", "convert_to_tokenizer", "create_tiktoken_encoding"]

# The split pattern of the ByteLevel pre-tokenizer: alone, and after a Digits step isolated each digit.
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SINGLE_DIGITS_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
_PATTERN_ATOM = re.compile(r"(\\p\{\w+\}|\\.|\[(?:\\.|[^\]])*\]|[^)])(?:(\{[0-9,]+\})\+)?")

_SAMPLES = (
    "It's 9:05, and they'LL pay $1234567.89 (or 1,000%)!  Why?\r\n\r\n\tNobody   knows.  \nEnd  ",
    'def area(r):\n    return 3.14159 * r ** 2  # approx.\n\n\n{"a": [1, null], "camelCase/URL":  42}\n',
    "Größe naïve e\u0301 Ελλάδα Привет, мир! مرحبا ١٢٣٤ שלום नमस्ते สวัสดี 你好，世界。こんにちは 안녕하세요",
    "👩🏽‍🚀 🇧🇷 𝒳 ½ Ⅷ ﬁ\u00a0\u2028\u3000\ufeff\U0010ffff",
    "".join(map(chr, range(0x250))),
)


class ConversionError(ValueError):
    """The other format cannot express this tokenizer."""


def convert_to_ranks(tokenizer: Tokenizer, samples: Iterable[str] = ()) -> RankedTokens:
    model = json.loads(tokenizer.model.__getstate__())
    added = tokenizer.get_added_tokens_decoder()
    _require_plain_bpe(tokenizer, model)
    for token in added.values():
        if token.lstrip or token.rstrip or token.single_word:
            raise ConversionError(f"the added token {token.content!r} depends on the text around it")
    ranked = RankedTokens(
        {decode_byte_level(piece): token for piece, token in model["vocab"].items() if token not in added},
        _get_split_pattern(list_steps(tokenizer.pre_tokenizer)),
        {token.content: token_id for token_id, token in sorted(added.items())},
        frozenset(token.content for token in added.values() if not token.special),
    )
    _verify_encodings(tokenizer, create_tiktoken_encoding(ranked), ranked, samples)
    return ranked


def _require_plain_bpe(tokenizer: Tokenizer, model: dict[str, Any]) -> None:
    if model["type"] != "BPE":
        raise ConversionError(f"its model is {model['type']}, and tiktoken has only byte-level BPE")
    for option in ("byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise ConversionError(f"its BPE has {option}, and tiktoken's does not")
    if normalizers := list_steps(tokenizer.normalizer):
        raise ConversionError(f"it normalizes text ({normalizers[0]['type']}), and tiktoken does not")
    if [step["type"] for step in list_steps(tokenizer.decoder)] != ["ByteLevel"]:
        raise ConversionError("its decoder is not ByteLevel, and tiktoken has only byte-level BPE")
    for earlier, later in pairwise(map("".join, model["merges"])):
        if model["vocab"][earlier] > model["vocab"][later]:
            raise ConversionError(
                f"it merges {earlier!r} before {later!r}, and tiktoken merges in the order of the ids"
            )


def _get_split_pattern(steps: list[dict[str, Any]]) -> str:
    match steps:
        case [*_, {"type": "ByteLevel", "add_prefix_space": True}]:
            raise ConversionError("it puts a space before each text, and tiktoken does not")
        case [{"type": "ByteLevel", "use_regex": use_regex}]:
            return _GPT2_PATTERN if use_regex else r"[\s\S]+"
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "use_regex": True}]:
            return _SINGLE_DIGITS_PATTERN
        case [
            {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            | {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True},
            {"type": "ByteLevel", "use_regex": False},
        ]:
            return pattern
    kinds = ", ".join(step["type"] for step in steps) or "none"
    raise ConversionError(f"its pre-tokenizer ({kinds}) is not one split pattern, which is all tiktoken has")


def convert_to_tokenizer(ranked: RankedTokens, samples: Iterable[str] = ()) -> Tokenizer:
    encoding = create_tiktoken_encoding(ranked)
    pieces = {text: encode_byte_level(text) for text in sorted(ranked.ranks, key=ranked.ranks.__getitem__)}
    # tiktoken merges any adjacent pair that forms a token, and does not split a piece that is a token.
    merges = [
        (pieces[text[:offset]], pieces[text[offset:]])
        for text in pieces
        for offset in range(1, len(text))
        if text[:offset] in pieces and text[offset:] in pieces
    ]
    # An added token keeps its assigned id only if the model's vocabulary lists it too.
    vocab = {piece: ranked.ranks[text] for text, piece in pieces.items()} | ranked.special_tokens
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    try:
        split = pre_tokenizers.Split(Regex(_translate_to_oniguruma(ranked.pattern)), "isolated")
    except Exception as error:  # tokenizers raises no narrower type
        raise ConversionError(f"tokenizers cannot read its split pattern: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(name, normalized=False, special=name not in ranked.text_tokens)
            for name in ranked.special_tokens
        ]
    )
    _verify_encodings(tokenizer, encoding, ranked, samples)
    return tokenizer


def _translate_to_oniguruma(pattern: str) -> str:
    """In the regular expressions of tokenizers, `x{1,3}+` is not possessive, and `$` ends any line."""

    def translate_atom(match: re.Match[str]) -> str:
        atom, possessive_count = match.groups()
        if possessive_count:
            return f"(?>{atom}{possessive_count})"
        return r"\z" if atom == "$" else atom

    return _PATTERN_ATOM.sub(translate_atom, pattern)


def create_tiktoken_encoding(ranked: RankedTokens) -> tiktoken.Encoding:
    if missing := find_missing_bytes(ranked.ranks):
        raise ConversionError(f"it has no token for the byte 0x{missing[0]:02X}, and tiktoken needs one")
    try:
        return tiktoken.Encoding(
            "converted",
            pat_str=ranked.pattern,
            mergeable_ranks=ranked.ranks,
            special_tokens=ranked.special_tokens,
        )
    except ValueError as error:
        raise ConversionError(f"tiktoken cannot read its split pattern: {error}") from None


def _verify_encodings(
    tokenizer: Tokenizer, encoding: tiktoken.Encoding, ranked: RankedTokens, samples: Iterable[str]
) -> None:
    # Each token's own text detects the tokens that only one encoder can produce.
    texts = [*_SAMPLES, *samples, " and ".join(ranked.special_tokens)]
    texts += (text.decode(errors="ignore") for text in ranked.ranks)
    for text, encoded in zip(
        texts, tokenizer.encode_batch_fast(texts, add_special_tokens=False), strict=True
    ):
        ids = encoded.ids
        tiktoken_ids = encoding.encode(text, allowed_special="all")
        if ids != tiktoken_ids:
            first_difference = next(
                index for index, pair in enumerate(zip_longest(ids, tiktoken_ids)) if pair[0] != pair[1]
            )
            excerpt = slice(first_difference, first_difference + 4)
            differing_text = encoding.decode(ids[excerpt] or tiktoken_ids[excerpt])
            raise ConversionError(
                f"the two would encode {differing_text!r} differently: "
                f"tokenizers gives {ids[excerpt]} and tiktoken {tiktoken_ids[excerpt]}"
            )
