"""The request fields for sampling parameters and stop conditions."""

import sys
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from server import limits
from server.api.parsing import WireModel, make_field_error
from server.engine.protocol import Sampling
from server.errors import RequestError

_MIN_TEMPERATURE = 1e-5  # dividing logits by a smaller temperature could overflow
_BAN_BIAS = -1e4  # finite, so that the token is still sampled if a grammar allows no other
_UNSET = -1  # llama.cpp's sentinel for an unset token limit or seed
_TOKEN_LIMIT_FIELDS = (
    "n_predict",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
)  # in order of precedence
# For each field of `Sampling` that a model may have a default for: the request fields that set it.
_DEFAULTABLE_FIELDS = {
    **{name: (name,) for name in ("temperature", "top_p", "top_k", "min_p")},
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
}


def _coerce_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _coerce_to_mapping(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in value):
        raise ValueError("Each pair should be a token id and its bias")
    return {str(token): bias for token, bias in value}


def _validate_bias(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return _BAN_BIAS if value is False else validate(value)


TokenLimit = Annotated[int, Field(ge=_UNSET)]
ChoiceCount = Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
TopLogprobCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Bias = Annotated[float, Field(ge=-100, le=100), WrapValidator(_validate_bias)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]],
    Field(max_length=limits.MAX_STOP_STRINGS),
    BeforeValidator(_coerce_to_list, json_schema_input_type=str | list[str]),
]


class SamplingFields(WireModel):
    applies_temperature_last: ClassVar[bool] = False

    n: ChoiceCount = 1
    stop: StopStrings = Field([])
    max_tokens: TokenLimit = _UNSET
    max_completion_tokens: TokenLimit = _UNSET
    max_output_tokens: TokenLimit = _UNSET
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], Bias],
        Field(fail_fast=True),
        BeforeValidator(
            _coerce_to_mapping, json_schema_input_type=dict[str, float] | list[list[float | bool]]
        ),
    ] = Field({})
    seed: int = _UNSET
    finish_in_time: bool = Field(False, description="Complete the grammar within the token limit.")
    explain: bool = Field(False, description="Add `forced` and `overruled` to each logprob entry.")
    ignore_eos: bool = False
    # llama.cpp
    n_cmpl: ChoiceCount = 1
    n_predict: TokenLimit = _UNSET
    n_probs: TopLogprobCount = 0
    repeat_penalty: RepetitionPenalty = 1.0
    repeat_last_n: int = Field(-1, ge=-1)
    # vLLM and SGLang
    stop_token_ids: list[int] = Field([], max_length=limits.MAX_STOP_STRINGS)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False

    def get_choices_per_prompt(self, prompt_count: int) -> int:
        param = self.resolve_alias("n", "n_cmpl")
        count: int = getattr(self, param)
        if prompt_count * count > limits.MAX_SEQUENCES:
            raise RequestError(f"Prompts times `{param}` may be at most {limits.MAX_SEQUENCES}.", param)
        return count

    def get_token_limit(self) -> tuple[str, int] | None:
        """Returns the name and value of the token limit field that takes precedence."""
        return next(
            ((name, getattr(self, name)) for name in _TOKEN_LIMIT_FIELDS if getattr(self, name) != _UNSET),
            None,
        )

    def to_sampling(self, top_logprobs: int | None, min_limit: int) -> Sampling:
        """`top_logprobs` comes from the route's own fields. `min_limit` is the lowest valid token limit."""
        limit_param, limit = self.get_token_limit() or ("max_tokens", sys.maxsize)
        if limit < min_limit:
            raise make_field_error(limit_param, f"Input should be greater than or equal to {min_limit}")
        if self.min_tokens > limit:
            raise RequestError(f"`min_tokens` is greater than `{limit_param}`.", "min_tokens")
        if self.n_probs or self.explain:
            top_logprobs = max(self.n_probs, top_logprobs or 0)
        is_greedy = self.temperature < _MIN_TEMPERATURE or self.top_p == 0
        repetition_penalty = self.get_aliased_value("repetition_penalty", "repeat_penalty")
        return Sampling(
            max_tokens=limit,
            min_tokens=self.min_tokens,
            temperature=0.0 if is_greedy else self.temperature,
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty if self.repeat_last_n else 0.0,
            frequency_penalty=self.frequency_penalty if self.repeat_last_n else 0.0,
            repetition_penalty=repetition_penalty if self.repeat_last_n else 1.0,
            penalty_window=max(self.repeat_last_n, 0),
            temperature_last=self.applies_temperature_last,
            logit_bias=self.logit_bias,
            seed=None if self.seed == _UNSET else self.seed,
            top_logprobs=top_logprobs,
            finish_in_time=self.finish_in_time,
            explain=self.explain,
        )

    def get_omitted_sampling_fields(self) -> frozenset[str]:
        """The fields of `Sampling` that the request sets neither directly nor through another field."""
        set_fields = self.model_fields_set
        omitted = {name for name, synonyms in _DEFAULTABLE_FIELDS.items() if set_fields.isdisjoint(synonyms)}
        if self.top_p == 0:  # greedy
            omitted.discard("temperature")
        if self.repeat_last_n == 0:  # no penalty
            omitted.discard("repetition_penalty")
        return frozenset(omitted)
