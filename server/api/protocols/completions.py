"""POST /v1/completions"""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from server import limits
from server.api.encoding import map_to_array
from server.api.fields.sampling import TopLogprobCount
from server.api.parsing import Json, TokenIds
from server.api.requests import GenerationRequest
from server.api.response_writer import ChoicesWriter, get_logprobs
from server.chat.generation_spec import Prompt
from server.chat.output.deltas import Delta, LogprobEntry
from server.constraints.specs import AnyConstraint


def _coerce_to_prompts(value: Any) -> Any:
    is_single_prompt = isinstance(value, str) or (
        isinstance(value, list) and bool(value) and isinstance(value[0], int)
    )
    return [value] if is_single_prompt else value


def _validate_prompt(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic's message would describe only one member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("Input should be a string or a list of token ids") from None


class PromptRequest(GenerationRequest):
    """A request to continue texts."""

    min_token_limit = 0  # to compute only the prompt's logprobs

    prompt: Annotated[
        list[Annotated[str | TokenIds, WrapValidator(_validate_prompt)]],
        Field(min_length=1, max_length=limits.MAX_SEQUENCES, fail_fast=True),
        BeforeValidator(_coerce_to_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]

    def _build_prompts(self, constraint: AnyConstraint | None) -> list[Prompt]:
        return list(self.prompt)


class CompletionRequest(PromptRequest):
    logprobs: TopLogprobCount | None = None
    echo: bool = False

    def _get_top_logprob_count(self) -> int | None:
        return self.logprobs

    def _is_echo_enabled(self) -> bool:
        return self.echo


class CompletionWriter(ChoicesWriter[CompletionRequest]):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def encode_stream_delta(self, delta: Delta) -> list[str]:
        return [self._encode_chunk(self._build_choice(delta))]

    def _build_choice(self, delta: Delta) -> Json:
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": self._build_logprobs(delta.logprob_entries) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
            **self._build_steered_field(delta),
        }

    def _build_logprobs(self, logprob_entries: list[LogprobEntry]) -> Json:
        columns: dict[str, Callable[[LogprobEntry], Any]] = {
            "tokens": lambda entry: self._decode_token(entry.token),
            "token_logprobs": lambda entry: get_logprobs(entry).logprob,
            "top_logprobs": self._build_top_logprobs,
            "text_offset": lambda entry: entry.text_offset,
        }
        if self.request.explain:
            columns["forced"] = lambda entry: self._build_explanation(get_logprobs(entry))["forced"]
            columns["overruled"] = lambda entry: self._build_explanation(get_logprobs(entry))["overruled"]
        return {name: map_to_array(convert, logprob_entries) for name, convert in columns.items()}

    def _build_top_logprobs(self, entry: LogprobEntry) -> dict[str, float]:
        """This route always lists the sampled token, even if it is not among the most likely."""
        logprobs = get_logprobs(entry)
        candidates = [*logprobs.top, (entry.token, logprobs.logprob)]
        return {self._decode_token(token): logprob for token, logprob in candidates}
