"""Frees the KV blocks of a client that has stopped reading its stream, and later drops it."""

import asyncio

from common.errors import RequestFailure
from kvrelay.v1.errors_pb2 import ERROR_REASON_READER_TOO_SLOW
from prefill_server.request_table import RequestTable

PREEMPT_AFTER_S = 5


def watch_slow_readers(request_table: RequestTable, timeout_s: float) -> None:
    """Checks every request once a second, which costs less than a timer for every message."""
    asyncio.get_running_loop().call_later(1, watch_slow_readers, request_table, timeout_s)
    for request in request_table.requests():
        if request.unread_s is None:
            continue
        request.unread_s += 1
        if request.unread_s > timeout_s:
            message = f"the client read nothing for {timeout_s:g} s (--slow-reader-timeout)"
            request_table.end(request.id, RequestFailure(ERROR_REASON_READER_TOO_SLOW, message))
        elif request.unread_s == PREEMPT_AFTER_S and request.placement:
            request.placement.preempt()
