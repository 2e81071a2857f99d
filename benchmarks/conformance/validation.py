"""Validation by `jsonschema`, with ECMA-262 patterns, exact decimals and unique keys."""

import json
import re
from collections import Counter
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import jsonschema
import regex

_ECMA_CLASSES = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
}
_PATTERN_PIECE = re.compile(r"\[(?:\\.|[^\\\]])*\]|\\c.|\\.|[$.]", re.DOTALL)


def _search_ecma_pattern(pattern: str, text: str) -> regex.Match | None:
    """Python reads `\\d`, `\\w`, `\\s`, `.` and `$` more widely than ECMA-262, which schemas follow."""

    def translate_shorthand(escape: re.Match) -> str:
        members = _ECMA_CLASSES.get(escape[0][1].lower())
        return escape[0] if members is None else f"[{'^' * escape[0][1].isupper()}{members}]"

    def translate_piece(found: re.Match) -> str:
        piece = found[0]
        if piece[0] == "[":
            inside = re.sub(
                r"\\.|[\[&|~]",
                lambda match: translate_shorthand(match) if match[0][1:] else "\\" + match[0],
                piece[1:],
            )
            return "[" + inside.replace("]-", r"]\-")
        if piece.startswith(r"\c"):
            return chr(ord(piece[2]) % 32)
        return {"$": r"\Z", ".": r"[^\n\r\u2028\u2029]"}.get(piece) or translate_shorthand(found)

    return regex.search(_PATTERN_PIECE.sub(translate_piece, pattern), text, regex.V1)


def _validate_multiple_of(validator, divisor, instance, schema):
    """`jsonschema` divides doubles, and so finds that 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{instance!r} is not a multiple of {divisor}")


def find_value_error(schema: dict | bool, value: object) -> str | None:
    """The first error that `jsonschema` reports, with ECMA-262 patterns and exact decimals."""
    base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = base(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    ecma = SimpleNamespace(search=_search_ecma_pattern)
    with (
        mock.patch.dict(base.VALIDATORS, multipleOf=_validate_multiple_of),
        mock.patch("jsonschema._keywords.re", ecma),
        mock.patch("jsonschema._utils.re", ecma),
    ):
        error = next(validator.evolve().iter_errors(value), None)
    return error and f"{error.json_path}: {error.message:.200}"


def find_document_error(schema: dict | bool, document: str) -> str | None:
    repeated = []

    def build_object(members: list[tuple[str, object]]) -> dict:
        repeated.extend(key for key, count in Counter(key for key, _ in members).items() if count > 1)
        return dict(members)

    value = json.loads(document, object_pairs_hook=build_object)
    return f"the key {repeated[0]!r} is repeated" if repeated else find_value_error(schema, value)
