"""Retry logic of both clients, without I/O: picking a server, and resuming a broken stream."""

import itertools
import math
import random
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from kvrelay._stubs import with_key
from kvrelay.errors import Error, ServerError, error_reason, retry_delay, typed
from kvrelay.v1 import errors_pb2
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

MAX_CONCURRENCY = 256  # running requests of one async batch, or of one blocking client's futures
READY_POLL_S = 0.1
RESUME_WITHIN_S = 30.0  # the default for a client with several addresses
ROUND_PAUSE_S = 0.25  # the backoff once every server has failed in turn
# The request itself may be what crashes the servers, so retries after these errors are limited.
CRASH_REASONS = (
    errors_pb2.ERROR_REASON_INTERNAL,
    errors_pb2.ERROR_REASON_CONNECTION_RESET,
    errors_pb2.ERROR_REASON_NODE_STALLED,
    errors_pb2.ERROR_REASON_NODE_FAILED,
)
MAX_CRASHES = 2
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
# These detect a frozen server within seconds.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # gRPC also uses it as the connect timeout
]


class Servers:
    """The channels and stubs of one client. `grpc_module` is `grpc` or `grpc.aio`."""

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        resume_within: float | None,
        api_key: str | None,
        credentials: Any,
        grpc_module: Any,
        stub_class: Any = InferenceServiceStub,
    ) -> None:
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise ValueError("a client needs the address of at least one prefill server")
        if resume_within is None:
            resume_within = RESUME_WITHIN_S if len(addresses) > 1 else 0.0
        options = CHANNEL_OPTIONS + (KEEPALIVE_OPTIONS if resume_within else [])
        self.channels = [
            grpc_module.secure_channel(target, credentials, options)
            if credentials
            else grpc_module.insecure_channel(target, options)
            for target in addresses
        ]
        self.stubs: list[Any] = [stub_class(channel) for channel in self.channels]
        if api_key:
            self.stubs = [with_key(stub, lambda: api_key) for stub in self.stubs]
        self._resume_within, self._round_robin = resume_within, itertools.count()
        self.is_closed = False
        self._session_stubs: dict[str, Any] = {}  # the stub of each session opened here

    def attempts(self, timeout: float | None, session_id: str = "") -> "Attempts":
        first = next(self._round_robin) % len(self.stubs)
        stubs = self.stubs[first:] + self.stubs[:first]
        pinned = self._session_stubs.get(session_id)
        return Attempts(
            [pinned] if pinned else stubs,
            resume_within=self._resume_within,
            timeout=timeout,
            is_closed=lambda: self.is_closed,
        )

    def note_session(self, session_id: str, stub: Any) -> None:
        self._session_stubs[session_id] = stub

    def forget_session(self, session_id: str) -> None:
        self._session_stubs.pop(session_id, None)


class Attempts:
    """The retry state of one call."""

    def __init__(
        self,
        stubs: list[Any],
        *,
        resume_within: float,
        timeout: float | None,
        is_closed: Callable[[], bool],
    ) -> None:
        self._is_closed = is_closed
        self.resumes = bool(resume_within)
        self._stubs, self._resume_within = stubs, resume_within
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._failures, self._crashes, self._give_up_at = 0, 0, math.inf

    @property
    def stub(self) -> Any:
        return self._stubs[self._failures % len(self._stubs)]

    @property
    def timeout(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline - time.monotonic()

    def note_progress(self) -> None:
        self._give_up_at = math.inf

    def pause_after(self, cause: Any) -> float:
        """The seconds to wait before the next attempt. Raises the typed error to give up."""
        error = ServerError(cause) if self._was_dropped(cause) else typed(cause)
        now = time.monotonic()
        self._give_up_at = min(self._give_up_at, now + self._resume_within)
        self._failures += 1
        self._crashes += error.reason in CRASH_REASONS
        pause_s = 0.0
        if self._failures % len(self._stubs) == 0:
            pause_s = (retry_delay(error) or ROUND_PAUSE_S) * random.uniform(1, 1.5)
        hopeless = self._crashes > MAX_CRASHES or now + pause_s >= self._give_up_at
        if hopeless or not self._is_retryable(error):
            raise error from None
        return max(0, min(pause_s, self._deadline - now))

    def _was_dropped(self, cause: Any) -> bool:
        """A server that is stopping cancels the calls that it has not begun, with no reason."""
        by_caller = self._is_closed() or (isinstance(cause, grpc.Future) and cause.cancelled())
        return cause.code() == grpc.StatusCode.CANCELLED and not (by_caller or error_reason(cause))

    def _is_retryable(self, error: Error) -> bool:
        if error.reason == errors_pb2.ERROR_REASON_REQUEST_ID_IN_USE:
            return self._failures > 1  # The server has not yet noticed that the last attempt ended.
        return isinstance(error, ServerError)


class Resumable:
    """Records a stream's progress in its request, so that resending the request resumes it."""

    def __init__(self, request: pb.GenerateRequest, attempts: Attempts) -> None:
        self.request, self.finished = request, False
        self._attempts = attempts
        self._received = {choice.index: choice for choice in request.resume}
        self._ended: set[int] = set()
        # With a request id, a retried chat turn replaces its first attempt in the session.
        if request.session_id and not request.request_id:
            request.request_id = uuid.uuid4().hex

    def take(self, message: pb.GenerateResponse) -> bool:
        """Records a message. Returns False if it only repeats the end of a finished choice."""
        if not self._attempts.resumes:
            return True
        request, index = self.request, message.index
        self._attempts.note_progress()
        self.finished = message.HasField("route")
        if message.HasField("seed"):
            request.request_id, request.sampling.seed = message.request_id, message.seed
            request.weights_version = message.weights_version
        if count := len(message.prompt_logprobs):
            params = request.sampling.prompt_logprobs
            params.offset = max(1, params.offset) + count
        if index not in self._received:
            self._received[index] = request.resume.add(index=index)
        self._received[index].token_ids.extend(message.token_ids)
        repeated = index in self._ended
        if message.finish_reason:
            self._ended.add(index)
        return self.finished or not repeated
