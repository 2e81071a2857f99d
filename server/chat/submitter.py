"""Submits a request's requests to the engine in batches of bounded size."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import batched

from server.engine.process.client import EngineClient
from server.engine.protocol import Event, Request
from server.errors import QueueFullError

# Prompt tokens of one request that wait for their prefill. This bounds the engine's memory, and the time for
# which pickling and unpickling a batch hold the GIL.
_MAX_QUEUED_TOKENS = 2**17
_RETRY_SECONDS = 0.1


class Submitter:
    """Submits the first batch when it is created, which may raise QueueFullError. Later batches wait."""

    def __init__(
        self,
        engine: EngineClient,
        requests: list[Request],
        choices_per_prompt: int,
        deliver: Callable[[Event], None],
    ) -> None:
        self._engine = engine
        self._deliver: Callable[[Event], None] | None = deliver
        self._unsubmitted = deque(batched(requests, choices_per_prompt))  # the choices of each prompt
        self._queued_token_counts: dict[int, int] = {}  # by the id of each prompt's first request
        self._timer: asyncio.TimerHandle | None = None
        self._submit_batch()

    def mark_started(self, request_id: int) -> None:
        """Call it for each output of the engine."""
        if not self._unsubmitted or self._queued_token_counts.pop(request_id, None) is None:
            return
        if not self._timer and sum(self._queued_token_counts.values()) <= _MAX_QUEUED_TOKENS // 2:
            self._timer = asyncio.get_running_loop().call_later(0, self._submit_or_retry)

    def close(self) -> None:
        self._unsubmitted.clear()
        self._deliver = None  # breaks the reference cycle with its owner
        if self._timer:
            self._timer.cancel()

    def _submit_or_retry(self) -> None:
        self._timer = None
        try:
            self._submit_batch()
        except QueueFullError:
            self._timer = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._submit_or_retry)

    def _submit_batch(self) -> None:
        assert self._deliver
        budget = _MAX_QUEUED_TOKENS - sum(self._queued_token_counts.values())
        batch: list[Request] = []
        token_counts = {}
        for requests in self._unsubmitted:
            if budget <= 0:
                break
            batch += requests
            token_counts[requests[0].id] = len(requests[0].prompt_tokens)
            budget -= len(requests[0].prompt_tokens)
        self._engine.submit(batch, self._deliver)
        self._queued_token_counts |= token_counts
        for _ in token_counts:
            self._unsubmitted.popleft()
