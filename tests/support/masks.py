"""Reads a matcher's masks, and compares them with an oracle's."""

import os

import numpy as np

from grammar_engine import Matcher

SEEDS = range(int(os.environ.get("GRAMSERVE_TEST_SEEDS", 12)))


class ListedSentences:
    def __init__(self, sentences):
        self.sentences = {sentence.encode() for sentence in sentences}
        self.prefixes = {text[:end] for text in self.sentences for end in range(len(text) + 1)}

    def is_prefix(self, text):
        return text in self.prefixes

    def accepts(self, text):
        return text in self.sentences


def get_allowed_tokens(matcher, vocabulary):
    row = vocabulary.new_bitmask()
    row[:] = -1
    matcher.fill_bitmask(row)
    return np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist()


def compare_masks_on_walk(rng, grammar, oracle, vocabulary, steps=8):
    matcher, consumed = Matcher(grammar, vocabulary), []
    (end_token,) = vocabulary.end_tokens
    for _ in range(steps):
        text = b"".join(vocabulary.token_bytes[token] for token in consumed)
        expected = [
            token
            for token, piece in enumerate(vocabulary.token_bytes)
            if piece and oracle.is_prefix(text + piece)
        ]
        complete = oracle.accepts(text)
        assert get_allowed_tokens(matcher, vocabulary) == expected + [end_token] * complete, text
        assert matcher.is_complete == complete
        assert oracle.is_prefix(text + matcher.forced_bytes())
        if matcher.is_finished:
            assert not expected
        for token in rng.sample(range(end_token), 5):
            assert matcher.fork().advance(token) == (token in expected)
            if token not in expected:
                assert not matcher.advance(token)

        if rng.random() < 0.1:
            vocabulary.arena_manager.collect_garbage()
        if not expected or rng.random() < 0.15:
            count = rng.randint(0, len(consumed))
            matcher = matcher.fork()
            matcher.rollback(count)
            del consumed[len(consumed) - count :]
        else:
            consumed.append(rng.choice(expected))
            assert matcher.advance(consumed[-1])
