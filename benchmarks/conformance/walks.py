"""Random documents, sampled from the masks of a byte vocabulary."""

import random

import numpy as np

from grammar_engine import Grammar, Matcher, Vocabulary

_END = 256
_BYTES = Vocabulary([bytes([byte]) for byte in range(256)] + [b""], [_END])
_PUNCTUATION = list(b'"{}[],:')


class DeadEndError(Exception):
    pass


def _get_mask_bits(matcher: Matcher, row: np.ndarray) -> np.ndarray:
    matcher.fill_bitmask(row)
    return np.unpackbits(row.view(np.uint8), bitorder="little")


def generate_document(grammar: Grammar, generator: random.Random, target_length: int = 200) -> str | None:
    """Samples bytes from the masks, and prefers closing after `target_length`. None if it does not end.

    Extra keys can delay a required key without limit, so a long walk follows the shortest ending.
    """
    ending: list[int] = []
    matcher, row, text = Matcher(grammar, _BYTES), _BYTES.new_bitmask(), bytearray()
    while len(text) < 50 * target_length:
        allowed = _get_mask_bits(matcher, row).nonzero()[0].tolist()
        if not allowed:
            raise DeadEndError(bytes(text))
        closing = [byte for byte in allowed if byte in (_END, *b'"]}')]
        closing_probability = 0.15 if len(text) < target_length else 0.9
        preferred = generator.choice(
            [_PUNCTUATION, list(b"abc01"), range(32, 127), range(32, 127), range(257)]
        )
        if not ending and len(text) >= 4 * target_length:
            if (shortest := matcher.shortest_ending(50 * target_length)) is None:
                return None
            ending = [_END, *reversed(shortest)]
        if ending:
            token = ending.pop()
            if token not in allowed:
                raise DeadEndError(bytes(text))
        elif closing and generator.random() < closing_probability:
            token = generator.choice(closing)
        else:
            token = generator.choice([byte for byte in allowed if byte in preferred] or allowed)
        if token == _END:
            return text.decode()
        if not matcher.advance(token):
            raise DeadEndError(bytes(text))
        text.append(token)
    return None
