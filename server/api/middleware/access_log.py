"""Records each finished request in the access log and the metrics, with no per-token work.

Routes store the request's `generation`, and the `error` that ended it, in the ASGI scope.
"""

import json
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Awaitable
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.errors import describe_error, is_anthropic_path
from server.api.metrics import Metrics, RequestSummary

request_log = logging.getLogger("gramserve.requests")

_CLIENT_CLOSED_STATUS = 499  # nginx's status for a client disconnect
_POLLED_PATHS = ("/health", "/metrics")
_LOGGED_PATH_CHARACTERS = 200
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]+")  # matched in any path, since a 401 or 404 has no route


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        arrived_at, request_id = time.monotonic(), f"req_{secrets.token_hex(12)}"
        sent_status, status = 0, _CLIENT_CLOSED_STATUS

        def send_and_record(message: Message) -> Awaitable[None]:
            nonlocal sent_status, status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                if is_anthropic_path(scope["path"]):
                    message["headers"].append((b"request-id", request_id.encode()))
            elif not message.get("more_body"):
                status = sent_status
            return send(message)

        try:
            with self._metrics.open_requests.track_inprogress():
                await self._app(scope, receive, send_and_record)
        except Exception as error:
            scope["error"] = error
            raise
        finally:
            summary = _summarize_request(scope, status, arrived_at)
            if summary.status != 200 or scope["path"] not in _POLLED_PATHS:
                self._metrics.record_request(getattr(scope.get("route"), "path", "other"), summary)
                if request_log.isEnabledFor(logging.INFO):
                    request_log.info(_format_log_line(scope, request_id, summary))


def _summarize_request(scope: Scope, status: int, arrived_at: float) -> RequestSummary:
    summary = RequestSummary(status, time.monotonic() - arrived_at)
    # Removed from the scope: its traceback references the scope, and the cycle would retain the body.
    if error := scope.pop("error", None):
        # A stream has already sent status 200. The message is omitted, since it may quote the request.
        summary.status, body = describe_error(error, scope["path"])
        summary.error = body["error"]["code"]
    if generation := scope.pop("generation", None):
        usage = generation.get_usage()
        summary.prompt_tokens, summary.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        summary.completion_tokens = usage.completion_tokens
        summary.finish_reasons = Counter(choice.finish_reason or "cancelled" for choice in generation.choices)
        if generation.first_output_at:
            summary.first_token_seconds = generation.first_output_at - arrived_at
    return summary


def _format_log_line(scope: Scope, request_id: str, summary: RequestSummary) -> str:
    """Returns ASCII JSON, so that a path cannot inject a newline or a terminal escape sequence."""
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "id": request_id,
        "client": scope["client"][0] if scope.get("client") else None,
        "method": scope["method"],
        "path": _RESPONSE_ID.sub("{response_id}", scope["path"][:_LOGGED_PATH_CHARACTERS]),
    }
    for name, value in vars(summary).items():
        if value is not None:
            line[name] = round(value, 4) if isinstance(value, float) else value
    return json.dumps(line)
