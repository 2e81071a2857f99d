"""POST /completion, llama.cpp's own route."""

import time

from pydantic import Field

from server.api.encoding import to_json_fragments
from server.api.parsing import Json
from server.api.protocols.completions import PromptRequest
from server.api.response_writer import ResponseWriter, encode_frame
from server.chat.output.deltas import Delta, Usage


class LlamaCppRequest(PromptRequest):
    applies_temperature_last = True

    # Only llama.cpp's clients come here, so its defaults apply where the model has none.
    temperature: float = Field(0.8, ge=0, le=100)
    top_k: int = Field(40, ge=-1)
    top_p: float = Field(0.95, ge=0, le=1)
    min_p: float = Field(0.05, ge=0, le=1)
    return_tokens: bool = False


class LlamaCppWriter(ResponseWriter[LlamaCppRequest]):
    def encode_response(self, deltas: list[Delta], usage: Usage) -> list[str]:
        results = [
            self._build_result(delta, self.request.return_tokens) | self._build_finish_fields(delta)
            for delta in deltas
        ]
        return to_json_fragments(results if len(results) > 1 else results[0])

    def encode_stream_delta(self, delta: Delta) -> list[str]:
        has_output = delta.text or delta.tokens or delta.logprob_entries
        frames = encode_frame(self._build_result(delta, with_tokens=True)) if has_output else ""
        if delta.finish_reason:  # a separate frame, since some clients ignore text in the last one
            frames += encode_frame(
                {"index": delta.index, "content": "", "tokens": [], **self._build_finish_fields(delta)}
            )
        return [frames]

    def _build_result(self, delta: Delta, with_tokens: bool) -> Json:
        tokens = list(delta.tokens) if with_tokens else []
        result = {"index": delta.index, "content": delta.text, "tokens": tokens, "stop": False}
        if self._with_logprobs:
            result["completion_probabilities"] = self._build_logprob_entries(delta.logprob_entries)
        return result

    def _build_candidate(self, token: int, logprob: float) -> Json:
        return {"id": token, **super()._build_candidate(token, logprob)}

    def _build_finish_fields(self, delta: Delta) -> Json:
        usage = delta.usage
        assert usage
        stop_string = delta.stopped_by if isinstance(delta.stopped_by, str) else ""
        stop_type = "word" if stop_string else "limit" if delta.finish_reason == "length" else "eos"
        fills_context = usage.prompt_tokens + usage.completion_tokens >= self._service.model.max_context
        prompt_seconds = self.first_output_at - self.received_at
        return {
            "stop": True,
            "model": self._service.name,
            "stop_type": stop_type,
            "stopping_word": stop_string,
            "truncated": stop_type == "limit" and fills_context,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": {
                "cache_n": usage.cached_tokens,
                **_build_timing("prompt", usage.prompt_tokens - usage.cached_tokens, prompt_seconds),
                **_build_timing(
                    "predicted", usage.completion_tokens, time.monotonic() - self.first_output_at
                ),
            },
            **self._build_steered_field(delta),
        }


def _build_timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
