"""The errors that reach an operator or a client."""

from kvrelay.v1.errors_pb2 import ERROR_REASON_INVALID_FIELD, ErrorReason


class StartupError(Exception):
    """A server cannot start. The message is all that the operator sees, so it names the cause."""


class RankLost(StartupError):
    """Another TP rank of this server has exited, during startup or later."""


class RequestFailure(Exception):
    """Fails one call. `reason` determines the gRPC status code."""

    def __init__(
        self,
        reason: ErrorReason,
        message: str,
        details: dict[str, str] | None = None,
        retry_after_s: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.reason, self.details, self.retry_after_s = reason, details or {}, retry_after_s


def invalid_field(message: str) -> RequestFailure:
    return RequestFailure(ERROR_REASON_INVALID_FIELD, message)
