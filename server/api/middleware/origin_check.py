"""Rejects cross-origin browser requests (CSRF and DNS rebinding)."""

from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from server.api.errors import send_error


class OriginCheckMiddleware:
    """Browsers send `Origin` with every method except GET and HEAD. Other clients omit it, and are allowed.

    Omitting CORS headers is insufficient: a page can send a POST without reading its response. Comparing
    origin and host is also insufficient: a page's owner can resolve its name to this machine (DNS rebinding).
    """

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str], has_key: bool) -> None:
        self._app = app
        self._allowed_origins = allowed_origins
        self._allowed_names = {_parse_host_name(origin) for origin in allowed_origins}
        # A page under a rebound name has no key.
        self._allows_any_name = has_key or "*" in allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (reason := self._get_rejection_reason(scope)):
            await send_error(HTTPException(403, f"{reason} See `--allow-origin`."), scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _get_rejection_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is not None:
            is_allowed = origin in self._allowed_origins or "*" in self._allowed_origins
            is_same_origin = origin.partition("://")[2] == host and self._is_trusted_host(host)
            return None if is_allowed or is_same_origin else f"Pages from {origin} may not use this server."
        may_be_browser = scope["method"] in ("GET", "HEAD") and scope["path"] != "/health"
        if may_be_browser and _is_loopback_connection(scope) and not self._is_trusted_host(host):
            return f"This local server does not accept the host name {host}."
        return None

    def _is_trusted_host(self, host: str) -> bool:
        """Whether `host` is allowed, or cannot be registered by a third party."""
        name = _parse_host_name(f"//{host}")
        is_private = (
            "." not in name or name.endswith((".localhost", ".internal")) or bool(_parse_ip_address(name))
        )
        return is_private or self._allows_any_name or name in self._allowed_names


def _parse_host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url


def _parse_ip_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _is_loopback_connection(scope: Scope) -> bool:
    address = _parse_ip_address(scope["server"][0]) if scope.get("server") else None
    return address is not None and address.is_loopback
