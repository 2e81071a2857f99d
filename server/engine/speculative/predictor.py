"""Predicts a sequence's next token without the model, and learns how often such predictions are accepted."""

from dataclasses import dataclass

from grammar_engine import Matcher, Vocabulary
from server.engine.speculative.prompt_lookup import PromptLookup

# An outcome is one of these, or else a token of punctuation and whitespace.
_FORCED, _COPIED, _UNPREDICTED = -1, -2, -3
# A token's class is one of these, or else the token itself, so the table holds no request's words or numbers.
_NO_TOKEN, _WORD, _SPACED_WORD, _NUMBER = -1, -2, -3, -4

_FORCED_BYTES, _SUFFIX_BYTES = 24, 4  # read to find one token, and to find the end of one
_MAX_COUNT_SUM = 64  # a context's counts are halved when they reach this sum, so that they follow the load
_MAX_CONTEXTS = 20_000  # the table is cleared beyond this
_MAX_TRIED_OUTCOMES = 4


@dataclass(slots=True)
class Prediction:
    counts: dict[int, float]  # of the outcomes in this context, shared by all sequences
    forced: int | None  # the longest token that the grammar's forced text starts with
    copied: int | None  # from the lookup
    token: int | None = None
    probability: float = 0.0


class TokenPredictor:
    """Counts what came next in key context: the classes of the last, the forced and the copied token.

    That tells which of the two to trust, and it learns what the model prefers where the grammar leaves a
    choice, such as its indentation, or closing the string where the copied sentence ends.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._tokens = {text: vocabulary.canonical_token(text) for text in vocabulary.token_bytes if text}
        self._token_classes: dict[int | None, int] = {None: _NO_TOKEN}
        self._token_classes.update(
            (token, _classify_token(token, text)) for token, text in enumerate(vocabulary.token_bytes)
        )
        self._counts_by_context: dict[tuple[int, ...], dict[int, float]] = {}

    def predict(self, last_token: int, lookup: PromptLookup, matcher: Matcher | None) -> Prediction:
        """The matcher allows the prediction's token, and is left as it was."""
        forced = self._find_longest_token(matcher.forced_bytes(_FORCED_BYTES)) if matcher else None
        text, match_length = lookup.find_continuation()
        copied = self._find_longest_token(text)
        if matcher and copied is not None and copied != forced:
            # A token may run on into what the grammar forces after it, as a space does into a quote.
            suffix = _get_forced_bytes_after(matcher, copied)
            copied = None if suffix is None else self._find_longest_token(self._token_bytes[copied] + suffix)
        prediction = Prediction(
            self._get_counts(last_token, forced, copied, match_length, matcher is not None), forced, copied
        )

        counts = prediction.counts
        total = sum(counts.values())
        for outcome in sorted(counts, key=counts.__getitem__, reverse=True)[:_MAX_TRIED_OUTCOMES]:
            if outcome == _UNPREDICTED:
                continue
            if outcome < 0 or matcher is None or _get_forced_bytes_after(matcher, outcome) is not None:
                prediction.token = forced if outcome == _FORCED else copied if outcome == _COPIED else outcome
                prediction.probability = counts[outcome] / total
                break
            total -= counts[outcome]
        return prediction

    def record_outcome(self, prediction: Prediction, token: int) -> None:
        """Counts the token that was sampled at the prediction's position."""
        if token in (prediction.forced, prediction.copied):
            outcome = _FORCED if token == prediction.forced else _COPIED
        else:
            outcome = token if self._token_classes[token] == token else _UNPREDICTED
        counts = prediction.counts
        counts[outcome] = counts.get(outcome, 0) + 1
        if sum(counts.values()) >= _MAX_COUNT_SUM:
            for key in list(counts):
                counts[key] /= 2
                if key >= 0 and counts[key] < 0.5:
                    counts[_UNPREDICTED] += counts.pop(key)

    def _get_counts(
        self, last_token: int, forced: int | None, copied: int | None, match_length: int, constrained: bool
    ) -> dict[int, float]:
        token_classes = self._token_classes
        if forced is None:
            context: tuple[int, ...] = (
                constrained,
                token_classes[last_token],
                token_classes[copied],
                0 if copied is None else match_length,
            )
        else:
            context = (
                token_classes[last_token],
                token_classes[forced],
                0 if copied is None else 1 + (copied != forced),
            )
        if context not in self._counts_by_context:
            if len(self._counts_by_context) == _MAX_CONTEXTS:
                self._counts_by_context.clear()
            # Pseudocounts, which a few outcomes outweigh.
            counts = self._counts_by_context[context] = {_UNPREDICTED: 0.6}
            if forced is not None:
                counts[_FORCED] = 2.0
            if copied is not None and copied != forced:
                counts[_COPIED] = 0.2 * match_length
        return self._counts_by_context[context]

    def _find_longest_token(self, text: bytes) -> int | None:
        for length in range(len(text), 0, -1):
            if (token := self._tokens.get(text[:length])) is not None:
                return token
        return None


def _classify_token(token: int, text: bytes) -> int:
    if not text:
        return _NO_TOKEN
    if text.strip().isdigit():
        return _NUMBER
    if text.isascii() and not any(map(str.isalnum, text.decode())):
        return token
    return _SPACED_WORD if text[:1].isspace() else _WORD


def _get_forced_bytes_after(matcher: Matcher, token: int) -> bytes | None:
    """None if the token is rejected."""
    if not matcher.advance(token):
        return None
    suffix = matcher.forced_bytes(_SUFFIX_BYTES)
    matcher.rollback(1)
    return suffix
