"""Reads request bodies and sends responses, and cancels the work when the client disconnects."""

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from contextlib import closing
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server import limits
from server.api import handler
from server.api.encoding import join_into_blocks
from server.api.errors import describe_error
from server.api.response_writer import ResponseWriter
from server.chat.generation import Generation
from server.chat.service import Service
from server.errors import RequestError, ServiceError

T = TypeVar("T")

_logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # disables nginx's response buffering
]


async def read_body(request: Request) -> bytes:
    """Ignores the content type, since `curl -d` labels JSON as a form."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is larger than {limits.MAX_BODY_BYTES} bytes.")
    except ClientDisconnect:
        raise RequestError("The body is truncated.") from None
    return bytes(body)


async def cancel_on_disconnect[T](coroutine: Coroutine[Any, Any, T], receive: Receive) -> T | None:
    """Returns None on a disconnect. Requires that the body has been read, so no other message can arrive."""
    task = asyncio.create_task(coroutine)
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        task.cancel()
    return task.result() if task.done() else None


class JsonFragmentsResponse(Response):
    """A JSON body from ASCII strings, which may be computed lazily. A long body uses chunked encoding."""

    def __init__(self, fragments: Iterable[str]) -> None:
        super().__init__()
        self._blocks = map(str.encode, join_into_blocks(fragments))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await cancel_on_disconnect(self.send_to(send), receive)

    async def send_to(self, send: Send) -> None:
        block, next_block = next(self._blocks), next(self._blocks, None)
        headers = [(b"content-type", b"application/json")]
        if next_block is None:
            headers.append((b"content-length", b"%d" % len(block)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while next_block is not None:
            await send({"type": "http.response.body", "body": block, "more_body": True})
            await asyncio.sleep(0)  # `send` suspends only if the client is slow
            block, next_block = next_block, next(self._blocks, None)
        await send({"type": "http.response.body", "body": block})


class GenerationResponse(Response):
    """Runs a request from compilation to the last byte, and cancels it if the client disconnects.

    Nothing is sent until the engine has accepted the request, so earlier errors get their own HTTP status.
    """

    def __init__(self, writer: ResponseWriter[Any], service: Service) -> None:
        super().__init__()
        self._writer = writer
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await cancel_on_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(await handler.start_generation(self._writer, self._service)) as generation:
            scope["generation"] = generation  # for the log line and the metrics, as is `scope["error"]`
            if self._writer.request.stream:
                await self._stream(generation, scope, send)
            else:
                await JsonFragmentsResponse(
                    await handler.write_non_streaming(self._writer, generation)
                ).send_to(send)

    async def _stream(self, generation: Generation, scope: Scope, send: Send) -> None:
        await handler.wait_for_first_output(self._writer, generation)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        error_frame = ""
        try:
            async for text in handler.write_stream(self._writer, generation):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        except Exception as error:
            scope["error"] = error
            # Several clients treat a stream that ends without an error frame as a success.
            error_frame = self._writer.encode_stream_error(describe_error(error, scope["path"])[1])
            if not isinstance(error, RequestError | ServiceError):
                _logger.exception("A stream failed")
        await send({"type": "http.response.body", "body": error_frame.encode()})
