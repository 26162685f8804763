"""Bounds the KV blocks and logprobs that are held for a slow client, and in the end drops it."""

import asyncio

from common.errors import RequestFailure
from kvrelay.v1.errors_pb2 import ERROR_REASON_READER_TOO_SLOW
from prefill_server.output.state import MAX_HELD_LOGPROB_BYTES
from prefill_server.request import Request
from prefill_server.request_table import RequestTable

PREEMPT_AFTER_S = 5
# Once all streams together hold this much, each may fall behind its client only by the minimum.
MAX_TOTAL_UNREAD_BYTES = 256 << 20
MIN_UNREAD_BYTES = 1 << 20


class UnreadLogprobs:
    """Counts the bytes of logprobs that have been generated, but not yet written to a client."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._bytes: dict[Request, int] = {}

    def add(self, request: Request, size_bytes: int) -> None:
        self._bytes[request] = self._bytes.get(request, 0) + size_bytes
        self.total_bytes += size_bytes

    def clear(self, request: Request) -> None:
        self.total_bytes -= self._bytes.pop(request, 0)

    def is_over_limit(self, request: Request) -> bool:
        is_writing = request.unread_s is not None
        is_short = is_writing and self.total_bytes > MAX_TOTAL_UNREAD_BYTES
        return self._bytes[request] > (MIN_UNREAD_BYTES if is_short else MAX_HELD_LOGPROB_BYTES)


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
