"""Reads the bytes of each token from a tokenizer."""

import codecs
import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_UNKNOWN_ID = re.compile(rb'"unk_id":([0-9]+)')
_SPACED_WORD = re.compile(rb" \w+")
_ANCHOR = "a"
# A bare `tokenizers.Tokenizer` and a rank file do not specify their end tokens.
_DEFAULT_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>"),
    *("</s>", "<eos>", "<end_of_turn>", "[SEP]"),
)

# Byte-level BPE writes each byte as one printable character: itself, or the next unused one from U+0100.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
CHARACTER_OF_BYTE = {byte: byte for byte in range(256)} | {
    byte: 0x100 + rank for rank, byte in enumerate(_UNPRINTABLE_BYTES)
}
_BYTE_OF_CHARACTER = {code: byte for byte, code in CHARACTER_OF_BYTE.items()}


@dataclass(frozen=True, slots=True)
class TokenTable:
    token_bytes: list[bytes]  # b"" for special tokens and unused ids
    added_tokens: dict[str, int]  # special or not
    fallback_tokens: set[int]  # raw bytes, which the encoder uses only for text that has no other token
    strips_leading_space: bool


def find_default_end_tokens(table: TokenTable) -> dict[str, int]:
    return {name: table.added_tokens[name] for name in _DEFAULT_END_TOKENS if name in table.added_tokens}


def decode_byte_level(piece: str) -> bytes:
    try:
        return codecs.charmap_encode(piece, "strict", _BYTE_OF_CHARACTER)[0]
    except UnicodeEncodeError:
        return piece.encode()


def encode_byte_level(text: bytes) -> str:
    return text.decode("latin-1").translate(CHARACTER_OF_BYTE)


def find_missing_bytes(tokens: Container[bytes]) -> list[int]:
    """The bytes that occur in UTF-8 and are no token by themselves."""
    return [byte for byte in (*range(0xC0), *range(0xC2, 0xF5)) if bytes([byte]) not in tokens]


def get_backend(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "get_added_tokens_decoder"):
        raise TypeError(f"{type(tokenizer).__name__} is not a tokenizers.Tokenizer, nor backed by one")
    return backend


def list_steps(stage: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder, as tokenizer.json describes them."""

    def flatten_step(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        (members,) = (value for key, value in step.items() if key != "type")
        return [inner for member in members for inner in flatten_step(member)]

    return [] if stage is None else flatten_step(json.loads(stage.__getstate__()))


def _make_piece_decoder(decode: Callable[[list[str]], str]) -> Callable[[str], bytes]:
    """Decoders special-case the first and last token, so each piece is decoded between two others."""
    before = len(decode([_ANCHOR]))
    after = len(decode([_ANCHOR, _ANCHOR])) - before
    return lambda piece: decode([_ANCHOR, piece, _ANCHOR])[before:-after].encode()


def _read_pieces(backend: Any, added: dict[int, Any]) -> list[str | None]:
    count = backend.get_vocab_size(with_added_tokens=False)
    pieces = list(map(backend.model.id_to_token, range(count)))
    if None in pieces:  # the ids have gaps, so some exceed `count`
        last = max(backend.get_vocab(with_added_tokens=False).values())
        pieces += map(backend.model.id_to_token, range(count, last + 1))
    pieces += [None] * (max(added, default=0) + 1 - len(pieces))
    for token in added:
        pieces[token] = backend.id_to_token(token)
    return pieces


def _find_unknown_token(model: Any) -> int | None:
    if hasattr(model, "unk_token"):
        return model.token_to_id(model.unk_token) if model.unk_token else None
    match = _UNKNOWN_ID.search(model.__getstate__())  # Unigram has no attribute for it
    return int(match[1]) if match else None


def read_token_table(tokenizer: Any) -> TokenTable:
    backend = get_backend(tokenizer)
    kinds = {step["type"] for step in list_steps(backend.decoder)}
    decode = " ".join if backend.decoder is None else backend.decoder.decode
    decode_piece = decode_byte_level if "ByteLevel" in kinds else _make_piece_decoder(decode)

    added = backend.get_added_tokens_decoder()
    pieces = _read_pieces(backend, added)
    token_bytes = [decode_piece(piece) if piece else b"" for piece in pieces]

    fallback_tokens = set()
    if "ByteFallback" in kinds:
        for token, piece in enumerate(pieces):
            if piece and (match := _BYTE_PIECE.fullmatch(piece)):
                token_bytes[token] = bytes.fromhex(match[1])
                fallback_tokens.add(token)
    if "ByteLevel" in kinds:
        # The encoder matches added tokens literally. The decoder corrupts those like "naïve".
        for token, added_token in added.items():
            if backend.model.id_to_token(token) is None:
                token_bytes[token] = added_token.content.encode()

    special = {token for token, added_token in added.items() if added_token.special} - fallback_tokens
    special.update(getattr(tokenizer, "all_special_ids", ()), [_find_unknown_token(backend.model)])
    for token in special - {None}:
        token_bytes[token] = b""

    spaced = (piece for piece, text in zip(pieces, token_bytes, strict=True) if _SPACED_WORD.fullmatch(text))
    first_word = next(spaced, None)
    strips_leading_space = first_word is not None and not decode([first_word]).startswith(" ")
    added_tokens = {added_token.content: token for token, added_token in added.items()}
    return TokenTable(token_bytes, added_tokens, fallback_tokens, strips_leading_space)
