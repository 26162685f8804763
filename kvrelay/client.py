"""A small blocking client. For asyncio, use the generated stub on a `grpc.aio` channel."""

from collections.abc import Iterator
from typing import Any, Self

import grpc
from google.rpc import error_details_pb2, status_pb2

from kvrelay.v1 import errors_pb2, inference_pb2, inference_pb2_grpc

__all__ = ["Client", "error_reason"]

DETAILS_KEY = "grpc-status-details-bin"
ERROR_DOMAIN = "kvrelay"


class Client:
    """One connection to a prefill server. It is safe to share between threads."""

    def __init__(self, address: str = "127.0.0.1:50051") -> None:
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)

    def generate(
        self, *, timeout: float | None = None, **fields: Any
    ) -> Iterator[inference_pb2.GenerateResponse]:
        """Streams the answer to a `GenerateRequest` with these fields; messages may be dicts.

        Closing the iterator cancels the request. A failure raises `grpc.RpcError`.
        """
        call = self._stub.Generate(inference_pb2.GenerateRequest(**fields), timeout=timeout)
        try:
            yield from call
        finally:
            call.cancel()

    def abort(self, request_id: str, *, timeout: float | None = 10.0) -> bool:
        """Stops a running request. False if there was none with that id."""
        request = inference_pb2.AbortRequest(request_id=request_id)
        return bool(self._stub.Abort(request, timeout=timeout).found)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def error_reason(error: Any) -> int:
    """The `ErrorReason` of a `grpc.RpcError`: 0 if it has none, or one newer than this client."""
    reasons = dict(errors_pb2.ErrorReason.items())
    for key, value in error.trailing_metadata() or ():
        if key == DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                info = error_details_pb2.ErrorInfo()
                if detail.Unpack(info) and info.domain == ERROR_DOMAIN:
                    return reasons.get(info.reason, 0)
    return 0
