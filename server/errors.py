"""Errors that the server's packages share."""


class SettingsError(Exception):
    """A setting is invalid. The message names its flag or environment variable."""


class RequestError(Exception):
    """The request is invalid, so a retry would fail too."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the invalid request field
        self.code = code


class ServiceError(Exception):
    """The server failed to process a valid request."""


class QueueFullError(ServiceError):
    """A queue is at capacity. A retry may succeed."""
