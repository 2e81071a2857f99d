"""The JSON encodings of a decoded string's characters.

In constrained or compared strings, an ASCII character has only the encoding of `json.dumps`. Other
characters are raw or `\\u` escapes, never lone surrogates.
"""

import json
from collections.abc import Callable
from json.encoder import encode_basestring, encode_basestring_ascii

from grammar_engine import charsets
from grammar_engine.charsets import CharSet
from grammar_engine.expressions import (
    NOTHING,
    Automaton,
    Chars,
    Choice,
    Concat,
    Expr,
    Literal,
    NonEmpty,
    Repeat,
    Rule,
    make_choice,
)
from schema_converter.caches import record_automaton, record_cache_size, shared_cache
from schema_converter.codegen.numerals import generate_numerals, split_ranges
from schema_converter.languages import has_lone_surrogate

QUOTE = Literal('"')

_BACKSLASH, _U = Literal("\\"), Literal("u")
_SHORT_ESCAPES = {json.loads(f'"\\{letter}"'): letter for letter in '"\\bfnrt'}
_RAW = charsets.complement(charsets.merge_ranges([(0, 0x1F), *charsets.collect_characters('"\\')]))
_BASIC_PLANE = charsets.merge_ranges([(0, 0xFFFF)])
_NEEDS_HEX = charsets.merge_ranges([(0, 7), (0xB, 0xB), (0xE, 0x1F), (0x7F, 0xFFFF)])
_ASTRAL_START = 0x10000


def _make_encodings(charset: CharSet, short_letters: str, as_hex: CharSet) -> Expr:
    hex_forms = [generate_numerals(as_hex, 4, 16)] if as_hex else []
    astral = charsets.intersect(charset, ((_ASTRAL_START, charsets.MAX_CODE_POINT),))
    offsets = [(low - _ASTRAL_START, high - _ASTRAL_START) for low, high in astral]
    for trailing, leading in split_ranges(offsets, 0x400).items():
        first = generate_numerals(tuple((0xD800 + low, 0xD800 + high) for low, high in leading), 4, 16)
        second = generate_numerals(tuple((0xDC00 + low, 0xDC00 + high) for low, high in trailing), 4, 16)
        hex_forms.append(Concat((first, _BACKSLASH, _U, second)))

    escapes: list[Expr] = [Chars(charsets.collect_characters(short_letters))] if short_letters else []
    if hex_forms:
        escapes.append(Concat((_U, make_choice(hex_forms))))
    raw = charsets.intersect(charset, _RAW)
    options: list[Expr] = [Chars(raw)] if raw else []
    if escapes:
        options.append(Concat((_BACKSLASH, make_choice(escapes))))
    return make_choice(options)


# Any character, in every encoding that JSON allows.
ANY_JSON_CHARACTER = Rule(
    "char", _make_encodings(charsets.ANY, "".join(_SHORT_ESCAPES.values()) + "/", _BASIC_PLANE)
)


@shared_cache
def encode_charset(charset: CharSet) -> Expr:
    record_cache_size(len(charset))
    short_letters = "".join(
        letter
        for character, letter in _SHORT_ESCAPES.items()
        if any(low <= ord(character) <= high for low, high in charset)
    )
    return _make_encodings(charset, short_letters, charsets.intersect(charset, _NEEDS_HEX))


def encode_expression(expression: Expr) -> Expr:
    """Matches the JSON encodings, without quotes, of the sentences of an assertion-free `expression`."""
    encoded_parts: dict[Expr, Expr] = {}
    pending_rules: list[tuple[Rule, Rule]] = []  # a queue, since rules may be recursive

    def encode_once(part: Expr) -> Expr:
        if part not in encoded_parts:
            if isinstance(part, Rule):
                encoded_parts[part] = encoded_rule = Rule(part.name)
                pending_rules.append((part, encoded_rule))
            else:
                encoded_parts[part] = _encode_node(part, encode_once)
        return encoded_parts[part]

    root = encode_once(expression)
    for rule, encoded_rule in pending_rules:
        encoded_rule.body = encode_once(rule.body)
    return root


def _encode_node(expression: Expr, encode_child: Callable[[Expr], Expr]) -> Expr:
    match expression:
        case Chars():
            return encode_charset(expression.charset)
        case Literal():
            record_cache_size(len(expression.text))
            return Concat(
                [encode_charset(charsets.collect_characters(character)) for character in expression.text]
            )
        case Concat():
            record_cache_size(len(expression.items))
            return Concat([encode_child(item) for item in expression.items])
        case Choice():
            return Choice([encode_child(option) for option in expression.options])
        case Repeat():
            return Repeat(encode_child(expression.item), expression.minimum, expression.maximum)
        case NonEmpty():
            return NonEmpty(encode_child(expression.item))
        case Automaton():
            edges = [[(encode_child(label), target) for label, target in moves] for moves in expression.edges]
            return record_automaton(
                Automaton(edges, expression.accepting, expression.minimum, expression.maximum)
            )
    raise TypeError(f"{type(expression).__name__} has no encoding")


def encode_string(text: str) -> Expr:
    """Matches `text` as `json.dumps` encodes it, with and without `ensure_ascii`."""
    raw, escaped = encode_basestring(text), encode_basestring_ascii(text)
    if raw == escaped:
        return Literal(raw)
    return NOTHING if has_lone_surrogate(text) else Choice((Literal(raw), Literal(escaped)))


def encode_string_variants(text: str) -> Expr:
    """Matches `text` with its quotes, in every encoding that `encode_expression` allows."""
    return Concat((QUOTE, encode_expression(Literal(text)), QUOTE))
