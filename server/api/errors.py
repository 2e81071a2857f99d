"""Serializes errors in OpenAI's format, or in Anthropic's on its routes, so that the SDKs display them."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from server.api.parsing import Json
from server.errors import QueueFullError, RequestError, ServiceError

# Any other exception is a server bug, and its traceback is logged.
EXPECTED_ERRORS = (RequestError, ServiceError, HTTPException)

_RETRY_AFTER_SECONDS = 2
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


def is_anthropic_path(path: str) -> bool:
    return path.startswith("/v1/messages")


def describe_error(error: Exception, path: str) -> tuple[int, Json]:
    """Returns the status and the body. Clients retry a 5xx, so bad input never gets one."""
    param = code = None
    if isinstance(error, RequestError):
        status, message, param, code = 400, str(error), error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
    elif isinstance(error, QueueFullError):
        status, message, code = 429, f"{error} Try again shortly.", "server_busy"
    elif isinstance(error, ServiceError):
        status, message = 500, str(error)
    else:
        status, message = 500, "The server failed on this request. Its log has the details."
    error_types, envelope = (
        (_ANTHROPIC_ERROR_TYPES, {"type": "error"}) if is_anthropic_path(path) else (_ERROR_TYPES, {})
    )
    error_type = error_types.get(status, "invalid_request_error")
    details = {"message": message, "type": error_type, "param": param, "code": code}
    return status, {**envelope, "error": details}


def build_error_response(error: Exception, path: str) -> JSONResponse:
    status, body = describe_error(error, path)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(
        body, status, {"Retry-After": str(_RETRY_AFTER_SECONDS)} if status == 429 else headers
    )


async def send_error(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """Sends the response for `error` from a middleware, without calling the application."""
    scope["error"] = error
    await build_error_response(error, scope["path"])(scope, receive, send)


async def handle_error(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):  # the router's default detail
        error.detail = f"There is no route {request.method} {request.url.path}."
    request.scope["error"] = error
    return build_error_response(error, request.scope["path"])
