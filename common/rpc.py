"""gRPC options, and how a typed error becomes a status."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from common.addresses import Address
from common.errors import RequestFailure, invalid_field
from kvrelay.errors import DETAILS_KEY, ERROR_DOMAIN
from kvrelay.v1 import errors_pb2 as pb

log = logging.getLogger(__name__)

MESSAGE_LIMIT_BYTES = 16 << 20
CALLER_GONE = (grpc.aio.BaseError, grpc.aio.InternalError)  # raised by a write to a closed call
MAX_TRACEPARENT = 128
# An error's text is sent twice, once escaped, in trailers that clients cap at 8 KB.
STATUS_TEXT_BYTES = 1100

_BOTH_SIDES = [
    ("grpc.max_receive_message_length", MESSAGE_LIMIT_BYTES),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # without this, a silent peer goes unnoticed
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.so_reuseport", 0),  # otherwise a second server would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.server_handshake_timeout_ms", 20_000),  # closes a connection that never speaks
    # gRPC silently cancels calls once 1,000 wait to be accepted, or one has waited for 30 s.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.server_max_unrequested_time_in_server", 600),
]
_CHANNEL_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel has a new connection and no backoff
]

_CODES = {
    pb.ERROR_REASON_INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_REASON_UNSUPPORTED_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_REASON_TOO_LONG: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_REASON_UNKNOWN_ADAPTER: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_REASON_REQUEST_ID_IN_USE: grpc.StatusCode.ALREADY_EXISTS,
    pb.ERROR_REASON_QUEUE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_WAITED_TOO_LONG: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_TIMED_OUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    pb.ERROR_REASON_ABORTED: grpc.StatusCode.CANCELLED,
    pb.ERROR_REASON_INTERNAL: grpc.StatusCode.INTERNAL,
    pb.ERROR_REASON_NODE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_FINGERPRINT_MISMATCH: grpc.StatusCode.FAILED_PRECONDITION,
    pb.ERROR_REASON_LEASE_LOST: grpc.StatusCode.ABORTED,
    pb.ERROR_REASON_FATAL_TO_NODES: grpc.StatusCode.ABORTED,
    pb.ERROR_REASON_READER_TOO_SLOW: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_SAMPLING_FAILED: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_REASON_UNKNOWN_SESSION: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_REASON_TOO_MANY_SESSIONS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_UNKNOWN_HANDLE: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_REASON_DISABLED: grpc.StatusCode.FAILED_PRECONDITION,
    pb.ERROR_REASON_UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    pb.ERROR_REASON_ADAPTER_IN_USE: grpc.StatusCode.FAILED_PRECONDITION,
    pb.ERROR_REASON_ADAPTER_NAME_IN_USE: grpc.StatusCode.ALREADY_EXISTS,
    pb.ERROR_REASON_TOO_MANY_ADAPTERS: grpc.StatusCode.FAILED_PRECONDITION,
    pb.ERROR_REASON_WEIGHTS_UNCHANGED: grpc.StatusCode.FAILED_PRECONDITION,
}  # Any other reason is UNAVAILABLE.


def code_of(failure: RequestFailure) -> Any:
    return _CODES.get(failure.reason, grpc.StatusCode.UNAVAILABLE)


def open_channel(address: Address, credentials: Any = None, server_name: str | None = None) -> Any:
    if not credentials:
        return grpc.aio.insecure_channel(str(address), _CHANNEL_OPTIONS)
    override = [("grpc.ssl_target_name_override", server_name)] if server_name else []
    return grpc.aio.secure_channel(str(address), credentials, [*_CHANNEL_OPTIONS, *override])


def traceparent_of(context: Any) -> str:
    return checked_traceparent(dict(context.invocation_metadata() or ()).get("traceparent", ""))


def checked_traceparent(value: str) -> str:
    """Refuses what cannot be sent on to a node. The tracer ignores other malformed values."""
    if not (value.isascii() and value.isprintable()):
        raise invalid_field("traceparent must be printable ASCII, as W3C Trace Context defines it")
    return value[:MAX_TRACEPARENT]


@contextlib.asynccontextmanager
async def failures_as_status(context: Any) -> AsyncIterator[None]:
    """Turns an exception into the call's status. An unexpected one's text is only logged."""
    try:
        yield
    except RequestFailure as failure:
        await abort(context, failure)
    except CALLER_GONE:
        raise asyncio.CancelledError from None
    except Exception:
        log.exception("a call failed")
        message = "internal error: see the server's log"
        await abort(context, RequestFailure(pb.ERROR_REASON_INTERNAL, message))


async def abort(context: Any, failure: RequestFailure) -> None:
    code, message = code_of(failure), _clip(str(failure))
    status = status_pb2.Status(code=code.value[0], message=message)
    info = error_details_pb2.ErrorInfo(
        reason=pb.ErrorReason.Name(failure.reason),
        domain=ERROR_DOMAIN,
        metadata={name: _clip(value) for name, value in failure.details.items()},
    )
    status.details.add().Pack(info)
    trailers: list[tuple[str, str | bytes]] = []
    if delay_ms := round(1000 * failure.retry_after_s):
        hint = error_details_pb2.RetryInfo(retry_delay=timedelta(milliseconds=delay_ms))
        status.details.add().Pack(hint)
        trailers.append(("grpc-retry-pushback-ms", str(delay_ms)))  # for gRPC's own retries
    trailers.insert(0, (DETAILS_KEY, status.SerializeToString()))
    await send_status(context, code, message, tuple(trailers))


async def send_status(context: Any, code: Any, message: str, trailers: Any = ()) -> None:
    """Ends a call with an error. If its caller has just gone, it ends as cancelled instead."""
    try:
        await context.abort(code, message, trailers)
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


def _clip(text: str) -> str:
    return text.encode()[:STATUS_TEXT_BYTES].decode(errors="ignore")
