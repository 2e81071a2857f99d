"""One sequence's position in its grammar."""

from dataclasses import dataclass, field, replace

import numpy as np

from grammar_engine import Matcher, TokenBudget, TokenBudgetError, Vocabulary
from server.engine.protocol import Explanation, TokenLogprobs
from server.engine.sequence import Sequence
from server.errors import RequestError


@dataclass(slots=True)
class GrammarUpdate:
    """The tokens that a grammar accepted: a prefix of the sampled ones, of which the last may be replaced."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    is_finished: bool = False  # only an EOS token can follow
    is_replaced: bool = False
    error: Exception | None = None  # raised after `tokens`


class GrammarState:
    """One thread at a time uses it: the engine's, or the background matcher's."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.matcher: Matcher
        self.is_plain = not (sequence.request.sampling.finish_in_time or sequence.request.sampling.explain)
        self.excess_work = 0  # in the engine's thread, beyond the allowance for each token
        self.recorded_output_count = 0  # when `excess_work` last changed
        self.must_move = self.is_in_background = self.is_removed = False
        self.background_mask: np.ndarray | None = None
        self._vocabulary: Vocabulary
        self._budget: TokenBudget | None = None

    def load(self, vocabulary: Vocabulary, output_tokens: list[int]) -> GrammarUpdate:
        """Creates the matcher in the arena of `vocabulary`, after the prefix and `output_tokens`."""
        request = self.sequence.request
        assert request.grammar
        try:
            matcher = Matcher(request.grammar, vocabulary)
            for piece in (*request.grammar_prefix, *output_tokens):
                if not (matcher.advance_bytes(piece) if isinstance(piece, bytes) else matcher.advance(piece)):
                    raise RequestError(
                        "The constraint cannot continue the prefilled text.", "messages", "invalid_prefill"
                    )
            if self._budget:
                self._budget.rebind(matcher)
            elif request.sampling.finish_in_time:
                self._budget = _create_budget(matcher, self.sequence.max_length - len(self.sequence.prompt))
            self.matcher, self._vocabulary = matcher, vocabulary
            return GrammarUpdate(is_finished=matcher.is_finished)
        except Exception as error:
            return GrammarUpdate(error=error)

    def advance(self, tokens: list[int], logprobs: list[TokenLogprobs] | None) -> GrammarUpdate:
        """Token by token, so that a request ends or fails where it would without drafts. EOS is not given."""
        update = GrammarUpdate(logprobs=None if logprobs is None else [])
        try:
            for index, sampled_token in enumerate(tokens):
                token_logprobs = logprobs and self._mark_if_forced(logprobs[index], sampled_token)
                if self._budget:
                    token = self._budget.advance(sampled_token)
                elif not self.matcher.advance(token := sampled_token):
                    raise RuntimeError(f"The grammar rejected token {token}, which its mask allowed.")
                update.tokens.append(token)
                update.is_replaced = token != sampled_token
                if token_logprobs and update.logprobs is not None:
                    is_replaced = update.is_replaced
                    update.logprobs.append(
                        _make_certain(token_logprobs, token, sampled_token) if is_replaced else token_logprobs
                    )
                update.is_finished = self.matcher.is_finished
                if update.is_finished or update.is_replaced:
                    break
        except Exception as error:
            update.error = error
        return update

    def _mark_if_forced(self, logprobs: TokenLogprobs, token: int) -> TokenLogprobs:
        text = self._vocabulary.token_bytes[token]
        if not text or not logprobs.explanation or self.matcher.forced_bytes(len(text)) != text:
            return logprobs
        return replace(logprobs, explanation=replace(logprobs.explanation, forced=True))


def _create_budget(matcher: Matcher, token_count: int) -> TokenBudget:
    try:
        return TokenBudget(matcher, token_count)
    except TokenBudgetError as error:
        raise RequestError(
            f"`finish_in_time` cannot be met: `max_tokens` and the context allow {token_count} tokens, "
            f"and the shortest valid text takes {error.needed_count or 'more'}."
        ) from None


def _make_certain(logprobs: TokenLogprobs, token: int, sampled_token: int) -> TokenLogprobs:
    explanation = logprobs.explanation and Explanation(forced=False, overruled=sampled_token)
    return TokenLogprobs(0.0, [(token, 0.0)][: len(logprobs.top)], explanation)
