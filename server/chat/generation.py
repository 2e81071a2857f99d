"""A running `GenerationSpec`: the source of every response, streaming or not."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from server import limits
from server.chat.output.deltas import Delta, Usage
from server.chat.output.detokenizer import IncrementalDetokenizer
from server.chat.submitter import Submitter
from server.engine.process.client import EngineClient
from server.engine.protocol import Event, Failure, Request, Sampling
from server.errors import QueueFullError, RequestError, ServiceError


class Generation:
    """Submits its requests on construction. Consume it once, with `stream` or `collect`, and close it."""

    def __init__(
        self,
        engine: EngineClient,
        requests: list[Request],
        choices: list[IncrementalDetokenizer],
        choices_per_prompt: int,
    ) -> None:
        self.choices = choices
        self.first_output_at: float | None = None  # by `time.monotonic`
        self._engine = engine
        self._choices_per_prompt = choices_per_prompt
        self._running = {request.id: choice for request, choice in zip(requests, self.choices, strict=True)}
        self._pending_choices: dict[int, IncrementalDetokenizer] = {}
        self._buffered_logprob_count = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._requests = requests
        self._submitter = Submitter(engine, requests, choices_per_prompt, self._on_event)

    async def wait_until_started(self) -> None:
        """Raises the engine's error, if it rejects the request, before a response has started."""
        await self._changed.wait()
        if self._error:
            raise self._error

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Yields all pending output at once, so a slow consumer gets fewer, larger deltas."""
        while self._running or self._pending_choices:
            await self._wait_for_change()
            if self._pending_choices:
                deltas = [choice.pop_delta() for choice in self._pending_choices.values()]
                self._pending_choices.clear()
                self._buffered_logprob_count = 0
                yield deltas
        if self._error:
            raise self._error

    async def collect(self) -> list[Delta]:
        """Returns one complete delta for each choice."""
        while self._running:
            await self._wait_for_change()
        if self._error:
            raise self._error
        return [choice.pop_delta() for choice in self.choices]

    def get_usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        usages = [choice.get_usage() for choice in self.choices]
        prompt_usages = usages[:: self._choices_per_prompt]
        return Usage(
            sum(usage.prompt_tokens for usage in prompt_usages),
            sum(usage.cached_tokens for usage in prompt_usages),
            sum(usage.completion_tokens for usage in usages),
            sum(usage.reasoning_tokens for usage in usages),
        )

    def close(self) -> None:
        """Aborts the engine requests of unfinished choices."""
        self._submitter.close()
        if self._running:
            self._engine.abort(list(self._running))
            self._running.clear()

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _on_event(self, event: Event) -> None:
        self._changed.set()
        if isinstance(event, Failure):
            request_error = RequestError(event.message, event.param, event.code)
            self._error = request_error if event.caused_by_request else ServiceError(event.message)
            self.close()
            return
        for entries in (event.logprobs, event.prompt_logprobs):
            if entries:
                self._buffered_logprob_count += sum(1 + len(entry.top) for entry in entries)
        if self._buffered_logprob_count > limits.MAX_BUFFERED_LOGPROBS:
            message = (
                f"The response has more than {limits.MAX_BUFFERED_LOGPROBS} logprobs that have not been sent."
            )
            self._error = RequestError(f"{message} Stream it and keep reading, or request fewer.", "logprobs")
            self.close()
            return
        self.first_output_at = self.first_output_at or time.monotonic()
        self._submitter.mark_started(event.request_id)
        choice = self._running[event.request_id]
        choice.add_output(event)
        if choice.finish_reason:
            del self._running[event.request_id]
            if not event.finish_reason:  # a stop string or stop token, which the engine does not detect
                self._engine.abort([event.request_id])
            if choice.unverified_output:
                self._verify_completeness(choice, choice.unverified_output)
                return
        if choice.has_pending_output:
            self._pending_choices[choice.index] = choice

    def _verify_completeness(self, choice: IncrementalDetokenizer, output: tuple[int | bytes, ...]) -> None:
        """Withholds `choice` until the engine has reported whether its grammar accepts `output`.

        With `finish_in_time` and `max_tokens` 0, a request stops if its `grammar_prefix` is a sentence
        and fails otherwise. It needs no forward pass.
        """
        request = self._requests[choice.index]
        probe = replace(
            request,
            id=self._engine.new_request_id(),
            prompt_tokens=request.prompt_tokens[:1],
            sampling=Sampling(max_tokens=0, finish_in_time=True),
            grammar_prefix=request.grammar_prefix + output,
        )
        try:
            self._engine.submit([probe], self._on_probe_event)
        except QueueFullError:  # "length" guarantees nothing about the text, so it is always correct
            self._pending_choices[choice.index] = choice
        else:
            self._running[probe.id] = choice
            self._pending_choices.pop(choice.index, None)

    def _on_probe_event(self, event: Event) -> None:
        if isinstance(event, Failure) or event.finish_reason:
            choice = self._running.pop(event.request_id)
            if not isinstance(event, Failure) and event.finish_reason == "stop":
                choice.finish_reason = "stop"
            self._pending_choices[choice.index] = choice
            self._changed.set()
