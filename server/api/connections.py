"""Connection-level handling: header size limit, socket options, and removal of `Upgrade` headers."""

import re
import resource
import socket
import sys
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server import limits

_UPGRADE_HEADER = re.compile(rb"(?i)(?<=\r\n)upgrade:[^\r\n]*\r\n")


class BoundedHttpProtocol(HttpToolsProtocol):
    """uvicorn would buffer a URL or headers of any size, even from an unauthenticated client.

    `http="h11"` needs no subclass, but takes twice the CPU time per request and 1.6 times per chunk.
    These methods are private to uvicorn, so pyproject.toml caps its minor version.
    """

    _buffered_bytes = 0
    _is_between_requests = True

    def data_received(self, data: bytes | memoryview) -> None:
        self._buffered_bytes += len(data)
        super().data_received(
            _remove_upgrade_header(bytes(data)) if self._is_between_requests else bytes(data)
        )
        if self._buffered_bytes > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are larger than {limits.MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._buffered_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()


def _remove_upgrade_header(request: bytes) -> bytes:
    """Java's client offers HTTP/2 in each request, and httptools drops the body of one that does."""
    header = _UPGRADE_HEADER.search(request, 0, request.find(b"\r\n\r\n") + 2)
    return request[: header.start()] + request[header.end() :] if header else request


def configure_connection_limits(listener: socket.socket) -> None:
    # The usual limit of 1,024 open files is below the queue capacity. macOS rejects its own hard limit.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Accepted sockets inherit this. Linux closes one whose peer stops reading, which cancels its request.
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.MAX_STALL_SECONDS * 1000))
