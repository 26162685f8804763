"""Why a call failed: exceptions that distinguish a bad request from a failed server."""

from typing import Any

import grpc

from kvrelay._status import ErrorInfo, RetryInfo, Status
from kvrelay.v1 import errors_pb2

__all__ = [
    "BusyError",
    "Error",
    "RequestError",
    "ServerError",
    "error_details",
    "error_reason",
    "retry_delay",
]

DETAILS_KEY = "grpc-status-details-bin"
ERROR_DOMAIN = "kvrelay"
SERVER_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.DATA_LOSS,
)


class Error(grpc.RpcError):  # type: ignore[misc]
    """A failed call. It has the methods of gRPC's own error, such as `code()` and `details()`."""

    def __init__(self, cause: Any) -> None:
        super().__init__(f"{cause.code().name}: {cause.details()}")
        self._cause = cause
        self.reason = error_reason(cause)  # an `ErrorReason`, or 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._cause, name)


class RequestError(Error):
    """The request was bad, ran out of time or was aborted. Another server would not help."""


class ServerError(Error):
    """The server is down, failed or cannot serve now. Another server can resume the request."""


class BusyError(ServerError):
    """The server is at capacity. `retry_delay` may say when to try again."""


grpc.Call.register(Error)


def typed(error: Any) -> Error:
    # Without a reason, RESOURCE_EXHAUSTED means that a message is too large.
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and error_reason(error):
        return BusyError(error)
    return ServerError(error) if error.code() in SERVER_CODES else RequestError(error)


def error_reason(error: Any) -> int:
    """The `ErrorReason` of a `grpc.RpcError`: 0 if it has none, or one newer than this client."""
    return dict(errors_pb2.ErrorReason.items()).get(_info(error).reason, 0)


def error_details(error: Any) -> dict[str, str]:
    """Where and when a request failed: the metadata that `errors.proto` lists."""
    return dict(_info(error).metadata)


def retry_delay(error: Any) -> float | None:
    """The seconds that a busy server asks the caller to wait, or None if it gave no hint."""
    hint = _detail(error, RetryInfo())
    return hint.retry_delay.ToMilliseconds() / 1000 or None


def _info(error: Any) -> Any:
    info = _detail(error, ErrorInfo())
    return info if info.domain == ERROR_DOMAIN else ErrorInfo()


def _detail(error: Any, empty: Any) -> Any:
    """Fills `empty` from the status detail of its type, if there is one."""
    for key, value in error.trailing_metadata() or ():
        if key == DETAILS_KEY:
            any(detail.Unpack(empty) for detail in Status.FromString(value).details)
    return empty
