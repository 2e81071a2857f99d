"""The base classes of all response writers.

Chunks are written for every token, so they are plain dictionaries and not pydantic models.
"""

import secrets
import time
from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

from server.api.encoding import EncodedArray, map_to_array, to_json, to_json_fragments
from server.api.parsing import Json
from server.api.requests import GenerationRequest
from server.api.response_store import TenantStore
from server.chat.output.deltas import Delta, LogprobEntry, Usage
from server.chat.service import Service
from server.engine.protocol import Explanation, TokenLogprobs

RequestT = TypeVar("RequestT", bound=GenerationRequest)


def encode_frame(payload: Json) -> str:
    return f"data: {to_json(payload)}\n\n"


def generate_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class ResponseWriter[RequestT: GenerationRequest](ABC):
    """Serializes a request's output: with `encode_response`, or the `encode_stream_` methods in order."""

    def __init__(self, request: RequestT, service: Service, store: TenantStore) -> None:
        self.request = request
        self.spec = request.to_spec(store.tenant)
        self.body_bytes = 0  # of the request, with the stored items that it refers to
        self.received_at = self.first_output_at = time.monotonic()
        self._service = service
        self._with_logprobs = self.spec.sampling.top_logprobs is not None

    @abstractmethod
    def encode_response(self, deltas: list[Delta], usage: Usage) -> list[str]:
        """Returns strings that concatenate to the body."""

    def encode_stream_start(self, choice_count: int, usage: Usage) -> str:
        return ""

    @abstractmethod
    def encode_stream_delta(self, delta: Delta) -> list[str]:
        """Returns strings that concatenate to frames. `delta` has at most `BATCH_SIZE` logprob entries."""

    def encode_stream_end(self, usage: Usage) -> list[str]:
        return []

    def encode_stream_error(self, body: Json) -> str:
        return encode_frame(body)

    async def save(self) -> None:  # noqa: B027 (only stored responses override it)
        """Call it after the response is serialized, and before the client can observe its completion."""

    def _build_steered_field(self, delta: Delta) -> Json:
        return {"steered": delta.steered} if delta.finish_reason and self.request.finish_in_time else {}

    def _decode_token(self, token: int) -> str:
        return self._service.get_token_bytes(token).decode(errors="backslashreplace")

    def _build_logprob_entries(self, logprob_entries: list[LogprobEntry]) -> list[Json] | EncodedArray:
        return map_to_array(self._build_logprob_entry, logprob_entries)

    def _build_logprob_entry(self, entry: LogprobEntry) -> Json:
        logprobs = get_logprobs(entry)
        fields = self._build_candidate(entry.token, logprobs.logprob)
        fields["top_logprobs"] = [self._build_candidate(*top) for top in logprobs.top]
        return fields | self._build_explanation(logprobs) if self.request.explain else fields

    def _build_candidate(self, token: int, logprob: float) -> Json:
        return {
            "token": self._decode_token(token),
            "logprob": logprob,
            "bytes": list(self._service.get_token_bytes(token)),
        }

    def _build_explanation(self, logprobs: TokenLogprobs) -> Json:
        explanation = logprobs.explanation or Explanation(forced=False, overruled=None)
        overruled = None if explanation.overruled is None else self._decode_token(explanation.overruled)
        return {"forced": explanation.forced, "overruled": overruled}


def get_logprobs(entry: LogprobEntry) -> TokenLogprobs:
    """An echoed prompt's first token has no logprob, but the SDK's types do not allow null."""
    return entry.logprobs or TokenLogprobs(0.0, [])


class ChoicesWriter(ResponseWriter[RequestT]):
    """OpenAI's chat and completions share the envelope and differ in their choices."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: RequestT, service: Service, store: TenantStore) -> None:
        super().__init__(request, service, store)
        self._streams_usage = self.request.stream_options.include_usage
        self._envelope = {
            "id": generate_id(self.id_prefix),
            "object": self.chunk_object if self.request.stream else self.response_object,
            "created": int(time.time()),
            "model": self._service.name,
        }
        # A chunk is constant except for its choice.
        null_usage = {"usage": None} if self._streams_usage else {}
        self._chunk_start = f'data: {to_json(self._envelope | null_usage)[:-1]},"choices":['

    def encode_response(self, deltas: list[Delta], usage: Usage) -> list[str]:
        choices = [self._build_choice(delta) for delta in deltas]
        return to_json_fragments({**self._envelope, "choices": choices, "usage": _build_usage(usage)})

    def encode_stream_end(self, usage: Usage) -> list[str]:
        last = (
            encode_frame({**self._envelope, "choices": [], "usage": _build_usage(usage)})
            if self._streams_usage
            else ""
        )
        return [last, "data: [DONE]\n\n"]

    @abstractmethod
    def _build_choice(self, delta: Delta) -> Json: ...

    def _encode_chunk(self, choice: Json) -> str:
        return f"{self._chunk_start}{to_json(choice)}]}}\n\n"


def _build_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
