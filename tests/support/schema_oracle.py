"""Validation by plain `jsonschema`, and random documents from a grammar's masks."""

import json
import re
from decimal import Decimal

import jsonschema

from grammar_engine import Matcher, get_byte_vocabulary
from tests.support.masks import get_allowed_tokens

_FINAL_ANCHOR = re.compile(r"\$$")
_ALPHABETS = [b'"{}[],:', b'"}]', b"ab01", bytes(range(32, 127)), bytes(range(256))]


def _anchor_patterns(subschema):
    """Python's `$` also matches before a final newline. `\\Z` is ECMA-262's `$`."""
    if isinstance(subschema.get("pattern"), str):
        subschema["pattern"] = _FINAL_ANCHOR.sub(r"\\Z", subschema["pattern"])
    if patterns := subschema.get("patternProperties"):
        subschema["patternProperties"] = {_FINAL_ANCHOR.sub(r"\\Z", key): patterns[key] for key in patterns}
    return subschema


def _list_errors(schema, value):
    schema = json.loads(json.dumps(schema), object_hook=_anchor_patterns)
    validator_class = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = validator_class(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    return list(validator.iter_errors(value))


def _is_rounding_error(error):
    """`jsonschema` divides doubles, so it reports that 0.07 is not a multiple of 0.01."""
    if error.validator != "multipleOf":
        return False
    return Decimal(str(error.instance)) % Decimal(str(error.validator_value)) == 0


def is_valid_value(schema, value):
    return all(map(_is_rounding_error, _list_errors(schema, value)))


def _build_object(members):
    assert len(dict(members)) == len(members), f"duplicate key in {members}"
    return dict(members)


def is_valid_document(schema, document):
    return is_valid_value(schema, json.loads(document, object_pairs_hook=_build_object))


def sample_document(grammar, generator, max_length=200):
    """Samples up to `max_length` allowed bytes, then appends the shortest ending. Fails at a dead end."""
    vocabulary = get_byte_vocabulary()
    matcher, document = Matcher(grammar, vocabulary), bytearray()
    while len(document) < max_length:
        allowed = get_allowed_tokens(matcher, vocabulary)
        if matcher.is_complete and (not allowed or generator.random() < 0.15):
            break
        assert allowed, f"dead end after {document}"
        alphabet = generator.choice(_ALPHABETS)
        document.append(generator.choice([byte for byte in allowed if byte in alphabet] or allowed))
        assert matcher.advance(document[-1])
    ending = matcher.shortest_ending(100_000)
    assert all(map(matcher.advance, ending)) and matcher.is_complete
    return (document + bytes(ending)).decode()
