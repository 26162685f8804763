"""Packs many ranges into each UCX active message, for TCP between pools in host memory.

Over TCP every put costs system calls on both sides, however small it is. A message's header lists
where its bytes belong, and the receiver copies them there and acks the total it has written.

A receiver offers this by appending `OFFER` to its remote key. UCX ignores bytes after a key, so a
sender that does not know the offer uses puts, as does one whose receiver makes none.
"""

import ctypes
from array import array
from ctypes import byref, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from kv_transfer.interface import RangeArray, Region
from kv_transfer.ucx import abi
from kv_transfer.ucx.context import Context
from kv_transfer.ucx.native import Native, PackerState, UnpackerState
from kv_transfer.ucx.worker import Endpoint, UcxWorker

OFFER = b"kvrelay/packed/1"
DATA_MESSAGE, ACK_MESSAGE = 1, 2  # as in csrc/transfer.c
MESSAGE_SPANS = 256  # keeps a header within the smallest TCP segment that UCX uses by default
# With its header, a message fits in one TCP segment. UCX would reassemble a longer one by a copy.
MESSAGE_BYTES = 120 << 10


def offered_region(context: Context) -> Region:
    """What the other end needs to put to this context's pool."""
    return replace(context.region, key=context.region.key + OFFER * context.can_pack)


class Packer:
    """The sending end. It must outlive its worker, which holds its address."""

    def __init__(self, native: Native, *, worker: UcxWorker, endpoint: Endpoint) -> None:
        self._native, self._ucx = native, worker.ucx
        self._state = PackerState(
            ucp=native.ucp,
            endpoint=endpoint.handle,
            pool=worker.context.pool.address,
            message_bytes=MESSAGE_BYTES,
            message_spans=MESSAGE_SPANS,
        )
        self._tables: list[tuple[int, RangeArray]] = []  # each with `sent` after its messages
        _set_handler(worker, ACK_MESSAGE, handler=native.call.kv_on_ack, state=self._state)

    @property
    def sent(self) -> int:
        """The total of bytes sent."""
        return int(self._state.sent)

    @property
    def acked(self) -> int:
        """How many of the first bytes sent are in the remote pool."""
        return int(self._state.acked)

    def send(self, ranges: RangeArray) -> "array[int]":
        """Starts the messages, and returns their requests. Only `acked` confirms delivery."""
        ranges = ranges[ranges[:, 2] > 0]
        size_bytes = int(ranges[:, 2].sum())
        max_messages = size_bytes // MESSAGE_BYTES + len(ranges) // MESSAGE_SPANS + 1
        # Each message adds the fixed part of a header, and may cut one range in two.
        headers, sources = tables = np.empty((2, len(ranges) + 2 * max_messages, 2), np.int64)
        self._tables = [it for it in self._tables if it[0] > self.acked]
        self._tables.append((self.sent + size_bytes, tables))
        requests = array("q", [0]) * max_messages
        started = self._native.call.kv_pack(
            byref(self._state),
            ranges.ctypes.data,
            len(ranges),
            headers.ctypes.data,
            sources.ctypes.data,
            requests.buffer_info()[0],
        )
        self._ucx.check(started, "send KV")
        return requests[:started]


class Unpacker:
    """The receiving end, which writes as its worker progresses. It must outlive that worker."""

    def __init__(self, native: Native, *, worker: UcxWorker, endpoint: Endpoint) -> None:
        pool = worker.context.pool
        self._state = UnpackerState(
            ucp=native.ucp, endpoint=endpoint.handle, pool=pool.address, pool_bytes=pool.size_bytes
        )
        _set_handler(worker, DATA_MESSAGE, handler=native.call.kv_on_data, state=self._state)

    @property
    def refused(self) -> bool:
        """Whether a message was malformed or outside the pool. Nothing is written after one."""
        return bool(self._state.refused)

    def stop(self) -> None:
        """Drops every later message. Call it before closing the endpoint, which acks would use."""
        self._state.refused = True


def _set_handler(worker: UcxWorker, message: int, *, handler: Any, state: ctypes.Structure) -> None:
    params = abi.message_handler_params(
        id=message,
        flags=abi.WHOLE_MESSAGE,
        callback=ctypes.cast(handler, c_void_p),
        argument=ctypes.addressof(state),
    )
    status = worker.ucx.call.ucp_worker_set_am_recv_handler(worker.handle, byref(params))
    worker.ucx.check(status, "receive messages")
