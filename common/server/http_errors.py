"""Errors on the HTTP port, in the shapes that OpenAI's and Anthropic's clients read."""

import logging
import math
import re
from typing import Any

import grpc
from aiohttp import web

from common.errors import RequestFailure
from common.rpc import code_of
from kvrelay.v1.errors_pb2 import ERROR_REASON_TOO_LONG, ErrorReason

log = logging.getLogger(__name__)

STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.CANCELLED: 499,  # not 5xx, which a client would retry
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_TYPES = TYPES | {
    403: "permission_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
# HTTP bodies are flat, so messages drop "sampling." and "chat." from field names. Quoted text is
# the caller's own, and is left alone.
NESTING = re.compile(r"""(?<![\w'"`./-])(sampling|chat)\.(?=[a-z])""")


class HttpError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_s: float = 0
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_s = status, code, param, retry_s

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        """Converts any exception. An unexpected one's text is logged, not sent to the client."""
        if isinstance(error, HttpError):
            return error
        if not isinstance(error, RequestFailure):
            log.error("a call failed", exc_info=error)
            return cls(500, "internal", "internal error: see the server's log")
        code = ErrorReason.Name(error.reason).removeprefix("ERROR_REASON_").lower()
        return cls(
            STATUSES.get(code_of(error), 500),
            "context_length_exceeded" if error.reason == ERROR_REASON_TOO_LONG else code,
            NESTING.sub("", str(error)),
            retry_s=error.retry_after_s,
        )

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = TYPES.get(self.status, kind)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        default = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = ANTHROPIC_TYPES.get(self.status, default)
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code}}

    def response(self, path: str = "") -> web.Response:
        body = self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        if self.retry_s:
            headers["Retry-After"] = str(math.ceil(self.retry_s))
        return web.json_response(body, status=self.status, headers=headers)
