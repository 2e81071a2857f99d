"""Admission control: limits the number of open requests and the total size of their bodies."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server import limits
from server.errors import QueueFullError


class AdmissionMiddleware:
    """Checks the limits while a route reads its body, so rejection precedes parsing and compilation."""

    def __init__(self, app: ASGIApp, max_open_requests: int) -> None:
        self._app = app
        self._max_open_requests = max_open_requests
        self._open_requests = 0
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0
        is_open = False  # set once the body is complete, so stalled uploads occupy no slot

        async def receive_within_limits() -> Message:
            nonlocal size, is_open
            if is_open:
                return await receive()
            message = await _receive_with_timeout(receive)
            size += len(message.get("body", b""))
            self._open_bytes += len(message.get("body", b""))
            if size > limits.SMALL_BODY_BYTES and self._open_bytes > limits.MAX_OPEN_BODY_BYTES:
                raise QueueFullError("The server is busy with too many large requests.")
            if not message.get("more_body"):
                if self._open_requests >= self._max_open_requests:
                    raise QueueFullError(f"The server is busy with {self._open_requests} requests.")
                self._open_requests += 1
                is_open = True
            return message

        try:
            await self._app(scope, receive_within_limits if scope.get("method") == "POST" else receive, send)
        finally:
            self._open_requests -= is_open
            self._open_bytes -= size


async def _receive_with_timeout(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(limits.MAX_STALL_SECONDS):
            return await receive()
    except TimeoutError:
        message = f"No request body data was received for {limits.MAX_STALL_SECONDS} s."
        raise HTTPException(408, message, {"Connection": "close"}) from None
