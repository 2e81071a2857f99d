"""Validates new requests, a bounded amount in each step, so that a large submission stalls no stream."""

from collections import OrderedDict
from collections.abc import Mapping

import numpy as np

from server.engine.protocol import ModelInfo, Request, Sampling
from server.engine.sequence import LogitBias, Sequence
from server.errors import RequestError

_MAX_PENALTY = 1e12  # also of biases, so that adjusted logits stay finite in float32
# In the units of the matcher's work, of about 2 ns.
_WORK_PER_REQUEST = 20_000
_WORK_PER_TOKEN = 25


class RequestQueue:
    """Converts a prompt or a logit bias once for consecutive requests that share the same object."""

    def __init__(self, info: ModelInfo) -> None:
        self.requests: OrderedDict[int, Request] = OrderedDict()
        self.total_work = 0
        self._info = info
        self._last_prompt: tuple[list[int], np.ndarray] | None = None
        self._last_bias: tuple[Mapping[int, float], LogitBias] | None = None

    def create_sequence(self, request: Request) -> Sequence:
        """Raises `RequestError` for any value that could break a step that other requests share."""
        self.total_work += _WORK_PER_REQUEST
        sampling, prompt_length, max_context = (
            request.sampling,
            len(request.prompt_tokens),
            self._info.max_context,
        )
        try:
            if not prompt_length:
                raise RequestError("The prompt has no tokens.")
            if prompt_length + min(sampling.max_tokens, 1) > max_context:
                raise RequestError(
                    f"The prompt has {prompt_length} tokens, and fills the context of {max_context}."
                )
            _validate_sampling(sampling)
            return Sequence(
                request,
                self._convert_prompt(request.prompt_tokens),
                min(prompt_length + sampling.max_tokens, max_context),
                self._convert_bias(sampling.logit_bias) if sampling.logit_bias else None,
            )
        finally:
            if not self.requests:  # the caller may now change those objects
                self._last_prompt = self._last_bias = None

    def _convert_prompt(self, tokens: list[int]) -> np.ndarray:
        if self._last_prompt is None or self._last_prompt[0] is not tokens:
            self._last_prompt = tokens, self._convert_tokens(tokens, "The prompt")
        return self._last_prompt[1]

    def _convert_bias(self, bias: Mapping[int, float]) -> LogitBias:
        if self._last_bias is None or self._last_bias[0] is not bias:
            values = np.array(list(bias.values()), np.float64)
            if not (values <= _MAX_PENALTY).all():
                raise RequestError(f"logit_bias has a value that is NaN or over {_MAX_PENALTY:g}.")
            values[values < np.finfo(np.float32).min] = -np.inf
            tokens = self._convert_tokens(list(bias), "logit_bias")
            self._last_bias = bias, LogitBias(tokens, values.astype(np.float32))
        return self._last_bias[1]

    def _convert_tokens(self, tokens: list[int], name: str) -> np.ndarray:
        self.total_work += _WORK_PER_TOKEN * len(tokens)
        array = np.array(tokens)
        if not 0 <= array.min() <= array.max() < self._info.vocabulary_size:
            raise RequestError(f"{name} has a token id outside 0 to {self._info.vocabulary_size - 1}.")
        return array.astype(np.int32)


def _validate_sampling(sampling: Sampling) -> None:
    if (sampling.score_prompt or sampling.explain) and sampling.top_logprobs is None:
        raise RequestError("score_prompt and explain need top_logprobs.")
    validity = {
        "max_tokens": sampling.max_tokens >= 0,
        "temperature": sampling.temperature >= 0,
        "top_p": 0 <= sampling.top_p <= 1,
        "min_p": 0 <= sampling.min_p <= 1,
        "presence_penalty": abs(sampling.presence_penalty) <= _MAX_PENALTY,
        "frequency_penalty": abs(sampling.frequency_penalty) <= _MAX_PENALTY,
        "repetition_penalty": 1 / _MAX_PENALTY <= sampling.repetition_penalty <= _MAX_PENALTY,
        "penalty_window": sampling.penalty_window >= 0,
        "top_logprobs": (sampling.top_logprobs or 0) >= 0,
    }
    for name, is_valid in validity.items():
        if not is_valid:
            raise RequestError(f"{name} cannot be {getattr(sampling, name)}.")
