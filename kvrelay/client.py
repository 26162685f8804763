"""A small blocking client. For asyncio, use the generated stub on a `grpc.aio` channel."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import grpc
from google.rpc import error_details_pb2, status_pb2

from kvrelay.v1 import errors_pb2, inference_pb2, inference_pb2_grpc

__all__ = ["Client", "error_details", "error_reason", "retry_delay"]

DETAILS_KEY = "grpc-status-details-bin"
ERROR_DOMAIN = "kvrelay"
ROUND_PAUSE_S = 0.25  # after every server has failed
# The request itself may be the cause of these, so it is not sent after them for ever.
DEATHS = (
    errors_pb2.ERROR_REASON_INTERNAL,
    errors_pb2.ERROR_REASON_CONNECTION_RESET,
    errors_pb2.ERROR_REASON_NODE_STALLED,
    errors_pb2.ERROR_REASON_NODE_FAILED,
)
MOST_DEATHS = 2
# These notice a frozen server, and a restarted one, within seconds.
WATCHFUL = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # also the time that connecting may take
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Client:
    """Connections to prefill servers, which take requests in turn. Threads may share it.

    With `resume_within`, a request whose server fails or is too busy is resumed on the next, until
    that many seconds have passed since its first failure with no new token.
    """

    def __init__(
        self, address: str | Sequence[str] = "127.0.0.1:50051", *, resume_within: float = 0.0
    ) -> None:
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise ValueError("a client needs the address of at least one prefill server")
        options = [("grpc.enable_http_proxy", 0), *(WATCHFUL if resume_within else [])]
        self._channels = [grpc.insecure_channel(each, options) for each in addresses]
        self._stubs = [inference_pb2_grpc.InferenceServiceStub(each) for each in self._channels]
        self._resume_within, self._turns = resume_within, itertools.count()

    def generate(
        self, *, timeout: float | None = None, **fields: Any
    ) -> Iterator[inference_pb2.GenerateResponse]:
        """Streams the answer to a `GenerateRequest` with these fields; messages may be dicts.

        Closing the iterator cancels the request. A failure raises `grpc.RpcError`.
        """
        request, first = inference_pb2.GenerateRequest(**fields), next(self._turns)
        deadline = None if timeout is None else time.monotonic() + timeout
        give_up_at, finished, deaths = math.inf, False, 0
        for attempt in itertools.count():
            stub = self._stubs[(first + attempt) % len(self._stubs)]
            call = stub.Generate(request, timeout=deadline and deadline - time.monotonic())
            try:
                for message in call:
                    if self._resume_within:
                        _note(request, message)
                        give_up_at, finished = math.inf, message.HasField("usage")
                    yield message
                return
            except grpc.RpcError as error:
                if finished:  # Only the status was lost.
                    return
                give_up_at = min(give_up_at, time.monotonic() + self._resume_within)
                pause_s = 0.0
                if (attempt + 1) % len(self._stubs) == 0:
                    pause_s = (retry_delay(error) or ROUND_PAUSE_S) * random.uniform(1, 1.5)
                deaths += error_reason(error) in DEATHS
                hopeless = deaths > MOST_DEATHS or time.monotonic() + pause_s >= give_up_at
                if hopeless or not _can_resume(error, attempt):
                    raise
            finally:
                call.cancel()
            time.sleep(max(0, min(pause_s, (deadline or math.inf) - time.monotonic())))

    def abort(self, request_id: str, *, timeout: float | None = 10.0) -> bool:
        """Stops a running request. False if no server had one with that id."""
        request, failure = inference_pb2.AbortRequest(request_id=request_id), None
        for stub in self._stubs:
            try:
                if stub.Abort(request, timeout=timeout).found:
                    return True
            except grpc.RpcError as error:
                failure = error
        if failure:
            raise failure
        return False

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def error_reason(error: Any) -> int:
    """The `ErrorReason` of a `grpc.RpcError`: 0 if it has none, or one newer than this client."""
    return dict(errors_pb2.ErrorReason.items()).get(_info(error).reason, 0)


def error_details(error: Any) -> dict[str, str]:
    """Where and when a request failed: the metadata that `errors.proto` lists."""
    return dict(_info(error).metadata)


def retry_delay(error: Any) -> float | None:
    """The seconds after which a busy server asks to be tried again, if it does."""
    hint = _detail(error, error_details_pb2.RetryInfo())
    return hint.retry_delay.ToMilliseconds() / 1000 or None


def _note(request: inference_pb2.GenerateRequest, message: inference_pb2.GenerateResponse) -> None:
    """Keeps `request` ready to go on after `message`."""
    if message.HasField("seed"):
        request.request_id, request.sampling.seed = message.request_id, message.seed
    known = (choice for choice in request.resume if choice.index == message.index)
    choice = next(known, None) or request.resume.add(index=message.index)
    choice.token_ids.extend(message.token_ids)


def _can_resume(error: Any, attempt: int) -> bool:
    reason = error_reason(error)
    if reason == errors_pb2.ERROR_REASON_REQUEST_ID_IN_USE:
        return attempt > 0  # The server has not yet noticed that the last attempt is gone.
    # Without a reason, RESOURCE_EXHAUSTED means that the message is too large.
    busy = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and reason != 0
    return bool(busy or reason in DEATHS or error.code() == grpc.StatusCode.UNAVAILABLE)


def _info(error: Any) -> Any:
    info = _detail(error, error_details_pb2.ErrorInfo())
    return info if info.domain == ERROR_DOMAIN else error_details_pb2.ErrorInfo()


def _detail(error: Any, empty: Any) -> Any:
    """Fills `empty` from the status detail of its type, if there is one."""
    for key, value in error.trailing_metadata() or ():
        if key == DETAILS_KEY:
            any(detail.Unpack(empty) for detail in status_pb2.Status.FromString(value).details)
    return empty
