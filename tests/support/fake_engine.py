"""Serves the real application on a fake engine that emits scripted text, if the grammar allows it."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import uvicorn

from server.api.app import create_app
from server.engine.protocol import Explanation, Failure, Output, TokenLogprobs
from tests.support.fake_models import (
    FakeModel,
    get_fake_model,
)


class FakeEngineClient(FakeModel):
    """Nearly every byte is a token, so characters and markup arrive in pieces."""

    alive = True

    def __init__(self):
        super().__init__(get_fake_model("qwen").tokenizer)
        self.texts = []  # one for each coming request
        self.tokens_per_step = 1
        self.fails = False

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.request.prompt_tokens)

    def submit(self, requests, deliver):
        self.request, self._aborted = requests[0], set()
        tokens = [*self.encode(self.texts.pop(0)), self.eos_token]
        assert self.accepts_tokens(tokens), "the grammar rejects the text"
        self._tasks = [
            asyncio.create_task(self._emit_outputs(request, tokens, deliver)) for request in requests
        ]

    def abort(self, request_ids):
        self._aborted.update(request_ids)

    async def _emit_outputs(self, request, tokens, deliver):
        output_tokens = tokens[: request.sampling.max_tokens]
        for start in range(0, len(output_tokens), self.tokens_per_step):
            await asyncio.sleep(0)
            if request.id in self._aborted:
                return
            step = output_tokens[start : start + self.tokens_per_step]
            logprobs = [
                TokenLogprobs(-1.0, [(token, -1.0)], Explanation(False, self.eos_token)) for token in step
            ]
            is_last = start + len(step) == len(output_tokens)
            if is_last and self.fails:
                deliver(Failure(request.id, "It broke.", caused_by_request=False))
                return
            reason = ("stop" if output_tokens == tokens else "length") if is_last else None
            deliver(
                Output(request.id, step, None if request.sampling.top_logprobs is None else logprobs, reason)
            )


@contextmanager
def serve_app(fake_engine):
    """Yields the URL. The socket listens already, so early requests wait for the server."""
    server = uvicorn.Server(
        uvicorn.Config(create_app(fake_engine.service), log_level="error", lifespan="off", ws="none")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def format_tool_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
