"""Authenticates requests by API key. Each key is a tenant, with its own prefix cache and stored responses."""

import base64
import hashlib
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from server.api.errors import send_error

# Makes a browser prompt for the key, and send it with the playground's requests.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="gramserve", charset="UTF-8"'}


class ApiKeyMiddleware:
    """Takes the key as a Bearer token, in `x-api-key`, or as the HTTP Basic password of any user."""

    def __init__(self, app: ASGIApp, api_keys: Iterable[str]) -> None:
        self._app = app
        # Digests are looked up, so the lookup time reveals nothing of a key. All Ray replicas agree on them.
        self._tenants = {hashlib.sha256(key.encode()).hexdigest() for key in api_keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            tenant = self._find_tenant(Headers(scope=scope))
            if tenant is None:
                message = (
                    "The API key is missing or wrong. "
                    "Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                )
                return await send_error(HTTPException(401, message, _CHALLENGE), scope, receive, send)
            scope["tenant"] = tenant
        await self._app(scope, receive, send)

    def _find_tenant(self, headers: Headers) -> str | None:
        """Anthropic's clients may send both headers, one of them with a key for another service."""
        keys = (
            _parse_api_key(headers.get("authorization", "")),
            headers.get("x-api-key", "").encode("latin-1"),
        )
        digests = (hashlib.sha256(key).hexdigest() for key in keys)
        return next((digest for digest in digests if digest in self._tenants), None)


def get_tenant(scope: Scope) -> str:
    """The digest of the request's API key, or "" if the server has no keys."""
    return scope.get("tenant", "")


def _parse_api_key(authorization: str) -> bytes:
    scheme, _, credentials = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except ValueError:
        return b""
